"""Settings, checkpoints, snapshots and tables of the built-in models, with no HTTP."""

import contextlib
import dataclasses

import numpy as np
import pytest

import hotloop
from hotloop._service.models import tables
from support import owners, sac_data
from support.owners import LIMITS, ask, fault, handle, stored_owner
from support.service_data import AGENT, ONE_STEP, WORDS, listed, rows

pytestmark = pytest.mark.host_independent


@pytest.fixture
def agent(tmp_path):
    """The twin of `sac_data.filled_agent()`."""
    with contextlib.closing(stored_owner(tmp_path / "agent")) as owner:
        ask(owner, "create", AGENT)
        ask(owner, "transitions", rows(50))
        yield owner


@pytest.fixture
def words(tmp_path):
    with contextlib.closing(stored_owner(tmp_path / "words")) as owner:
        ask(owner, "create", WORDS | {"vocab": 40, "dim": 3})
        yield owner


def restarted(owner, folder):
    owner.close()
    return contextlib.closing(stored_owner(folder))


def test_new_settings_are_used_and_survive_a_restart(agent, words, tmp_path):
    twin = sac_data.filled_agent()
    twin.lr, twin.actor_lr, twin.gamma, twin.alpha = 0.01, 0.02, 0.5, 0.25
    about = ask(agent, "configure", {"actor_lr": 0.02, "lr": 0.01, "gamma": 0.5, "alpha": 0.25})
    assert about["options"]["gamma"] == about["settings"]["gamma"] == 0.5
    for name, value in {"tau": 2, "batch_size": 4, "alpha": 0, "lr": "fast"}.items():
        assert fault(agent, "configure", {"gamma": 0.1, name: value}) == (422, "invalid", name)
    assert ask(agent, "update", {"steps": 2}) == listed(twin.update(2))
    with restarted(agent, tmp_path / "agent") as again:
        assert ask(again, "update", {"steps": 2}) == listed(twin.update(2))
        assert handle(again, "create", AGENT).status == 200

    local = hotloop.Embedding(40, 3, lr=0.5)
    local.train(**ONE_STEP)
    assert ask(words, "configure", {"lr": 0.5})["options"]["lr"] == 0.5
    with restarted(words, tmp_path / "words") as again:
        ask(again, "train", ONE_STEP)
        assert ask(again, "get_state")["center"] == local.center.tolist()


def test_a_snapshot_takes_back_a_reward_that_makes_every_update_diverge(agent, tmp_path):
    ask(agent, "put_snapshot good")
    ask(agent, "transitions", rows(1) | {"reward": [1e30]})
    for _ in range(2):
        assert fault(agent, "update", {"steps": 1000}) == (422, "diverged", None)
    assert handle(agent, "restore_snapshot good", key="k").status == 200
    with restarted(agent, tmp_path / "agent") as again:
        assert ask(again, "update", {"steps": 100}) == listed(sac_data.filled_agent().update(100))
        assert handle(again, "restore_snapshot good", key="k").replayed
        assert ask(again, "describe")["updates"] == 100


def test_snapshots_are_limited_checked_and_deleted_with_their_model(words, tmp_path, monkeypatch):
    monkeypatch.setattr(owners, "LIMITS", dataclasses.replace(LIMITS, max_snapshots=2))
    assert [handle(words, f"put_snapshot {x}").status for x in "abac"] == [200, 200, 200, 422]
    assert handle(words, "delete_snapshot b").status == 204
    assert [x["name"] for x in ask(words, "list_snapshots")["snapshots"]] == ["a"]
    assert fault(words, "restore_snapshot b") == (404, "not_found", "snapshot")
    file = tmp_path / "words" / "snapshots" / "a.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert fault(words, "restore_snapshot a") == (422, "invalid", "snapshot")
    handle(words, "delete")
    ask(words, "create", WORDS)
    assert ask(words, "list_snapshots") == {"snapshots": []}


def test_rows_and_neighbours_are_those_of_a_plain_search(words, monkeypatch):
    monkeypatch.setattr(tables, "_PIECE_NUMBERS", 21)
    table = hotloop.Embedding(40, 3).context
    assert ask(words, "rows", {"ids": [[3], [0]], "table": "context"}) == {
        "rows": table[[[3], [0]]].tolist()
    }
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    cosines = units[[3, 39]] @ units.T
    order = np.argsort(-cosines)
    found = ask(words, "neighbours", {"ids": [3, 39], "k": 5, "table": "context"})
    assert found["ids"] == order[:, 1:6].tolist()
    np.testing.assert_allclose(found["similarities"], -np.sort(-cosines)[:, 1:6], atol=1e-6)
    query = {"vectors": (1e30 * table[3]).tolist(), "k": 99, "table": "context"}
    assert ask(words, "neighbours", query)["ids"] == order[0].tolist()


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("rows", {"ids": [40]}, "ids"),
        ("rows", {"ids": [0.5]}, "ids"),
        ("rows", {"ids": [0], "table": "other"}, "table"),
        ("neighbours", {}, "ids"),
        ("neighbours", {"ids": [0], "k": 0}, "k"),
        ("neighbours", {"ids": [0] * 2000}, "ids"),
        ("neighbours", {"vectors": [1, 2]}, "vectors"),
    ],
)
def test_a_bad_query_names_its_field(words, route, body, field):
    assert fault(words, route, body) == (422, "invalid", field)
