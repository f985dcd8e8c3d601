"""The examples and the benchmarks, run as a user runs them."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from support.processes import run
from support.pythoncall import juliacall_variables

ROOT = Path(__file__).parents[2]
# A pendulum that is held upright scores about -150, and one that is left hanging below -1000.
SWUNG_UP = -400
WITH_CLIENT = os.pathsep.join([str(ROOT / "pyservice"), str(ROOT / "clients")])

pytestmark = pytest.mark.host_independent


def demo(steps):
    """What the demo prints, and its final return."""
    result = run(sys.executable, ROOT / "examples" / "demo.py", "--steps", steps)
    assert f"{steps}/{steps}" in result.stderr
    return result.stdout, float(re.search(r"final return (\S+),", result.stdout)[1])


def test_the_demo_prints_the_embedding_loss_that_numpy_gives():
    rng = np.random.default_rng(0)
    center, context = rng.standard_normal((2, 100_277, 2), np.float32).astype(np.float64)
    center_ids, context_ids = rng.integers(100_277, size=(2, 100))
    logits = (center[center_ids] * context[context_ids]).sum(axis=1)
    loss = np.mean(np.logaddexp(0, logits) - rng.integers(2, size=100) * logits)

    output, untrained_return = demo(steps=100)
    assert float(re.search(r"loss (\S+),", output)[1]) == pytest.approx(loss, abs=1e-4)
    assert f"a gradient in {len(set(center_ids))} rows" in output
    assert " 0 updates" in output
    assert untrained_return < 2 * SWUNG_UP


@pytest.mark.slow
def test_the_demo_learns_to_swing_the_pendulum_up():
    output, final_return = demo(steps=7000)
    assert "6,900 updates" in output
    assert SWUNG_UP < final_return < 0


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [1, pytest.param(30, marks=pytest.mark.long)])
def test_actors_feed_a_served_agent_that_learns_to_swing_the_pendulum_up(episodes):
    example, trials = ROOT / "examples" / "served_sac.py", min(episodes, 10)
    options = "--episodes", episodes, "--trials", trials
    output = run(sys.executable, example, *options, PYTHONPATH=WITH_CLIENT).stdout
    assert f"{400 * episodes} transitions, {800 * episodes} updates" in output
    mean_return = float(re.search(r"mean return on Pendulum: (\S+)", output)[1])
    assert (mean_return > -250) == (episodes == 30)


@pytest.mark.slow
@pytest.mark.long
def test_a_served_agent_loses_nothing_when_it_is_killed_under_that_load():
    command = sys.executable, "-m", "benchmarks.durability", "--own", "--kills", 50
    assert "none lost or applied twice" in run(*command, cwd=ROOT, PYTHONPATH=WITH_CLIENT).stdout


@pytest.mark.slow
def test_a_loss_written_in_julia_trains_a_numpy_array_in_place():
    example = ROOT / "examples" / "own_loss_in_julia.py"
    result = run(sys.executable, example, HOTLOOP_HOST="juliacall", **juliacall_variables())
    fitted = re.search(r"fitted weights: (.*)", result.stdout)[1].split()
    assert list(map(float, fitted)) == pytest.approx([2, -1, 0.5], abs=0.05)


@pytest.mark.slow
@pytest.mark.long
def test_benchmark_contenders_agree_and_each_gets_a_row():
    workloads = ("sac-small", "embedding-grad", "pinn-f32")
    options = ("--rounds", 1, "--peers", "torch")
    result = run(sys.executable, "-m", "benchmarks", *workloads, *options, cwd=ROOT)
    for workload in workloads:
        for contender in ("hotloop", "JAX", "torch eager"):
            assert f"| {workload} | {contender} |" in result.stdout


@pytest.mark.slow
@pytest.mark.long
def test_the_seeds_example_gives_the_same_runs_on_cores_and_on_ray(tmp_path):
    example, options = ROOT / "examples" / "sb3_seeds.py", ("--seeds", 2, "--steps", 400)
    found = []
    for where in ((), ("--ray",)):
        output = run(sys.executable, example, *options, *where, cwd=tmp_path).stdout
        found.append(re.findall(r"seed \d: mean return (\S+) over the last 2 episodes", output))
        assert (tmp_path / "seeds.png").read_bytes().startswith(b"\x89PNG")
        (tmp_path / "seeds.png").unlink()
    assert found[0] == found[1]
    assert len(set(found[0])) == 2
