"""Start an image, time it to /readyz, take a gradient, and check that a model survives SIGTERM.

    python docker/check.py docker run --rm --read-only --tmpfs /tmp --env HOTLOOP_TOKEN \\
        --volume hotloop-check:/state --publish 127.0.0.1:8000:8000 hotloop

The command must serve on 127.0.0.1 with the token in HOTLOOP_TOKEN, keep its state between runs,
and pass signals on. Only the standard library is needed.
"""

import argparse
import contextlib
import http.client
import json
import math
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

TOKEN = secrets.token_hex(16)


def require(condition: bool, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def call(port: int, method: str, path: str, body: object = None, token: str = TOKEN) -> Any:
    """The reply's JSON, or its status if that is an error."""
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request(method, path, None if body is None else json.dumps(body), headers)
        reply = link.getresponse()
        return json.loads(reply.read() or "null") if reply.status < 300 else reply.status


def is_ready(port: int) -> bool:
    try:
        return bool(call(port, "GET", "/readyz") == {"status": "ready"})
    except (OSError, http.client.HTTPException):
        return False


@contextlib.contextmanager
def serving(command: list[str], port: int, patience: float) -> Iterator[None]:
    require(not is_ready(port), f"another server is on port {port}")
    start = time.monotonic()
    with subprocess.Popen(command, env={**os.environ, "HOTLOOP_TOKEN": TOKEN}) as server:
        try:
            while not is_ready(port):
                require(server.poll() is None, f"it ended with status {server.returncode}")
                require(time.monotonic() - start < patience, f"not ready in {patience:g} s")
                time.sleep(0.05)
            print(f"ready in {time.monotonic() - start:.2f} s", flush=True)
            yield
        finally:
            server.terminate()
    require(server.returncode == 0, f"SIGTERM ended it with status {server.returncode}")


def check_gradient(port: int) -> None:
    # The logit is 0, so the loss is log 2, and each row's gradient is -1/2 of the other row.
    tables = {"center": [[1, 0]], "context": [[0, 2]]}
    body = {**tables, "center_ids": [0], "context_ids": [0], "labels": [1]}
    require(call(port, "POST", "/v1/embedding/grad", body, "wrong") == 401, "any token is taken")
    reply = call(port, "POST", "/v1/embedding/grad", body)
    require(isinstance(reply, dict), f"a gradient got status {reply}")
    found = [reply["loss"], *reply["d_center"][0], *reply["d_context"][0]]
    require(math.dist(found, [math.log(2), 0, -1, -0.5, 0]) < 1e-6, f"a gradient is wrong: {reply}")


def train(port: int, model: str) -> None:
    call(port, "PUT", model, {"kind": "sac", "obs_dim": 1, "action_dim": 1, "buffer_size": 8})
    transition = {"obs": [1], "action": [0], "reward": 1, "next_obs": [0], "terminated": False}
    call(port, "POST", f"{model}/transitions", transition)
    reply = call(port, "POST", f"{model}/update", {"steps": 3})
    require(isinstance(reply, dict), f"an update got status {reply}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--patience", type=float, default=300, help="the most seconds to /readyz")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("give the command that starts the container")
    port, model = options.port, f"/v1/models/check-{secrets.token_hex(4)}"
    with serving(options.command, port, options.patience):
        check_gradient(port)
        train(port, model)
        state = call(port, "GET", f"{model}/state")
    with serving(options.command, port, options.patience):
        require(isinstance(state, dict), f"the model's state got status {state}")
        require(call(port, "GET", f"{model}/state") == state, "the model did not survive a restart")
        call(port, "DELETE", model)
    print("ok: the token, a gradient, an update, a clean stop and a restart")


if __name__ == "__main__":
    main()
