"""The public object: single calls, `run`, arguments, results and methods."""

import copy
import dataclasses
import pickle
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import optim
from torch.nn import functional as F

import hotloop
from support.fusing import (
    Twins,
    assert_close,
    assert_same,
    batches,
    mlp,
    on_both_back_ends,
    plain,
    regression,
    state_of,
)
from support.processes import finish, started

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@on_both_back_ends
def test_steps_match_eager_and_share_one_program(backend):
    twins = Twins(plain, backend=backend)
    twins.exercise(X, Y)
    assert f"back end: {backend}" in twins.fused.explain()
    assert twins.fused.compilations == 1
    assert twins.fused.recordings == 2


Batch = namedtuple("Batch", "x y")


def test_nested_arguments_and_results_with_logged_numbers():
    def make():
        s = regression()

        def step(batch, extra):
            loss = s.descend(s.error(batch.x, batch.y) * extra["weights"][0].mean())
            logs = {"item": loss.item(), "float": float(loss), "half": loss.item() / 2 + 1}
            return Batch(loss, [logs, None, 3, int((batch.y > 0).sum())])

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(Batch(X, Y), {"weights": [Y.abs()]})
    logs, _, _, count = twins(Batch(X[0], Y[0]), {"weights": [Y[0]]}).y
    assert [*map(type, logs.values()), type(count)] == [float, float, float, int]
    assert "float" not in globals()


def test_dataclasses_and_keywords_are_arguments():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Pair:
        x: torch.Tensor
        y: torch.Tensor

    fused = hotloop.fuse(lambda *, pair: Pair(pair.x.sum(), pair.y.T * 2))
    result = fused.run(pair=Pair(X, Y))
    assert_close((result.x, result.y), (X.sum((1, 2)), Y.mT * 2))


class Learner:
    def __init__(self):
        self.model = mlp(4, 8, 1)
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.01)

    @hotloop.fuse
    def update(self, x, y):
        loss = F.mse_loss(self.model(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def test_a_decorated_method_trains_each_instance_and_its_copies_apart():
    first = Learner()
    first.update.run(X, Y)
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    before = state_of(first)
    losses = [each.update.run(X, Y) for each in copies]
    assert_same(state_of(first), before)
    expected = [Learner.update.__wrapped__(first, x, y) for x, y in zip(X, Y, strict=True)]
    assert_close(losses, [torch.stack(expected)] * 2)
    assert first.update is first.update


def test_a_fused_function_may_call_another():
    def make():
        s = plain()
        inner = hotloop.fuse(s.step)
        s.step = lambda x, y: inner(x, y) + inner(x * 2, y)
        return s

    Twins(make).exercise(X, Y)


def test_disabling_runs_eagerly(monkeypatch):
    monkeypatch.setenv("HOTLOOP_DISABLE", "1")
    log = []
    fused = hotloop.fuse(lambda x: log.append(1) or {"sum": x.sum().item()})
    assert_close(fused.run(X)["sum"].float(), X.sum((1, 2)))
    fused(X)
    assert (len(log), fused.recordings) == (9, 0)


def test_torchs_default_dtype_and_device_are_followed():
    fused = hotloop.fuse(lambda: torch.ones(2) / 3)
    assert fused().dtype == torch.float32
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cpu")
        assert fused().tolist() == [1 / 3] * 2
        Twins(plain).exercise(X.double(), Y.double())
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.run(X, Y[:3]), "one entry per step"),
        (lambda f: f.run(X, Y, steps=3), "steps=3"),
        (lambda f: f.run(X[:0], Y[:0]), "at least one"),
        (lambda f: f.run(), "Pass steps="),
        (lambda f: f.run(steps=0), "from 1 to"),
        (lambda f: f.run(X[:1].expand(2**31 - 1, 6, 4), Y[:1].expand(2**31 - 1, 6, 1)), "GiB"),
        (lambda f: f.run(X.clone().requires_grad_(), Y), "detached"),
        (lambda f: f(np.zeros((6, 4)), Y[0]), "torch.as_tensor"),
        (lambda f: hotloop.fuse(3), "takes a function"),
        (lambda f: hotloop.fuse(f, backend="gpu"), "backend"),
    ],
)
def test_bad_calls_change_nothing(call, message):
    s = plain()
    before = state_of(s)
    with pytest.raises(hotloop.HotloopError, match=message):
        call(hotloop.fuse(s.step))
    assert_same(state_of(s), before)


def test_a_process_may_start_xla_in_its_first_call():
    program = """
import torch, hotloop
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
@hotloop.fuse(backend="xla")
def update(x):
    model(x).sum().backward()
    optimizer.step()
update(torch.ones(3, 2))
print(model.bias.grad.item())
"""
    unset = dict.fromkeys(["TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY"])
    with started(sys.executable, "-c", program, **unset) as process:
        assert finish(process).stdout == "3.0\n"
