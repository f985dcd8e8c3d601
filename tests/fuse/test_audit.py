"""Audits catch a program that has gone stale behind the guards, and leave any other alone."""

import itertools
import re

import pytest
import torch
from torch import nn, optim

import hotloop
from hotloop._fuse import audit
from support.fusing import Twins, assert_same, batches, plain, regression, state_of

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.fixture
def always(monkeypatch):
    """Make every call of a cached variant audit it."""
    monkeypatch.setattr(audit, "COST_RATIO", 0)


def audits(fused):
    return int(re.search(r"Audits.*: (\d+)", fused.explain())[1])


# torch.nn.functional calls these by name, inside torch, where no guard looks.
@pytest.mark.parametrize(
    ("replacement", "what"),
    [
        (torch.tanh, "other operations"),
        (lambda x: x * 3, "another number"),
        (lambda x: print(x) or x, "other host calls"),
    ],
)
@pytest.mark.parametrize("many", [False, True])
def test_a_stale_program_raises_and_is_dropped(always, monkeypatch, replacement, what, many):
    monkeypatch.setattr(torch, "relu", lambda x: x * 2)
    s = plain()
    fused = hotloop.fuse(s.step)
    for i in range(4):
        fused(X[i], Y[i])
    monkeypatch.setattr(torch, "relu", replacement)
    before = state_of(s)
    with pytest.raises(hotloop.HotloopError, match=f"no longer does what was compiled.*({what})"):
        fused.run(X, Y) if many else fused(X[0], Y[0])
    assert_same(state_of(s), before)
    if "print" not in what:
        expected = s.error(X[0], Y[0]).detach()
        torch.testing.assert_close(fused(X[0], Y[0]), expected)


def test_a_change_of_the_result_alone_is_caught(always, monkeypatch):
    monkeypatch.setattr(torch, "relu", lambda x: 1)
    fused, layer = hotloop.fuse(lambda x: (x + 1, layer(x))), nn.ReLU()
    assert fused(X)[1] == fused(X)[1] == 1
    monkeypatch.setattr(torch, "relu", lambda x: 2)
    with pytest.raises(hotloop.HotloopError, match="returns something else"):
        fused(X)


def test_audits_leave_training_as_it_is(always):
    def make():
        s = regression()
        s.scale, s.memory = 1.0, torch.zeros(())
        s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.9)

        def step(x, y, weight):
            loss = s.descend(s.error(x, y) * s.scale * weight + s.memory)
            s.memory, s.last = loss / 2, loss.item()
            return loss

        s.step = step
        return s

    twins = Twins(make)
    for i in range(12):
        twins(X[i % 8], Y[i % 8], 1 + i / 8)
        twins.both(lambda s: (s.scheduler.step(), setattr(s, "scale", s.scale * 0.9)))
    assert audits(twins.fused) >= 5


def test_audits_leave_the_draws_as_they_are(monkeypatch):
    def draws():
        torch.manual_seed(0)
        fused = hotloop.fuse(lambda: torch.randn(3))
        return [fused() for _ in range(4)], audits(fused)

    expected, _ = draws()
    monkeypatch.setattr(audit, "COST_RATIO", 0)
    actual, count = draws()
    assert count == 3
    assert_same(actual, expected)


def test_step_counts_that_become_equal_are_no_alarm(always):
    def make():
        s = regression()

        def step(x, y, part):
            s.optimizer.zero_grad()
            s.error(x, y).backward(inputs=list(s.model[part].parameters()) if part >= 0 else None)
            s.optimizer.step()

        s.step = step
        return s

    twins = Twins(make)
    for i, part in enumerate([-1, -1, 0, -1, -1, 2, -1, -1]):
        twins(X[i], Y[i], part)
    assert audits(twins.fused)


def test_a_bad_batch_at_an_audit_gets_its_usual_error(always):
    table = torch.arange(3.0)
    fused = hotloop.fuse(lambda i: table[i])
    fused(torch.tensor([1]))
    with pytest.raises(hotloop.InputError, match="stopped, and changed nothing"):
        fused(torch.tensor([3]))
    assert fused(torch.tensor([2])).item() == 2


def test_intervals_widen_and_audits_take_under_two_percent():
    clocks = [audit.AuditClock(1.0)]
    for _ in range(10):
        clocks.append(audit.AuditClock(1.0, clocks[-1]))
    intervals = [x.left for x in clocks]
    assert all(a < b for a, b in itertools.pairwise(intervals))
    assert all(n / total < 0.02 for n, total in enumerate(itertools.accumulate(intervals), 1))


def test_calls_run_the_clock_down_on_the_fast_path_too(monkeypatch):
    s = plain()
    fused = hotloop.fuse(s.step)
    for _ in range(4):
        fused(X[0], Y[0])
    assert audits(fused) == 0
    hours = itertools.count(step=3600.0)
    monkeypatch.setattr("hotloop._fuse.executor.perf_counter", lambda: next(hours))
    fused(X[0], Y[0])
    fused(X[0], Y[0])
    assert audits(fused) == 1
