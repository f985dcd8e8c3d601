"""`fallback=True` runs a step that can't be compiled eagerly, and says so once."""

import pytest
import torch

import hotloop
from support.fusing import Twins, batches, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.mark.parametrize("first_logged", [1, 3])
def test_a_refused_step_runs_eagerly_with_one_warning(first_logged):
    def make():
        s = regression()
        s.log, s.count = [], 0

        def step(x, y):
            s.count += 1
            loss = s.descend(s.error(x, y))
            if s.count >= first_logged:
                s.log.append(len(x[y[:, 0] > 0]))
            return loss

        s.step = step
        return s

    twins = Twins(make, fallback=True)
    with pytest.warns(RuntimeWarning, match=r"Running eagerly.*depends on the data") as caught:
        twins.exercise(X, Y)
    assert len(caught) == 1
    assert len(twins.ours.log) == 9 - first_logged
    assert "runs eagerly" in twins.fused.explain()


@pytest.mark.parametrize("items", [iter([1, 2, 3]), (x for x in [1, 2, 3])])
def test_a_recording_that_lost_an_iterators_items_still_raises(items):
    def step(x):
        for item in items:
            return x * item
        return x

    with pytest.raises(hotloop.HotloopError, match="takes an item"):
        hotloop.fuse(step, fallback=True)(X)


def test_a_steps_own_error_is_no_reason_to_fall_back():
    fused = hotloop.fuse(lambda x: x @ torch.ones(4), fallback=True)
    with pytest.raises(hotloop.InputError):
        fused(Y)
    fused(X)
    assert fused.recordings == 1
