"""What the service acknowledges, it keeps, in a journal of bounded size."""

import sys
from pathlib import Path

import pytest

from support.owners import ask, stored_owner
from support.processes import finish, started
from support.service_data import (
    AGENT,
    rows,
)

pytestmark = pytest.mark.host_independent

ROOT = Path(__file__).parents[3]


def test_random_kills_lose_nothing():
    with started(sys.executable, "-m", "benchmarks.durability", "--kills", 2, cwd=ROOT) as process:
        assert "none lost" in finish(process).stdout


def test_what_is_written_follows_what_changed(tmp_path):
    pairs = {"center_ids": [[5]], "context_ids": [[7]], "labels": [[1]]}
    for name, model, setup, call in [
        ("t", {"kind": "embedding", "vocab": 10**5, "dim": 8}, pairs, ("train", pairs)),
        ("a", AGENT | {"buffer_size": 10**5, "n_steps": 3}, rows(30), ("transitions", rows(1))),
    ]:
        owner, journal = stored_owner(tmp_path / name), tmp_path / name / "journal"
        ask(owner, "create", model)
        ask(owner, call[0], setup)
        before = journal.stat()
        assert "error" not in ask(owner, *call)
        assert 0 < journal.stat().st_size - before.st_size < 1000
        assert journal.stat().st_ino == before.st_ino
        owner.close()


def test_a_journal_stays_bounded(tmp_path):
    owner = stored_owner(tmp_path)
    ask(owner, "create", {"kind": "embedding", "vocab": 200, "dim": 200})
    for value in range(30):  # 9.6 MB in all
        tables = dict.fromkeys(("center", "context"), [[value] * 200] * 200)
        ask(owner, "put_state", tables)
    owner.close()
    assert (tmp_path / "journal").stat().st_size < 5 * 10**6
    assert ask(stored_owner(tmp_path), "get_state") == tables


def test_steps_before_a_divergence_are_stored(tmp_path):
    owner = stored_owner(tmp_path)
    ask(owner, "create", AGENT | {"lr": 1e30})
    ask(owner, "transitions", rows(9))
    assert ask(owner, "update", {"steps": 9})["error"]["code"] == "diverged"
    owner.close()
    assert ask(stored_owner(tmp_path), "describe") == ask(owner, "describe")
