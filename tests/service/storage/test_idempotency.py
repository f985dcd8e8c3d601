"""A request that is repeated with its key is applied once."""

import pytest

from support.owners import ask, handle, stored_owner
from support.processes import finish, started
from support.server import SERVE, error_of, serving
from support.service_data import (
    AGENT,
    PATH,
    keyed,
    rows,
)

pytestmark = pytest.mark.host_independent


def test_a_key_is_applied_once_across_restarts(tmp_path):
    with serving("--state-dir", tmp_path) as (_, client):
        for path in PATH, "/v1/models/gone":
            client.put(path, json=AGENT).raise_for_status()
        client.post(f"{PATH}/transitions", json=rows(3), headers=keyed("k")).raise_for_status()
        client.delete("/v1/models/gone", headers=keyed("d")).raise_for_status()
        with started(*SERVE, "--state-dir", tmp_path) as second:
            assert "Another server" in finish(second, 1).stderr
    with serving("--state-dir", tmp_path) as (_, client):
        again = client.post(f"{PATH}/transitions", json=rows(3), headers=keyed("k"))
        assert (again.json(), again.headers["Idempotency-Replayed"]) == ({"stored": 3}, "true")
        other = client.post(f"{PATH}/transitions", json=rows(4), headers=keyed("k"))
        assert error_of(other) == (422, "key_reused", "Idempotency-Key")
        assert client.get(PATH).json()["stored"] == 3
        assert client.delete("/v1/models/gone", headers=keyed("d")).status_code == 204
        assert client.get("/v1/models").json() == {"models": ["a"]}


def test_the_latest_10000_keys_survive_a_rewrite(tmp_path):
    def act(owner, key):
        return handle(owner, "act", {"obs": [0] * 5}, key=f"é{key:0200}")

    owner, journal = stored_owner(tmp_path), tmp_path / "journal"
    ask(owner, "create", AGENT)
    with journal.open("rb") as first:
        replies = [act(owner, key) for key in range(12_000)]
        assert first.read(1000) != journal.read_bytes()[:1000]
    owner.close()
    owner = stored_owner(tmp_path)
    assert act(owner, 2000) == replies[2000]._replace(replayed=True)
    assert not act(owner, 1999).replayed
    owner.close()
