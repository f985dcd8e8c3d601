"""Programs that release 0.1 exported, in format version 1, still load and run.

The files are never regenerated. The expected values are worked from their own arrays, in NumPy.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotloop

pytestmark = pytest.mark.host_independent

DATA = Path(__file__).parents[1] / "data"
TRAIN, ACT = DATA / "program-v1-train.zip", DATA / "program-v1-act.zip"
"""`Embedding(5, 3, "sgd", lr=0.5)` for batches of 4, and `SAC(3, 2, hidden=(4,))` acting on 2."""

TABLES = ("state.tables.center", "state.tables.context")
PAIRS = {
    "data.center_ids": np.arange(12).reshape(3, 4) % 5,
    "data.context_ids": np.arange(12).reshape(3, 4) % 3,
    "data.labels": np.arange(12).reshape(3, 4) % 2,
}


def trained_by_hand(program, steps):
    """The tables and the losses after `steps` steps of SGD on the logistic loss."""
    center, context = (program[name].astype(np.float64) for name in TABLES)
    losses = []
    for i, j, labels in list(zip(*PAIRS.values(), strict=True))[:steps]:
        u, v = center[i], context[j]
        logits = (u * v).sum(1)
        losses.append(np.mean(np.logaddexp(0, logits) - labels * logits))
        slopes = (1 / (1 + np.exp(-logits)) - labels)[:, None]
        np.subtract.at(center, i, 0.5 * slopes * v)
        np.subtract.at(context, j, 0.5 * slopes * u)
    return [center, context], losses


def test_stored_training_takes_the_steps_worked_by_hand():
    program = hotloop.Exported(TRAIN)
    tables, losses = trained_by_hand(program, 3)
    assert_allclose(program.run(PAIRS)["output.loss"], losses, rtol=1e-5)
    assert_allclose([program[name] for name in TABLES], tables, atol=1e-6)


def test_stored_training_stops_at_a_failed_check_and_keeps_the_steps_before():
    program, ids = hotloop.Exported(TRAIN), PAIRS["data.center_ids"].copy()
    ids[2, 1] = 5
    tables, _ = trained_by_hand(program, 2)
    with pytest.raises(hotloop.DivergenceError, match=r"step 2 .* of length 5"):
        program.run(PAIRS | {"data.center_ids": ids})
    assert_allclose([program[name] for name in TABLES], tables, atol=1e-6)


@pytest.mark.parametrize("steps", [1, 2], ids=["once", "loop"])
def test_a_stored_policy_gives_the_action_worked_by_hand(steps):
    program, obs = hotloop.Exported(ACT), np.array([[1.0, -2, 3], [0.5, 0, -1]])

    def dense(layer, x):
        return x @ program[f"hyper.actor.{layer}.weight"].T + program[f"hyper.actor.{layer}.bias"]

    expected = np.tanh(dense("mean", np.maximum(dense("layers.1", obs), 0)))
    assert_allclose(program.run({"hyper.obs": obs}, steps)["output.action"], expected, atol=1e-6)


def test_a_new_export_has_the_stored_ones_index_and_entries(tmp_path):
    hotloop.Embedding(5, 3, "sgd", lr=0.5, seed=0).export(tmp_path / "new.zip", batch=4)
    with zipfile.ZipFile(TRAIN) as old, zipfile.ZipFile(tmp_path / "new.zip") as new:
        assert new.namelist() == old.namelist()
        assert json.loads(new.read("program.json")) == json.loads(old.read("program.json"))
    found, expected = (hotloop.Exported(x).run(PAIRS) for x in (tmp_path / "new.zip", TRAIN))
    assert_array_equal(found["output.loss"], expected["output.loss"])
