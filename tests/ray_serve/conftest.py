"""The service on a real Ray, which runs in a child process and stays on loopback."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import hotloop
from hotloop_client import Client, Retry
from support.processes import HANG_SECONDS
from support.remote import TOKEN, free_port
from support.service_promises import LIMITS

DRIVER = Path(__file__).parents[1] / "support" / "ray_driver.py"


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ray"), free_port()
    damaged = folder / "state" / "owner-0-of-2" / "models" / "b"
    damaged.mkdir(parents=True)
    (damaged / "journal").touch()
    arguments = {"state_dir": str(folder / "state"), "cpus": 0, "limits": LIMITS}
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
                "RAY_worker_niceness": "0",  # or on a busy machine they starve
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
