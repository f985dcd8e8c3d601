"""A full disk refuses changes cleanly, says so, and still lets models be deleted."""

import errno
import os
import resource

import pytest

from support.owners import ask, stored_owner
from support.server import error_of, eventually, serving
from support.service_data import (
    AGENT,
    PATH,
    WORDS,
    keyed,
    rows,
)

pytestmark = pytest.mark.host_independent


def test_a_full_disk_is_reported_and_a_model_can_still_be_deleted(tmp_path):
    with serving("--state-dir", tmp_path) as (process, client):
        for path in PATH, "/v1/models/spare":
            client.put(path, json=AGENT).raise_for_status()
        client.post(f"{PATH}/transitions", json=rows(3)).raise_for_status()
        eventually(lambda: client.get("/readyz").is_success)

        # A limit on the size of files cuts a write short, as a full disk does.
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (tmp_path / "models/a/journal").stat().st_size + 100, 0:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, usual[1]))
            full = client.post(f"{PATH}/transitions", json=rows(9), headers=keyed("k"))
            assert error_of(full)[:2] == (507, "storage")
            assert client.get(PATH).json()["stored"] == 3
        assert error_of(client.put("/v1/models/new", json=WORDS))[:2] == (507, "storage")
        unready, reason = client.get("/readyz"), os.strerror(errno.EFBIG)
        assert error_of(unready)[:2] == (503, "storage") and reason in unready.text
        assert client.get("/healthz").is_success and client.get(f"{PATH}/state").is_success
        assert client.delete("/v1/models/spare", headers=keyed("d")).status_code == 204
        assert not (tmp_path / "models/spare/journal").exists()

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, usual)
        assert client.get("/readyz").is_success
        retried = client.post(f"{PATH}/transitions", json=rows(9), headers=keyed("k"))
        assert retried.json() == {"stored": 12}
        assert client.get("/v1/models").json() == {"models": ["a"]}
        process.kill()
        assert f"models/a/journal: {reason}" in process.stderr.read()
    assert ask(stored_owner(tmp_path / "models/a"), "describe")["stored"] == 12
