"""`hotloop.each` gives every step of a run its own Python value."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import hotloop
from support.fusing import assert_close, batches, regression, state_of

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error")]
X, Y = batches(12)


def learner(body):
    torch.manual_seed(0)
    s = regression()
    s.step = lambda x, y, value: body(s, s.error(x, y), value)
    return s


CASES = {
    "a weight": (lambda s, loss, w: s.descend(loss * w), [i / 4 for i in range(12)]),
    "a branch": (lambda s, loss, n: loss.detach() if n % 3 else s.descend(loss), range(12)),
    "flags": (lambda s, loss, on: s.descend(loss if on else -loss), [True, True, False] * 4),
    "mixed": (lambda s, loss, w: s.descend(loss * (w or 1)), [None, 2, 3, 0.5] * 3),
    "dicts": (
        lambda s, loss, c: s.descend(loss * c["w"] + (c["kind"] == "a")),
        [{"w": i + 1.0, "kind": "ab"[i // 6]} for i in range(12)],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("verify", [False, True])
def test_a_run_matches_the_eager_loop(name, verify):
    body, values = CASES[name]
    eager, ours = learner(body), learner(body)
    expected = torch.stack([eager.step(*each) for each in zip(X, Y, values, strict=True)])
    fused = hotloop.fuse(ours.step, verify=verify)
    assert_close(fused.run(X, Y, value=hotloop.each(values)), expected)
    assert_close(state_of(ours), state_of(eager))
    assert fused.recordings <= 7


def test_values_alone_count_the_steps():
    fused = hotloop.fuse(lambda a, b: torch.ones(()) * a - b)
    actual = fused.run(hotloop.each(range(5000)), hotloop.each([0.5] * 5000))
    assert_close(actual, torch.arange(5000) - 0.5)
    assert fused.recordings == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.run(X, hotloop.each(range(5))), "steps=5"),
        (lambda f: f.run(X, hotloop.each(X)), "torch.stack"),
        (lambda f: f(X[0], hotloop.each([1])), "is for run"),
        (lambda f: hotloop.each([]), "from 1 to"),
        (lambda f: hotloop.each(itertools.repeat(0)), "from 1 to"),
        (lambda f: hotloop.each(3), "not a int"),
    ],
)
def test_bad_values_are_refused(call, message):
    with pytest.raises(hotloop.HotloopError, match=message):
        call(hotloop.fuse(lambda x, n: x * n))


def test_a_run_warns_when_it_holds_a_changing_branch_fixed():
    s = SimpleNamespace(number=0)
    fused = hotloop.fuse(lambda x: x + 1 if s.number % 2 else x - 1)
    for s.number in range(6):
        fused(X[0])
    with pytest.warns(RuntimeWarning, match=r"s.number % 2.*hotloop.each"):
        assert_close(fused.run(X), X + 1)


def test_a_generator_may_reuse_its_dict():
    values = {}
    given = hotloop.each(values.update(b=[i]) or values for i in range(4))
    assert hotloop.fuse(lambda d: torch.ones(()) * d["b"][0]).run(given).tolist() == [0, 1, 2, 3]
