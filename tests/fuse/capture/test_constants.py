"""Python may read a tensor that is made from constants alone, and no other."""

import pytest
import torch
from torch import distributions, optim

import hotloop
from support.fusing import Twins, batches, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


def test_tensors_assembled_from_values_are_no_constants():
    def make():
        s = regression()
        s.model[2].bias.register_hook(lambda grad: torch.tensor([grad.item() * 2]))

        def step(x, y):
            loss = s.descend(s.error(x, y))
            return torch.tensor([[loss, 1], [loss.item(), x[0, 0]]]), x.new_tensor(loss.item())

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def off_diagonal(z):
    return (z @ z.T)[~torch.eye(6, dtype=torch.bool)].view(6, 5).logsumexp(1)


def same_label(z):
    labels = torch.cat([torch.arange(3)] * 2)
    mask = (labels[None] == labels[:, None]).fill_diagonal_(False)
    scores = z @ z.T
    scores[mask] *= 2
    return scores[:, labels > 0].sum() + scores[torch.where(mask)].square()


def gaussian(z):
    covariance = z.T @ z + torch.eye(4)
    return distributions.MultivariateNormal(z[0], covariance_matrix=covariance).log_prob(z)


@pytest.mark.parametrize(
    "loss",
    [
        *(off_diagonal, same_label, gaussian),
        lambda z: torch.cov(z.T),
        lambda z: z + z[torch.where(torch.arange(6) > 9)].sum(),
        lambda z: sum(z[i] * int(i) for i in torch.arange(3)),
    ],
)
def test_losses_that_read_only_constants_or_validate(loss):
    def make():
        s = regression(optim.SGD)
        s.step = lambda x, y: s.descend(loss(x * s.model(x)).mean())
        return s

    Twins(make).exercise(X, Y)


def test_a_constant_mask_selects():
    fused = hotloop.fuse(lambda x: x.masked_select(~torch.eye(2, dtype=torch.bool)))
    assert fused(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist() == [2.0, 3.0]
