"""Assertions and index checks run on every step, and a failed one stores nothing."""

import types
from types import SimpleNamespace

import pytest
import torch
from torch import distributions, nn, optim
from torch.nn import functional as F

import hotloop
from support.fusing import Twins, batches, on_both_back_ends, refused, regression

pytestmark = pytest.mark.host_independent


@on_both_back_ends
def test_a_failed_check_keeps_the_steps_before_it(backend):
    def make():
        table = nn.Embedding(5, 2)
        optimizer = optim.Adam(table.parameters())

        def step(ids):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()

        return SimpleNamespace(table=table, optimizer=optimizer, step=step)

    twins = Twins(make, backend=backend)
    ids = torch.tensor([[0, 1], [2, 3], [4, 4], [1, 5], [0, 0]])
    with pytest.raises(ValueError, match=r"step 3.*test_checks.py:\d+"):
        twins.fused.run(ids)
    for row in ids[:3]:
        twins.eager.step(row)
    twins.eager.optimizer.zero_grad()
    twins.compare()


X, Y = batches(8)


@pytest.mark.parametrize("bad", [float("nan"), -1.0])
def test_validation_and_assertions_run_on_every_step(bad):
    s = regression()

    @hotloop.fuse
    def step(x, y, scale):
        loss = s.descend(s.error(x, y))
        if not torch.isfinite(scale).all():  # here
            raise FloatingPointError
        return torch.distributions.Normal(loss, scale).entropy()  # here

    step.run(X[:2], Y[:2], torch.ones(2))
    message = "scale of Normal" if bad < 0 else "assertion"
    error = refused(step, s, X[0], Y[0], torch.tensor(bad), match=message)
    assert isinstance(error, ValueError)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, ids: table[ids],  # here
        lambda table, ids: table.index_add_(0, ids, torch.ones(2)),  # here
        lambda table, ids: table.gather(0, ids),  # here
        lambda table, ids: F.one_hot(ids, 3),  # here
        lambda table, ids: F.cross_entropy(table.expand(2, 3), ids),  # here
    ],
)
def test_an_index_out_of_range_is_an_error(use):
    s = types.SimpleNamespace(table=torch.zeros(3))
    fused = hotloop.fuse(lambda ids: use(s.table, ids))
    fused(torch.tensor([0, 2]))
    refused(fused, s, torch.tensor([0, 3]), match="range|bounds")


@pytest.mark.parametrize("bad", [[[1.0, 0.5], [0.0, 1.0]], [[1.0, 2.0], [2.0, 1.0]]])
def test_a_covariance_is_validated_on_every_step(bad):
    fused = hotloop.fuse(lambda x: distributions.MultivariateNormal(x[0], x).entropy())
    fused(torch.eye(2))
    with pytest.raises(hotloop.InputError, match="covariance_matrix of MultivariateNormal"):
        fused(torch.tensor(bad))
