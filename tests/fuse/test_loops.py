"""A loop of updates within one call: its body is compiled once, and the rest is plain Python."""

import functools
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hotloop
from support.fusing import batches, calls_and_runs, matches_eager, regression

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
X, Y = batches(20)
UPDATES = 0


def looping(body):
    def make():
        s = regression()
        s.log, s.count = [], 0
        s.step = functools.partial(body, s)
        return s

    return make


def drive(step, s):
    return [step(X[i:], Y[i:]) for i in range(3)], step.run(
        X.view(2, 10, 6, 4), Y.view(2, 10, 6, 1)
    )


def many_updates(s, xs, ys):
    total = 0.0
    for i in range(100):
        total += s.descend(s.error(xs[i % 10], ys[i % 10])).item()
    return total, i


def epochs(s, xs, ys):
    xs, ys, losses = xs.flatten(0, 1), ys.flatten(0, 1), []
    order = np.arange(60)
    for _ in range(3):
        np.random.shuffle(order)
        for start in range(0, 60, 16):
            ids = order[start : start + 16]
            loss = s.error(xs[ids], ys[ids])
            losses.append(loss.item())
            s.descend(loss)
        s.log.append(np.mean(losses))
    return len(losses), loss.item()


def shuffled(xs, ys):
    for i in np.random.permutation(10):
        yield SimpleNamespace(x=xs[i], y=ys[i])


def stops_early(s, xs, ys):
    goes_on, seen = True, {"losses": []}
    for epoch in range(4):
        for batch in shuffled(xs, ys):
            loss = s.error(batch.x, batch.y)
            value = loss.detach().cpu().numpy()
            seen["losses"].append(loss.item())
            if value > 2.0 - epoch / 4:
                goes_on = False
                break
            if loss < 0.5:
                continue
            s.descend(loss)
            s.count += 1
        if not goes_on:
            break
    else:
        s.log.append(-1)
    s.log.append(sum(seen["losses"]))


def returns_from_the_loop(s, xs, ys):
    global UPDATES
    UPDATES = 0
    while UPDATES < 50:
        loss = s.descend(s.error(xs[UPDATES % 10], ys[0]))
        UPDATES += 1
        if loss < 0.3:
            return UPDATES
    return -1


def adapts_its_rate(s, xs, ys):
    group = s.optimizer.param_groups[0]
    for x, y in zip(xs, ys, strict=True):
        loss = s.error(x, y)
        group["lr"] = group["lr"] / 1.1 if loss > 1 else group["lr"] * 1.1
        s.descend(loss)


def samples_and_logs(s, xs, ys):
    for _ in range(5):
        ids = np.random.randint(10, size=3)
        s.log.append(s.descend(s.error(xs[ids], ys[ids])).item())


def wrapped(s, xs, ys):
    s.count += 1
    return epochs(s, xs, ys)


@pytest.mark.parametrize(
    "body",
    [many_updates, epochs, stops_early, returns_from_the_loop, adapts_its_rate, samples_and_logs],
)
def test_a_loop_of_updates_does_what_eager_does(body):
    fused = matches_eager(looping(body), drive)
    assert "The body of a loop is compiled" in fused.explain()
    assert fused.recordings <= 24, fused.explain()


def test_the_loop_may_be_in_a_function_that_the_step_calls():
    assert "The body of a loop" in matches_eager(looping(wrapped), drive).explain()
    assert epochs.__code__.co_name == "epochs"


def test_a_short_plain_loop_stays_one_program():
    def body(s, xs, ys):
        for i in range(3):
            s.descend(s.error(xs[i], ys[i]))

    assert "Adam on 4" in (text := matches_eager(looping(body), drive).explain())
    assert "The body of a loop" not in text


def test_a_method_keeps_its_private_names_and_closure():
    scale = 0.5

    class Learner:
        def __init__(self):
            vars(self).update(vars(regression()), log=[])
            self.__shift = 1.0

        def step(self, xs, ys, rounds=2):
            for x, y in [*zip(xs, ys, strict=True)] * rounds:
                self.log.append(self.descend(self.error(x * scale, y + self.__shift)).item())

    assert "The body of a loop" in matches_eager(Learner, drive).explain()


def test_a_file_that_was_edited_since_its_import_is_not_used(tmp_path):
    source = (
        "def body(s, xs, ys):\n  for i in range(70):\n    s.descend(s.error(xs[0], ys[0] + 1))\n"
    )
    (file := tmp_path / "edited.py").write_text(source)
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(source.replace("+", "-"))
    fused = matches_eager(looping(module.body), lambda step, s: step(X, Y))
    assert "The body of a loop" not in fused.explain()


def test_a_refusal_in_the_body_names_its_line():
    def body(s, xs, ys):
        for x, y in zip(xs, ys, strict=True):
            print(s.descend(s.error(x, y)))
            s.descend(s.error(x, y)[None][y[0] > 0])

    with pytest.raises(hotloop.HotloopError, match=r"`s.descend\(s.error.*before this part"):
        hotloop.fuse(looping(body)().step)(X, Y)


def reports_now_and_then(s, x, y):
    loss = s.descend(s.error(x * np.random.rand(), y))
    s.log.append(loss.item())
    if len(s.log) % 3 == 0 and np.mean(s.log[-3:]) > 0.5:
        print("%.1f" % np.mean(s.log[-3:]))  # noqa: UP031
        s.count += 1
    return loss


def test_the_end_of_a_step_may_branch_on_its_log():
    fused = matches_eager(looping(reports_now_and_then), calls_and_runs)
    assert "compiled up to a statement" in fused.explain()
    assert fused.recordings <= 4


class Meter:
    total = 0.0

    def add(self, value):
        self.total += value


def accumulates(s, xs, ys):
    s.sums = total = torch.zeros(())
    lists, meter = {"loss": []}, Meter()
    for x, y in zip(xs[:4], ys, strict=False):
        total += (loss := s.descend(s.error(x, y)))
        lists["loss"].append(loss.item())
        meter.add(loss.item())
        print("next")
    return lists, meter.total


def test_new_accumulators_on_each_call_are_changed_in_place_and_need_no_recording():
    fused = matches_eager(looping(accumulates), lambda step, s: [step(X, Y) for _ in range(12)])
    assert fused.recordings <= 8, fused.explain()  # of two signatures, in 48 rounds
