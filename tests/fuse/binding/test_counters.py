"""Counters, branches on them, and schedulers inside a step, against eager torch."""

import collections
import math
import random
import warnings
from math import sqrt
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules

import hotloop
from hotloop._fuse import audit
from support.fusing import Twins, assert_close, batches, on_both_back_ends, regression

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
X, Y = batches(24)


def counting(body):
    def make():
        s = regression()
        s.count, s.total, s.totals, s.rows = 0, 0.0, collections.Counter(), torch.zeros(5, 4)
        s.target = regression().model
        s.step = lambda x, y: body(s, x, y)
        return s

    return make


def plain_count(s, x, y):
    s.count += 1
    s.totals["samples"] += len(x)
    return s.descend(s.error(x, y)), s.count


def delayed(s, x, y):
    s.count += 1
    loss = s.descend(s.error(x, y))
    if s.count % 3 == 0:
        s.target.load_state_dict(s.model.state_dict())
    return loss


def warm_up(s, x, y):
    s.count += 1
    s.optimizer.param_groups[0]["lr"] = 0.01 * min(s.count / 6, 1 / math.sqrt(s.count / 6))
    return s.descend(s.error(x, y) * float(np.exp(-s.count / 10)))


def accumulation(s, x, y):
    s.error(x, y).backward()
    s.count += 1
    if not s.count % 4:
        s.optimizer.step()
        s.optimizer.zero_grad()


def ring_buffer(s, x, y):
    s.rows[s.count] = x[0]
    s.count = (s.count + 1) % 5
    return s.descend(s.error(s.rows, y[:5]))


def running_mean(s, x, y):
    s.total += s.descend(s.error(x, y)).item()
    s.count += 1
    mean = s.total / s.count
    if s.count == 5:
        s.total, s.count = 0.0, 0
    return mean


def averaged(s, x, y):
    s.count += 1
    loss, ours = s.descend(s.error(x, y) / sqrt(s.count)), list(s.target.parameters())
    with torch.no_grad():
        torch._foreach_lerp_(ours, list(s.model.parameters()), 1 / s.count)
        torch._foreach_mul_(ours, 1 - 0.1 / s.count if s.count & 1 else 1 + (s.count >> 2) / 64)
    return loss


BODIES = [plain_count, averaged, delayed, warm_up, accumulation, ring_buffer, running_mean]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("mode", ["plain", "verify", "audits"])
def test_a_counting_step_matches_eager_and_stops_recording(body, mode, monkeypatch):
    monkeypatch.setattr(audit, "COST_RATIO", 0 if mode == "audits" else audit.COST_RATIO)
    twins = Twins(counting(body), verify=mode == "verify")
    twins.exercise(X[:13], Y[:13])
    recordings = twins.fused.recordings
    twins.exercise(X[13:], Y[13:])
    assert twins.fused.recordings == recordings


@on_both_back_ends
def test_a_run_with_a_changing_rate_goes_to_the_engine_in_one_piece(backend, monkeypatch):
    twins = Twins(counting(warm_up), backend=backend)
    twins.run(X[:9], Y[:9])
    runner, calls = type(twins.fused._cache.latest.runner), []
    monkeypatch.setattr(runner, "run", lambda *a, run=runner.run: calls.append(a[1]) or run(*a))
    twins.run(X, Y)
    assert calls == [24]


def test_the_caller_may_change_a_counter():
    twins = Twins(counting(delayed))
    for count in (7, 100, 2.0, -1):
        twins.both(lambda s, count=count: setattr(s, "count", count))
        twins.run(X[:4], Y[:4])


def test_a_failed_step_leaves_the_count_of_those_before_it():
    s, table = SimpleNamespace(count=0), torch.arange(4.0)

    @hotloop.fuse
    def step(i):
        s.count += 1
        return table[i] * s.count

    with pytest.raises(hotloop.InputError, match="at step 3"):
        step.run(torch.tensor([[0], [1], [2], [9], [3]]))
    assert s.count == 3


def test_an_error_in_the_arithmetic_comes_at_its_step():
    s = SimpleNamespace(left=3)

    @hotloop.fuse
    def step():
        s.left -= 1
        return torch.ones(()) * (1 / s.left)

    with pytest.raises(hotloop.InputError, match=r"ZeroDivisionError.*at step 2"):
        step.run(steps=5)
    assert s.left == 1


SCHEDULES = {
    "step": lambda o: schedules.StepLR(o, 3, 0.5),
    "exponential": lambda o: schedules.ExponentialLR(o, 0.9),
    "linear": lambda o: schedules.LinearLR(o, total_iters=6),
    "constant": lambda o: schedules.ConstantLR(o, total_iters=6),
    "polynomial": lambda o: schedules.PolynomialLR(o, 9, 2),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 100),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 5),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.001, 0.01, 3),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.01, total_steps=25),
    "lambda": lambda o: schedules.LambdaLR(o, lambda n: min(1, (n + 1) / 5)),
    "multiplicative": lambda o: schedules.MultiplicativeLR(o, lambda n: 0.9),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.LinearLR(o, total_iters=4), schedules.ExponentialLR(o, 0.9)]
    ),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=4), schedules.CosineAnnealingLR(o, 50)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_inside_the_step_gives_eagers_very_rates(name):
    def make():
        s = regression()
        s.scheduler = SCHEDULES[name](s.optimizer)

        def step(x, y):
            loss = s.descend(s.error(x, y))
            s.scheduler.step()
            return loss

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X[:16], Y[:16])
    recordings = twins.fused.recordings
    twins.exercise(X[16:], Y[16:])
    assert twins.fused.recordings <= recordings + 1
    assert twins.ours.scheduler.get_last_lr() == twins.eager.scheduler.get_last_lr()
    assert twins.ours.scheduler.state_dict().get("last_epoch", 24) == 24


STATEMENTS = [
    "s.a += 1",
    "s.b = (s.b + s.a) % 7",
    "s.f = s.f * 0.5 + math.cos(s.a)",
    "s.a, s.b = s.b, s.a",
    "s.f = max(s.f, 0.25)",
    "s.b = int(s.f * 3) // 2",
    "s.pair = (s.pair[1], s.a - s.b)",
    "x = x * s.f",
    "x = x + s.b - s.pair[0]",
    "s.memory += x",
    "x = x + s.memory / 8",
]
TESTS = ["True", "True", "True", "s.a % 2", "s.b > 2", "s.f < 0.5"]


@pytest.mark.parametrize("seed", range(25))
def test_random_bookkeeping_matches_eager(seed):
    rng = random.Random(seed)
    lines = [f"    if {rng.choice(TESTS)}: {x}\n" for x in rng.choices(STATEMENTS, k=5)]

    def make():
        s = SimpleNamespace(a=0, b=3, f=1.0, pair=(1, 2), memory=torch.zeros(6, 4))
        scope = {"s": s, "math": math}
        exec(f"def step(x):\n{''.join(lines)}    return x + 0, s.a", scope)
        s.step = scope["step"]
        return s

    with warnings.catch_warnings():  # a new branch may come on each of a few steps
        warnings.simplefilter("ignore")
        twins = Twins(make)
        twins.exercise(X[:12])
    assert_close((twins.ours.pair, twins.ours.f), (twins.eager.pair, twins.eager.f))
