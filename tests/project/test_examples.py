"""The examples and the benchmarks, run as a user runs them."""

import re
import sys
from pathlib import Path

import pytest

from support.processes import run
from support.pythoncall import juliacall_variables

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.host_independent


def test_the_demo_takes_a_gradient_then_trains_and_evaluates():
    result = run(sys.executable, ROOT / "examples" / "demo.py", "--steps", 250)
    assert "a gradient in 100 rows" in result.stdout
    assert "250/250" in result.stderr
    assert "150 updates" in result.stdout
    # 200 steps, each with a reward from -16.3 to 0.
    assert -3260 < float(re.search(r"final return (\S+),", result.stdout)[1]) < 0


@pytest.mark.slow
def test_a_loss_written_in_julia_trains_a_numpy_array_in_place():
    example = ROOT / "examples" / "own_loss_in_julia.py"
    result = run(sys.executable, example, HOTLOOP_HOST="juliacall", **juliacall_variables())
    fitted = re.search(r"fitted weights: (.*)", result.stdout)[1].split()
    assert list(map(float, fitted)) == pytest.approx([2, -1, 0.5], abs=0.05)


@pytest.mark.slow
def test_benchmark_contenders_agree_and_each_gets_a_row():
    workloads = ("sac-small", "embedding-grad")
    options = ("--rounds", 1, "--peers", "torch")
    result = run(sys.executable, "-m", "benchmarks", *workloads, *options, cwd=ROOT)
    for workload in workloads:
        for contender in ("hotloop", "JAX", "torch eager"):
            assert f"| {workload} | {contender} |" in result.stdout
