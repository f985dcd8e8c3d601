"""Journals of format 1 open whole.

`service-v1-trained` was written by a server at commit 54043f7. Its `expected.json` holds what that
server then replied, including to three further requests that the journals don't have.
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.owners import ask, handle, stored_owner
from support.server import serving
from support.service_data import (
    JSON,
    keyed,
)

pytestmark = pytest.mark.host_independent

DATA = Path(__file__).parents[2] / "data"


def test_a_state_folder_of_format_1_still_opens(tmp_path):
    shutil.copytree(DATA / "service-v1", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    with serving("--state-dir", tmp_path) as (_, client):
        for name, state in expected.items():
            np.testing.assert_equal(client.get(f"/v1/models/{name}/state").json(), state)
        path = "/v1/models/agent"
        again = client.post(f"{path}/update", content=b'{"steps":2}', headers=keyed("k") | JSON)
        assert again.headers["Idempotency-Replayed"] == "true"
        assert [client.get(path).json()[x] for x in ("stored", "updates")] == [2, 2]


@pytest.fixture
def models(tmp_path):
    return shutil.copytree(DATA / "service-v1-trained" / "models", tmp_path / "models")


@pytest.mark.parametrize("upgraded", [False, True])
def test_training_goes_on_as_it_did_on_the_server_that_wrote_the_journal(models, upgraded, caplog):
    expected = json.loads((DATA / "service-v1-trained" / "expected.json").read_text())
    owners = {name: stored_owner(models / name) for name in ("agent", "words")}
    for name, owner in owners.items():
        if upgraded:  # The first change rewrites the file in the present format.
            assert handle(owner, "put_state", expected["states"][name]).status == 204
            owner.close()
            assert (models / name / "journal").read_bytes().startswith(b"hotloop journal 2\n")
            owner = owners[name] = stored_owner(models / name)
        assert ask(owner, "describe").items() >= expected["descriptions"][name].items()
        assert ask(owner, "get_state") == expected["states"][name]
    again = handle(owners["agent"], "update", {"steps": 3}, key="k")
    assert again.replayed and json.loads(again.body) == expected["keyed"]
    # These depend on the buffer, the optimisers' moments and the random counters.
    for request in expected["next"]:
        name, operation = request["path"].split("/")
        reply = ask(owners[name], operation, request["body"])
        for key, values in request["reply"].items():
            np.testing.assert_allclose(reply[key], values, rtol=1e-4, atol=1e-6)
    for owner in owners.values():
        owner.close()
    assert "error" in ask(stored_owner(models / "gone"), "describe")
    assert not caplog.text


def test_a_short_tail_is_dropped_with_a_warning_and_a_copy(models, caplog):
    journal = models / "words" / "journal"
    journal.write_bytes(cut := journal.read_bytes()[:-9])
    with contextlib.closing(stored_owner(journal.parent)) as owner:
        assert ask(owner, "describe")["steps"] == 3
    assert "were dropped" in caplog.text
    assert [x.read_bytes() for x in journal.parent.glob("journal.damaged-*")] == [cut]


def test_an_altered_last_record_is_damage(models):
    journal = models / "words" / "journal"
    whole = journal.read_bytes()
    journal.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert ask(stored_owner(journal.parent), "describe")["error"]["code"] == "damaged"
