"""How `hotloop serve` starts, and how it ends on a signal."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from support.owners import ask, stored_owner
from support.processes import HANG_SECONDS, finish, started
from support.server import eventually, serving
from support.service_data import (
    GRAD,
    new_agent,
)
from support.service_promises import ENDLESS, head, progress, sent

pytestmark = pytest.mark.host_independent


def test_it_becomes_ready_and_describes_itself(client):
    eventually(lambda: client.get("/readyz").is_success)
    info = client.get("/v1/info").json()
    assert info["versions"]["julia"].startswith("1.") and info["limits"]["max_queue"] == 8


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


def test_importing_the_command_needs_no_extra():
    code = "import sys, hotloop._cli; assert not {'fastapi', 'pydantic'} & set(sys.modules)"
    with started(sys.executable, "-c", code) as process:
        finish(process)


def test_sigterm_lets_requests_finish(tmp_path):
    options = "--state-dir", tmp_path, "--max-queue", 2, "--max-shutdown-seconds", HANG_SECONDS
    with serving(*options) as (process, client), ThreadPoolExecutor(3) as pool:
        path, body = new_agent(client, "a"), {"steps": 30_000}
        runs = [pool.submit(client.post, f"{path}/update", json=body) for _ in range(3)]
        assert next(as_completed(runs)).result().status_code == 429  # so two are under way
        process.terminate()
        assert sorted(run.result().status_code for run in runs) == [200, 200, 429]
        process.wait(HANG_SECONDS)
    assert ask(stored_owner(tmp_path / "models/a"), "describe")["updates"] == 60_000


def test_sigterm_stops_an_update_that_outlasts_its_time_and_stores_the_finished_steps(tmp_path):
    options = "--state-dir", tmp_path, "--max-steps", 10**6, "--max-shutdown-seconds", 1
    options += "--max-silence-seconds", 10 * HANG_SECONDS
    with serving(*options) as (process, client), ThreadPoolExecutor(1) as pool:
        path = new_agent(client, "a")
        update = pool.submit(client.post, f"{path}/update", json=ENDLESS)
        lines = "Content-Type: application/json", "Content-Length: 9", ""
        with sent(
            client, head(client, f"POST {GRAD}", *lines)
        ):  # nor may a stalled client delay it
            progress(client, path)
            process.terminate()
            process.wait(HANG_SECONDS)
    error = update.result().json()["error"]
    assert error["code"] == "stopped" and "shutdown" in error["message"]
    stored = ask(stored_owner(tmp_path / "models/a"), "describe")
    assert 0 < stored["updates"] == error["finished_steps"] < 10**6
