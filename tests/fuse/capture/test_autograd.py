"""Gradients, hooks and version counters are as in eager torch."""

import pytest
import torch
from torch import nn, optim

import hotloop
from support.fusing import Twins, assert_same, batches, plain, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.mark.parametrize("habit", ["last", "never", "in place", "middle", "outside"])
def test_gradients_carry_over_as_in_eager(habit):
    def make():
        s = regression(optim.SGD)

        def step(x, y):
            if habit == "in place":
                s.optimizer.zero_grad(set_to_none=False)
            s.error(x, y).backward()
            s.optimizer.step()
            if habit in ("last", "middle"):
                s.optimizer.zero_grad()
            if habit == "middle":
                s.model(x).mean().backward()

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    if habit == "outside":
        twins.both(lambda s: s.optimizer.zero_grad())
    twins.both(lambda s: s.error(X[0], Y[0]).backward())
    twins.run(X, Y)


def test_results_and_gradients_are_not_overwritten_by_the_next_call():
    s = regression()
    fused = hotloop.fuse(lambda x, y: (s.descend(s.error(x, y)), s.model[0].weight))
    fused(X[0], Y[0])
    kept = (*fused(X[1], Y[1]), s.model[0].weight.grad)
    copies = [x.clone() for x in kept]
    fused(X[2], Y[2])
    assert_same(list(kept), copies)


def test_a_graph_built_before_a_step_notices_the_change():
    s = plain()
    fused = hotloop.fuse(s.step)
    fused.run(X, Y)
    stale = s.error(X[0], Y[0])
    fused(X[0], Y[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_hooks_custom_functions_and_a_gradient_penalty():
    class Reverse(torch.autograd.Function):
        strength = 0.5

        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.strength * grad

    def make():
        s = regression()
        s.limit = 0.05
        s.model[0].weight.register_hook(lambda grad: grad.clamp(-s.limit, s.limit))

        def step(x, y):
            x.requires_grad_(True)
            out = s.model(x.tanh())
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            other = s.model(x)
            other.register_hook(lambda grad: grad * 0.5)
            return s.descend((slope.norm(dim=1) - 1).pow(2).mean() + Reverse.apply(other).mean())

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    Reverse.strength = 2.0
    twins(X[0], Y[0])
    twins.both(lambda s: setattr(s, "limit", 0.001))
    twins(X[0], Y[0])


@pytest.mark.parametrize("verify", [False, True])
def test_a_foreach_write_reaches_the_gradient_of_an_earlier_view(verify):
    weight = nn.Parameter(torch.ones(3))

    @hotloop.fuse(verify=verify)
    def step():
        scaled = weight * 1.0
        view = scaled[:2]
        torch._foreach_mul_([scaled], 3.0)
        view.sum().backward()

    step()
    assert weight.grad.tolist() == [3, 3, 0]


def test_a_foreach_write_to_a_saved_tensor_fails_as_in_eager():
    a, b = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    @hotloop.fuse
    def step():
        loss = (a * b).sum()
        with torch.no_grad():
            torch._foreach_mul_([b], 0.5)
        loss.backward()

    with pytest.raises(hotloop.InputError, match="modified by an inplace operation"):
        step()
    assert b.item() == 1


def test_a_foreach_entry_sees_what_the_earlier_ones_wrote():
    a, b = torch.ones(3), torch.zeros(3)

    @hotloop.fuse
    def step():
        torch._foreach_mul_([a, a[1:]], 2.0)
        torch._foreach_lerp_([a, b], [b, a], 0.5)
        torch._foreach_addcmul_([a, a], [b, b], [b, b], torch.tensor([4.0, 8.0]))

    step()
    assert (a.tolist(), b.tolist()) == ([4, 14, 14], [0.5, 1, 1])
