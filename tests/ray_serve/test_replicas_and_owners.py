"""Requests spread over replicas, and survive the death of a replica or an owner."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotloop
from hotloop.ray_serve._owners import owner_of
from support.processes import HANG_SECONDS
from support.server import error_of
from support.service_data import ONE_STEP, WORDS

pytestmark = [pytest.mark.host_independent, pytest.mark.slow]

# By `printf NAME | sha256sum`: the 16th hex digit is even for the first, and odd for the second.
ON_OWNER_0, ON_OWNER_1 = "a", "d"
PAIRS = [[0, 1, 2]], [[3, 4, 0]], [[1, 0, 1]]
# With zero tables the loss is log 2.
ZEROS = {"center": [[0]], "context": [[0]], "center_ids": [0], "context_ids": [0], "labels": [1]}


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


def test_stateless_requests_spread_over_both_replicas(cluster):
    assert len(replicas_that_answer(cluster, 2)) == 2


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


def test_an_owner_with_a_damaged_journal_serves_its_other_models(cluster):
    assert cluster.client.damaged_models() == ["b"]
    assert error_of(cluster.http.get("/v1/models/b")) == (507, "damaged", "name")
    assert owner_of("b", 2) == owner_of("c", 2) == 0
    cluster.client.create_embedding("c", 5, 2).train(*PAIRS)
    cluster.client.delete("c")


def test_an_owners_full_disk_shows_on_readyz_and_delete_still_works(cluster):
    http, path, owner = cluster.http, "/v1/models/c", cluster.ask("pid", "owner-0")
    http.put(path, json=WORDS).raise_for_status()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(owner, resource.RLIMIT_FSIZE, (0, usual[1]))  # Every write now fails.
    try:
        assert error_of(http.post(f"{path}/train", json=ONE_STEP))[:2] == (507, "storage")
        assert error_of(http.get("/readyz"))[:2] == (503, "storage")
        assert http.delete(path).status_code == 204
    finally:
        resource.prlimit(owner, resource.RLIMIT_FSIZE, usual)
    assert http.get("/readyz").is_success
