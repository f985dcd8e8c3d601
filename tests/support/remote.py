"""A real `hotloop serve` on loopback, for the clients to talk to."""

import contextlib
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from support.processes import started

TOKEN = "a-token-for-tests"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(state_dir: Path, port: int = 0) -> Iterator[str]:
    """Give a server's URL, and kill it with no warning afterwards."""
    command = sys.executable, "-m", "hotloop", "serve", "--port", port, "--state-dir", state_dir
    with started(*command, HOTLOOP_TOKEN=TOKEN) as process:
        seen = []
        for line in process.stderr:
            if line.startswith("Serving on"):
                yield line.split()[-1]
                return
            seen.append(line)
        raise AssertionError(f"the server ended:\n{''.join(seen)}")
