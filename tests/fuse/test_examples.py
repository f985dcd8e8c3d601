"""The examples of `hotloop.fuse`, run in this process, which has torch and Julia loaded."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.host_independent


def test_the_sac_variant_learns_where_each_tasks_goal_is(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fused_sac.py", "--rounds", "3", "--timed", "5"])
    runpy.run_path(str(ROOT / "examples" / "fused_sac.py"), run_name="__main__")
    printed = capsys.readouterr().out
    # Each goal is 0.85 from the centre, which is the best place for a point blind to its task.
    assert float(re.findall(r", distance (\S+)", printed)[-1]) < 0.4
    assert re.search(r"hotloop.fuse: .* µs per update\ntorch eager: .* µs per update", printed)


def test_the_manuals_first_example_trains(tmp_path):
    page = ROOT / "docs" / "reference" / "fuse.md"
    code = re.search(r"```python\n(.*?)```", page.read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(code)
    names = runpy.run_path(str(tmp_path / "example.py"))
    assert names["losses"].shape == (1000,)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {1001}
