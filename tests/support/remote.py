"""A real `hotloop serve` on loopback, for the clients to talk to."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from support import server

TOKEN = "a-token-for-tests"
OWN_CODE = (
    *("--app-dir", Path(__file__).parent),
    *("--model", "line=own_models:Line", "--model", "sampler=own_models.py:Sampler"),
    *("--loss", "ridge=losses.jl:ridge"),
)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(state_dir: Path, port: int = 0, options: Sequence[object] = ()) -> Iterator[str]:
    """Give a server's URL, and kill it with no warning afterwards."""
    options = "--port", port, "--state-dir", state_dir, *options
    with server.serving(*options, HOTLOOP_TOKEN=TOKEN) as running:
        yield str(running[1].base_url).rstrip("/")
