"""A second application on the same Ray: with no token, and then deleted during an update."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hotloop_client import Client
from support.owners import ask, stored_owner
from support.processes import HANG_SECONDS
from support.service_data import new_agent
from support.service_promises import ENDLESS, LIMITS, progress

pytestmark = [pytest.mark.host_independent, pytest.mark.slow]


@pytest.fixture(scope="module")
def http(cluster):
    arguments = {"state_dir": str(cluster.folder / "open"), "token": "", "limits": LIMITS}
    cluster.ask("deploy", "open", arguments | {"replicas": 1, "owners": 1, "cpus": 0})
    with httpx.Client(
        base_url=f"{cluster.url}/open", timeout=HANG_SECONDS, trust_env=False
    ) as http:
        yield http


def test_without_a_token_another_sites_page_is_refused(http):
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
        assert http.get("/v1/models", headers=headers).status_code == 403
    with Client(str(http.base_url), token="") as client:
        assert client.models() == []


def test_shutting_down_stops_an_update_and_stores_its_finished_steps(cluster, http):
    path = new_agent(http, "a")
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(http.post, f"{path}/update", json=ENDLESS)
        progress(http, path)
        cluster.ask("undeploy", "open")
    error = update.result().json()["error"]
    assert error["code"] == "stopped" and "shutdown" in error["message"]
    stored = ask(stored_owner(cluster.folder / "open/owner-0-of-1/models/a"), "describe")
    assert stored["updates"] == error["finished_steps"]
