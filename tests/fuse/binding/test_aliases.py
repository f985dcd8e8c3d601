"""Tensors that share memory: arguments, stored attributes and NumPy arrays."""

import copy
import types
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hotloop
from support.fusing import (
    Twins,
    assert_close,
    assert_same,
    batches,
    mlp,
    on_both_back_ends,
    refused,
    regression,
    state_of,
)

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@on_both_back_ends
def test_views_aliases_and_arguments_changed_in_place(backend):
    def make():
        s = SimpleNamespace(flat=torch.randn(30), out=torch.zeros(6, 4))
        s.part, s.turned = s.flat[3:27].view(6, 4), torch.randn(4, 6).T

        def step(x, y):
            x[:, ::2].mul_(y)
            torch.add(s.part, x, out=s.out)
            s.flat[::7] = 0.5
            s.turned.data.lerp_(s.out, 0.3)
            torch._foreach_mul_([s.part[1], s.turned[:, 2]], 0.9)
            fresh = torch.empty(0)
            torch.sum(s.turned, 0, out=fresh)
            return s.part.diagonal().clone(), fresh.unsqueeze_(0), x

        s.step = step
        return s

    twins = Twins(make, backend=backend)
    twins.exercise(X, Y)
    x = X.clone()
    twins.fused.run(x, Y)
    assert_close(x[..., ::2], X[..., ::2] * Y)


def test_tensors_stored_on_an_object_are_carried_and_left_as_eager_would():
    def make():
        s = regression()
        s.cell, s.hidden, s.target = nn.GRUCell(4, 3), None, mlp(4, 8, 1)
        s.alpha, s.logs = 0.5, {}

        def step(x, y):
            hidden = s.cell(x, s.hidden)
            loss = s.descend(s.alpha * s.error(x, y) + hidden.sum())
            s.hidden, s.alpha, s.logs["loss"] = hidden.detach(), loss.sigmoid().item(), loss
            for old, new in zip(s.target.parameters(), s.model.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data
            return loss

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    recordings, held = twins.fused.recordings, twins.ours.hidden
    kept = held.clone()
    twins.both(lambda s: setattr(s, "alpha", 0.1))
    twins.run(X, Y)
    assert twins.fused.recordings == recordings
    assert_same(held, kept)


def test_tensors_that_are_only_handed_on_are_followed():
    def make():
        s = SimpleNamespace(pair=(torch.zeros(6, 1), torch.ones(6, 1)))

        def step(x, y):
            oldest, s.pair = s.pair[0], (s.pair[1], y)
            return defaultdict(list, oldest=oldest)

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def test_arguments_that_are_changed_or_shared_are_refused():
    s = types.SimpleNamespace(total=torch.zeros(3), log=[])

    def collect(x, log):  # here
        log.append(x)

    refused(collect, s, X, s.log, match="as an argument")
    for step, args in [
        (lambda x: s.total.add_(1) + x, [s.total]),
        (lambda x, y: x.add_(1) + y, [s.total, s.total]),
    ]:
        before = state_of(s)
        with pytest.raises(hotloop.InputError, match="clone"):
            hotloop.fuse(step)(*args)
        assert_same(state_of(s), before)


def test_memory_shared_with_numpy_is_not_changed_behind_its_back():
    s = types.SimpleNamespace(total=torch.zeros(3))
    view = s.total.numpy()

    def step():
        return s.total.add_(1) * view[0]  # here

    refused(step, s, match="also reaches through a NumPy array")


@pytest.mark.parametrize("many", [False, True])
def test_a_kept_argument_that_is_refilled_is_refused(many):
    s = types.SimpleNamespace(previous=torch.zeros(2))

    def step(x):
        change, s.previous = x - s.previous, x
        return change

    fused = hotloop.fuse(step)
    call, obs = (fused.run, torch.ones(1, 2)) if many else (fused, torch.ones(2))
    assert call(3 * obs).flatten().tolist() == [3, 3]
    assert call(obs).flatten().tolist() == [-2, -2]
    with pytest.raises(hotloop.HotloopError, match=r"`s.previous`, .* with an argument"):
        call(obs.fill_(5))
    s.previous = torch.ones(2)
    assert call(obs).flatten().tolist() == [4, 4]


def test_one_tensor_under_two_names_may_not_be_changed_through_one():
    s = types.SimpleNamespace(total=torch.zeros(2), shown=torch.zeros(2))

    def step(x):
        s.total = s.shown = s.total + x

    fused = hotloop.fuse(step)
    fused(torch.ones(2))
    fused(torch.ones(2))
    s.shown.zero_()
    with pytest.raises(hotloop.HotloopError, match=r"memory with `s.shown`"):
        fused(torch.ones(2))


def keep_the_argument(s, x):
    s.a = x


def keep_one_twice(s, x):
    s.a = s.b = x * 2


def keep_a_row(s, x):
    s.a = s.table[0]


@pytest.mark.parametrize(
    ("keep", "use"),
    [
        (keep_the_argument, lambda s: s.a.add_(1)),
        (keep_one_twice, lambda s: s.a.add_(1) + s.b),
        (keep_a_row, lambda s: s.table.add_(1).sum() + s.a),
    ],
)
def test_another_function_may_not_change_what_was_stored_as_one(keep, use):
    s = types.SimpleNamespace(a=torch.zeros(2), b=torch.zeros(2), table=torch.zeros(3, 2))
    hotloop.fuse(lambda x: keep(s, x))(torch.ones(2))
    fused = hotloop.fuse(lambda: use(s))
    with pytest.raises(hotloop.HotloopError, match="clone"):
        fused()
    s.a, s.b = torch.ones(2), torch.ones(2)
    expected = use(copy.deepcopy(s))
    assert_same(fused(), expected)


def test_a_kept_argument_may_not_be_changed_in_place():
    s = types.SimpleNamespace(previous=torch.ones(2))

    def step(x):
        half, s.previous = s.previous.mul_(0.5), x  # here
        return x - half

    refused(step, s, torch.ones(2), match="clone")


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
@pytest.mark.parametrize("start", [1.0, torch.ones(())])
@pytest.mark.parametrize("how", ["call", "run", "verify", "later"])
def test_an_argument_may_not_be_changed_under_another_name(kind, start, how):
    config = kind(beta=start)
    items = config if kind is dict else vars(config)

    def step(given):
        items["beta"] = items["beta"] * 0.5
        return torch.ones(()) * (given["beta"] if kind is dict else given.beta)

    fused = hotloop.fuse(step, verify=how == "verify")
    for _ in range(3 * (how == "later")):
        fused(kind(beta=torch.ones(()) if torch.is_tensor(start) else 1.0))
    before = items["beta"] = start.clone() if torch.is_tensor(start) else start
    if how == "run" and torch.is_tensor(start):
        before = items["beta"] = torch.ones(1)
    with pytest.raises(hotloop.HotloopError, match="also given as an argument"):
        fused.run(config, steps=1) if how == "run" else fused(config)
    assert items["beta"] is before
