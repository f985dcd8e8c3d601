"""What `hotloop serve --state-dir` acknowledges, it keeps."""

import json
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import pytest

from hotloop import CheckpointError
from hotloop._service.messages import Call
from hotloop._service.owner import Owner
from hotloop._service.settings import Limits
from support import sac_data
from support.processes import HANG_SECONDS, finish, started
from support.server import SERVE, error_of, serving

pytestmark = pytest.mark.host_independent

ROOT = Path(__file__).parents[2]
AGENT = {"kind": "sac", "obs_dim": sac_data.OBS, "action_dim": sac_data.ACT, "hidden": [16, 9]}
AGENT |= {"batch_size": sac_data.BATCH, "buffer_size": sac_data.CAPACITY}
PATH = "/v1/models/a"
JSON = {"Content-Type": "application/json"}


def rows(count):
    return {name: x.tolist() for name, x in sac_data.transitions(count).items()}


def keyed(key):
    return {"Idempotency-Key": key}


def ask(owner, operation, body=None):
    reply = owner.handle(Call(operation, json.dumps(body or {}).encode()))
    return json.loads(reply.body or "null")


def test_random_kills_lose_nothing():
    with started(sys.executable, "-m", "benchmarks.durability", "--kills", 2, cwd=ROOT) as process:
        assert "none lost" in finish(process).stdout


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


def test_a_full_disk_refuses_cleanly_and_sigterm_drains(tmp_path):
    with serving("--state-dir", tmp_path, "--max-queue", 2) as (process, client):
        client.put(PATH, json=AGENT).raise_for_status()
        client.post(f"{PATH}/transitions", json=rows(3)).raise_for_status()
        client.post(f"{PATH}/update", json={}).raise_for_status()

        # A limit on the size of files cuts a write short, as a full disk does.
        room = (tmp_path / "models/a/journal").stat().st_size + 100
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, usual[1]))
        full = client.post(f"{PATH}/transitions", json=rows(9), headers=keyed("k"))
        assert error_of(full)[:2] == (507, "storage")
        assert client.get(PATH).json()["stored"] == 3
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, usual)
        retried = client.post(f"{PATH}/transitions", json=rows(9), headers=keyed("k"))
        assert retried.json() == {"stored": 12}

        with ThreadPoolExecutor(3) as pool:
            body = {"steps": 30_000}
            runs = [pool.submit(client.post, f"{PATH}/update", json=body) for _ in range(3)]
            assert next(as_completed(runs)).result().status_code == 429  # so two are under way
            process.terminate()
            assert sorted(run.result().status_code for run in runs) == [200, 200, 429]
        process.wait()
    found = ask(Owner("a", tmp_path / "models/a", Limits()), "describe")
    assert (found["stored"], found["updates"]) == (12, 60_001)


def test_what_is_written_follows_what_changed(tmp_path):
    pairs = {"center_ids": [[5]], "context_ids": [[7]], "labels": [[1]]}
    for name, model, setup, call in [
        ("t", {"kind": "embedding", "vocab": 10**5, "dim": 8}, pairs, ("train", pairs)),
        ("a", AGENT | {"buffer_size": 10**5, "n_steps": 3}, rows(30), ("transitions", rows(1))),
    ]:
        owner, journal = Owner(name, tmp_path / name, Limits()), tmp_path / name / "journal"
        ask(owner, "create", model)
        ask(owner, call[0], setup)
        before = journal.stat()
        assert "error" not in ask(owner, *call)
        assert 0 < journal.stat().st_size - before.st_size < 1000
        assert journal.stat().st_ino == before.st_ino
        owner.close()


def test_a_journal_stays_bounded(tmp_path):
    owner = Owner("t", tmp_path, Limits())
    ask(owner, "create", {"kind": "embedding", "vocab": 200, "dim": 200})
    for value in range(30):  # 9.6 MB in all
        tables = dict.fromkeys(("center", "context"), [[value] * 200] * 200)
        ask(owner, "put_state", tables)
    owner.close()
    assert (tmp_path / "journal").stat().st_size < 5 * 10**6
    assert ask(Owner("t", tmp_path, Limits()), "get_state") == tables


def test_steps_before_a_divergence_are_stored(tmp_path):
    owner = Owner("a", tmp_path, Limits())
    ask(owner, "create", AGENT | {"lr": 1e30})
    ask(owner, "transitions", rows(9))
    assert ask(owner, "update", {"steps": 9})["error"]["code"] == "diverged"
    owner.close()
    assert ask(Owner("a", tmp_path, Limits()), "describe") == ask(owner, "describe")


def test_a_torn_last_record_is_dropped_but_earlier_damage_is_reported(tmp_path):
    owner, journal, ends = Owner("a", tmp_path, Limits()), tmp_path / "journal", []
    ask(owner, "create", AGENT)
    for _ in range(2):
        ask(owner, "transitions", rows(1))
        ends.append(journal.stat().st_size)
    owner.close()
    whole = journal.read_bytes()
    for cut in range(*ends, 7):
        journal.write_bytes(whole[:cut])
        owner = Owner("a", tmp_path, Limits())
        assert ask(owner, "transitions", rows(5)) == {"stored": 6}
        owner.close()
        assert ask(Owner("a", tmp_path, Limits()), "describe")["stored"] == 6
    journal.write_bytes(whole[: ends[0] - 1] + b"\x55" + whole[ends[0] :])
    with pytest.raises(CheckpointError, match="damaged"):
        Owner("a", tmp_path, Limits())
    journal.write_bytes(whole.replace(b"journal 1", b"journal 2"))
    with pytest.raises(CheckpointError, match="newer format"):
        Owner("a", tmp_path, Limits())


def test_a_state_folder_of_format_1_still_opens(tmp_path):
    shutil.copytree(ROOT / "tests/data/service-v1", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    with serving("--state-dir", tmp_path) as (_, client):
        for name, state in expected.items():
            np.testing.assert_equal(client.get(f"/v1/models/{name}/state").json(), state)
        path = "/v1/models/agent"
        again = client.post(f"{path}/update", content=b'{"steps":2}', headers=keyed("k") | JSON)
        assert again.headers["Idempotency-Replayed"] == "true"
        assert [client.get(path).json()[x] for x in ("stored", "updates")] == [2, 2]


def test_the_latest_10000_keys_survive_a_rewrite(tmp_path):
    def act(owner, key):
        return owner.handle(Call("act", b'{"obs": [0, 0, 0, 0, 0]}', key=f"é{key:0200}"))

    owner, journal = Owner("a", tmp_path, Limits()), tmp_path / "journal"
    ask(owner, "create", AGENT)
    with journal.open("rb") as first:
        replies = [act(owner, key) for key in range(12_000)]
        assert first.read(1000) != journal.read_bytes()[:1000]
    owner.close()
    owner = Owner("a", tmp_path, Limits())
    assert act(owner, 2000) == replies[2000]._replace(replayed=True)
    assert not act(owner, 1999).replayed
    owner.close()


def test_a_model_matches_its_own_options_and_a_conflict_names_the_difference():
    with serving() as (_, client):
        options = client.put(PATH, json=AGENT).json()["options"]
        assert client.put(PATH, json={"kind": "sac", **options}).status_code == 200
        other = client.put(PATH, json={"kind": "sac", **options, "tau": 0.5})
        assert other.status_code == 409
        assert "another tau." in other.json()["error"]["message"]
        for change in ({"lr": 0.1}, {"weight_decay": 0.1}, {"seed": 99}):
            assert client.put(PATH, json=AGENT | change).status_code == 409


def test_ctrl_c_stops_a_server_that_is_warming_up():
    with serving() as (process, _):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) in (0, 130, -signal.SIGINT)


def test_a_server_that_can_never_be_ready_ends_with_the_cause():
    with serving(HOTLOOP_THREADS="0") as (process, _):
        assert process.wait(HANG_SECONDS) == 1
        said = process.stderr.read()
    assert "HOTLOOP_THREADS is" in said
    assert "Traceback" not in said
