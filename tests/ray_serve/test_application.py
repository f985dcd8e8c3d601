"""The service on a real Ray, which runs in a child process and stays on loopback."""

import ipaddress
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import hotloop
import hotloop_client
from hotloop.ray_serve import Limits, application, from_config
from hotloop.ray_serve._owners import owner_of, share
from hotloop.ray_serve._replica import came_by_loopback
from hotloop_client import Client, Retry
from support.processes import HANG_SECONDS
from support.remote import TOKEN, free_port

pytestmark = pytest.mark.host_independent

DRIVER = Path(__file__).parents[1] / "support" / "ray_driver.py"
# By `printf NAME | sha256sum`: the 16th hex digit is even for the first, and odd for the second.
ON_OWNER_0, ON_OWNER_1 = "a", "d"
PAIRS = [[0, 1, 2]], [[3, 4, 0]], [[1, 0, 1]]
# With zero tables the loss is log 2.
ZEROS = {"center": [[0]], "context": [[0]], "center_ids": [0], "context_ids": [0], "labels": [1]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ray"), free_port()
    limits = {"max_steps": 50, "max_body_bytes": 100_000}
    arguments = {"state_dir": str(folder / "state"), "cpus": 0, "limits": limits}
    with (
        tempfile.TemporaryDirectory() as short,  # Ray's sockets need a short path.
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, DRIVER, str(port), json.dumps(arguments)],
            env={
                **os.environ,
                "PYTHONPATH": str(Path(hotloop.__file__).parents[1]),
                "HOTLOOP_TOKEN": TOKEN,
                "RAY_TMPDIR": short,
                "RAY_raylet_start_wait_time_s": str(HANG_SECONDS),
                "RAY_worker_register_timeout_seconds": str(HANG_SECONDS),
                "RAY_agent_register_timeout_ms": str(1000 * HANG_SECONDS),
                "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray writes one to the home folder
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as driver,
    ):

        def answer():
            line = driver.stdout.readline()
            assert line, (folder / "log").read_text()
            return json.loads(line)

        def ask(*command):
            print(json.dumps(command), file=driver.stdin, flush=True)
            return answer()

        answer()
        url, patient = f"http://127.0.0.1:{port}", Retry(HANG_SECONDS, max_wait=1)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with (
            Client(url, token=TOKEN, retry=patient, timeout=HANG_SECONDS) as client,
            httpx.Client(
                base_url=url, headers=headers, timeout=HANG_SECONDS, trust_env=False
            ) as http,
        ):
            yield SimpleNamespace(url=url, client=client, http=http, ask=ask, folder=folder)


def replicas_that_answer(cluster, wanted, gone=None):
    """Ask for gradients until so many replicas, apart from `gone`, have given one."""
    seen, deadline = set(), time.monotonic() + HANG_SECONDS
    while len(seen - {gone}) < wanted:
        assert time.monotonic() < deadline, seen
        reply = cluster.http.post("/v1/embedding/grad", json=ZEROS)
        if reply.status_code == 200:
            assert reply.json()["loss"] == pytest.approx(np.log(2))
            seen.add(reply.headers["hotloop-replica"])
        else:
            assert gone, reply.text
        time.sleep(0.1)
    return seen - {gone}


@pytest.mark.slow
def test_stateless_requests_spread_over_both_replicas(cluster):
    assert len(replicas_that_answer(cluster, 2)) == 2


@pytest.mark.slow
def test_the_token_and_the_limits_still_hold(cluster):
    with Client(cluster.url, token="wrong") as stranger:
        for attempt in (stranger.models, lambda: stranger.create_embedding("x", 5, 2)):
            with pytest.raises(hotloop_client.AuthenticationError):
                attempt()
    model = cluster.client.create_embedding("limited", 5, 2)
    with pytest.raises(hotloop_client.LimitError, match="max_steps is 50"):
        model.train(*np.zeros((3, 51, 1), int))
    with pytest.raises(hotloop_client.InputError, match="center_ids"):
        model.train([[5]], [[0]], [[1]])
    assert model.steps == 0
    path, headers = "/v1/models/limited/train", {"Content-Type": "application/json"}
    streamed = cluster.http.post(path, content=iter([b" " * 60_000] * 2), headers=headers)
    assert streamed.status_code == 413
    assert cluster.http.post(path, data={"a": "form"}).status_code == 415
    assert cluster.http.get("/docs").status_code == 200
    cluster.client.delete("limited")
    with pytest.raises(hotloop_client.NotFoundError):
        model.describe()


@pytest.mark.slow
def test_killing_a_replica_and_an_owner_under_load_loses_and_repeats_nothing(cluster):
    client, local = cluster.client, hotloop.Embedding(5, 2, "adam")
    model = client.create_embedding(ON_OWNER_0, 5, 2, optimizer="adam")
    bystander = client.create_embedding(ON_OWNER_1, 5, 2)
    assert client.models() == [ON_OWNER_0, ON_OWNER_1]
    assert (cluster.folder / "state" / "owner-0-of-2" / "models" / ON_OWNER_0).is_dir()

    body = dict(zip(("center_ids", "context_ids", "labels"), PAIRS, strict=True))
    keyed = {"url": f"/v1/models/{ON_OWNER_0}/train", "json": body}
    first = cluster.http.post(**keyed, headers={"Idempotency-Key": "before"})
    victim, survivor = replicas_that_answer(cluster, 2)
    with ThreadPoolExecutor(4) as pool:
        steps = [pool.submit(model.train, *PAIRS) for _ in range(200)]
        steps[10].result()
        cluster.ask("kill", victim)
        cluster.ask("kill", "owner-0")
        assert bystander.steps == 0
        steps += [pool.submit(model.train, *PAIRS) for _ in range(10)]
        losses = [step.result()[0] for step in steps]

    expected = [local.train(*PAIRS)[0] for _ in range(211)]
    assert sorted(losses) == sorted(expected[1:])
    np.testing.assert_array_equal(model.center, local.center)
    assert survivor in replicas_that_answer(cluster, 2, gone=victim)
    again = cluster.http.post(**keyed, headers={"Idempotency-Key": "before"})
    assert (again.content, again.headers["idempotency-replayed"]) == (first.content, "true")
    assert model.steps == 211


@pytest.mark.slow
def test_without_a_token_another_sites_page_is_refused(cluster):
    arguments = {"state_dir": str(cluster.folder / "open"), "token": "", "cpus": 0}
    cluster.ask("deploy", "open", arguments | {"replicas": 1, "owners": 1})
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
        assert cluster.http.get("/open/v1/models", headers=headers).status_code == 403
    with Client(f"{cluster.url}/open", token="") as client:
        assert client.models() == []


@pytest.mark.slow
def test_the_sweep_depends_on_the_seed_and_not_on_the_worker(cluster):
    first, other, again = cluster.ask("sweep", [0, 1, 0], 400)
    assert first == again != other


@pytest.mark.slow
def test_a_local_ray_stays_on_loopback(cluster):
    addresses = cluster.ask("addresses")
    assert addresses
    assert all(ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback for x in addresses)
    programs = cluster.ask("programs")
    assert any("gcs_server" in x for x in programs)
    assert not any("dashboard/dashboard.py" in x for x in programs)


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (("127.0.0.1", 80), True),
        (("::1", 80), True),
        (("::ffff:127.0.0.1", 80), True),
        (("192.0.2.1", 80), False),
        (("::ffff:192.0.2.1", 80), False),
        (None, False),
    ],
)
def test_only_loopback_counts_as_private(server, expected):
    assert came_by_loopback({"server": server}) is expected


def test_a_name_always_has_the_same_owner():
    assert [owner_of(name, 2) for name in (ON_OWNER_0, ON_OWNER_1)] == [0, 1]


@pytest.mark.parametrize("owners", [1, 2, 3, 7])
def test_the_owners_shares_add_up_to_the_limits(owners):
    parts = [share(Limits(max_models=10, max_total_bytes=1001), i, owners) for i in range(owners)]
    assert sum(x.max_models for x in parts) == 10
    assert sum(x.max_total_bytes for x in parts) == 1001


@pytest.mark.parametrize(("found", "message"), [("owner-1-of-3", "owners=3"), ("models", "serve")])
def test_a_folder_whose_models_would_go_missing_is_refused(tmp_path, found, message):
    (tmp_path / found).mkdir()
    with pytest.raises(hotloop.InputError, match=message):
        application(tmp_path, owners=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("replicas", 0),
        ("owners", 65),
        ("cpus", -1),
        ("token", 7),
        ("allowed_hosts", "one.example"),
        ("allow_unauthenticated", "no"),
        ("state_dir", None),
        ("replica", 2),
    ],
)
def test_a_bad_argument_is_named(tmp_path, name, value):
    with pytest.raises(hotloop.HotloopError, match=name):
        from_config({"state_dir": tmp_path, name: value})
