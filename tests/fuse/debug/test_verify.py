"""`verify=True` compares each step with plain eager torch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import hotloop
from hotloop._fuse.capture.aten import Operation
from support.fusing import Twins, assert_close, assert_same, batches, plain, state_of

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


def test_verify_passes_a_true_step_and_catches_a_false_one(monkeypatch):
    Twins(plain, verify=True).exercise(X, Y)
    s = plain()
    fused = hotloop.fuse(s.step, verify=True)
    fused.run(X, Y)
    # A change inside torch itself is the one thing that no guard watches.
    monkeypatch.setattr(torch, "relu", torch.tanh)
    with pytest.raises(hotloop.HotloopError, match="when compiled than eagerly"):
        fused(X[0], Y[0])


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_verify_allows_a_gradient_that_is_all_rounding(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))
    optimizer = kind(model.parameters(), 1e-4, momentum=0.9)

    def step(x, y):
        loss = F.mse_loss(model(x), y, reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    x, y = torch.randn(4, 16, 3, 8, 8), 10 * torch.randn(4, 16, 2)
    first = F.mse_loss(model(x[0]), y[0], reduction="sum")
    assert_close(hotloop.fuse(step, verify=True).run(x, y)[0], first)


def critic():
    """Rounding flips its ReLUs, and Adam scales up gradients that are all rounding."""
    torch.manual_seed(0)
    layers = [x for n in (3, 256) for x in (nn.Linear(n, 256), nn.ReLU(), nn.BatchNorm1d(256))]
    model = nn.Sequential(*layers, nn.Linear(256, 1))
    optimizer, x = optim.Adam(model.parameters(), betas=(0.5, 0.999)), torch.randn(512, 3)

    def step():
        loss = F.mse_loss(model(x), x[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return SimpleNamespace(model=model, optimizer=optimizer, step=step)


def test_rounding_raises_no_alarm_and_the_steps_are_exactly_eagers():
    eager, ours = critic(), critic()
    for _ in range(24):
        eager.step()
    hotloop.fuse(ours.step, verify=True).run(steps=24)
    assert_same(state_of(ours), state_of(eager))


def test_a_small_fault_is_no_rounding_and_its_size_is_given(monkeypatch):
    weights, layer = torch.ones(100), nn.ReLU()
    fused = hotloop.fuse(lambda: layer(weights), verify=True)
    fused()
    monkeypatch.setattr(torch, "relu", lambda x: x * 1.002)
    with pytest.raises(hotloop.HotloopError, match=r"differ by 0\.02 in a value of norm 10,"):
        fused()


def test_a_fault_in_the_recorder_is_caught(monkeypatch):
    """Here it forgets that a `_foreach` operation writes. No part of it may be in the reference."""
    monkeypatch.setattr(Operation, "run", lambda x: x.op(*x.args, **x.kwargs))
    weight = nn.Parameter(torch.ones(3))

    @hotloop.fuse(verify=True)
    def step():
        weight.grad, scaled = None, weight * 1.0
        view = scaled[:2]
        torch._foreach_mul_([scaled], 3.0)
        (view * torch.rand(2)).sum().backward()

    with pytest.raises(hotloop.HotloopError, match=r"another `weight\.grad`"):
        step()


def test_an_argument_that_is_written_is_compared(monkeypatch):
    layer = nn.ReLU(inplace=True)
    fused = hotloop.fuse(lambda x: layer(x).shape[0], verify=True)
    fused(X[0].clone())
    monkeypatch.setattr(torch, "relu_", torch.tanh_)
    with pytest.raises(hotloop.HotloopError, match="another argument 0"):
        fused(X[0].clone())


def test_a_step_that_draws_and_writes_its_argument_is_taken_once():
    def outcome(**options):
        torch.manual_seed(0)
        x, total = torch.zeros(3), torch.zeros(3)
        fused = hotloop.fuse(lambda x: total.add_(x.add_(torch.rand(3))), **options)
        return fused(x), fused(x), x, total, torch.rand(1)

    assert_same(outcome(verify=True), outcome())


def test_lost_aliasing_does_not_pass_for_rounding(monkeypatch):
    """Here the recorder lets every entry of a `_foreach` operation read the old values."""
    monkeypatch.setattr(Operation, "per_tensor", lambda operation: [operation])
    weights = torch.full((3,), 0.1)
    with pytest.raises(hotloop.HotloopError, match="rounding explains up to 0"):
        hotloop.fuse(lambda: torch._foreach_mul_([weights, weights], 3.3), verify=True)()
