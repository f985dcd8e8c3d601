"""A long update runs in pieces, which changes neither its results nor other models' turns."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

from support import sac_data
from support.owners import ask, stored_owner
from support.server import error_of
from support.service_data import (
    AGENT,
    WORDS,
    listed,
    new_agent,
    rows,
)
from support.service_promises import ENDLESS

pytestmark = pytest.mark.host_independent


def test_a_long_update_holds_up_only_its_own_model(client):
    slow, other = new_agent(client, "slow"), new_agent(client, "other")
    client.post(f"{other}/update", json={}).raise_for_status()
    with ThreadPoolExecutor(9) as pool:
        # One more than the queue holds, so a refusal shows that the rest are under way.
        runs = [pool.submit(client.post, f"{slow}/update", json=ENDLESS) for _ in range(9)]
        refused = next(as_completed(runs)).result()
        assert (error_of(refused)[:2], refused.headers["Retry-After"]) == ((429, "busy"), "1")
        assert client.get("/healthz").is_success
        assert client.post(f"{other}/update", json={}).is_success
        assert sum(run.done() for run in runs) == 1
        stopped = client.post(f"{slow}/stop").json()  # which a full queue does not keep out
    errors = [run.result().json()["error"] for run in runs]
    assert sorted(x["code"] for x in errors) == ["busy"] + ["stopped"] * 8
    assert sum(x.get("finished_steps", 0) for x in errors) == stopped["updates"]


def test_an_update_in_pieces_equals_one_call(tmp_path):
    owner, local = stored_owner(tmp_path), sac_data.new_agent(**sac_data.BUSY)
    ask(owner, "create", AGENT | sac_data.BUSY)
    ask(owner, "transitions", rows(50))
    local.add(**sac_data.transitions(50))
    indices = np.random.default_rng(0).integers(50, size=(70, sac_data.BATCH))
    for given in {}, {"indices": indices}:
        served = ask(owner, "update", {"steps": 70} | listed(given))
        np.testing.assert_equal(served, local.update(70, **given))
    indices[-1, 0] = 50
    refused = ask(owner, "update", {"steps": 70, "indices": indices.tolist()})
    assert (refused["error"]["field"], ask(owner, "describe")["updates"]) == ("indices", 140)
    owner.close()


def test_a_divergence_counts_steps_from_the_start_of_the_request(tmp_path):
    owner, center = stored_owner(tmp_path), [[1, 1], [1e30, 1e30]]
    ask(owner, "create", WORDS)
    ask(owner, "put_state", {"center": center, "context": center})
    ids = [[0]] * 5 + [[1]]
    error = ask(owner, "train", {"center_ids": ids, "context_ids": ids, "labels": [[0]] * 6})[
        "error"
    ]
    assert error["code"] == "diverged" and "at step 5 " in error["message"]
    owner.close()
    assert ask(stored_owner(tmp_path), "describe")["steps"] == 5
