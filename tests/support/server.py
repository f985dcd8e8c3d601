"""A real `hotloop serve` process on a free loopback port."""

import contextlib
import sys
import time

import httpx

from support.processes import HANG_SECONDS, started

BINARY = "application/x-safetensors"
SERVE = (sys.executable, "-m", "hotloop", "serve", "--port", "0")


@contextlib.contextmanager
def serving(*options, **variables):
    """The process and a client of it. Julia may still be starting. It is killed afterwards.

    `process.said` is what it logged before it listened.
    """
    with started(*SERVE, *options, **{"HOTLOOP_TOKEN": None} | variables) as process:
        said = []  # a first start tells what it installs
        while not (line := process.stderr.readline()).startswith("Serving on "):
            assert line, "".join(said)
            said.append(line)
        url, process.said = line.split()[-1], "".join(said)
        with httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False) as client:
            yield process, client


def eventually(find):
    """The first true value that `find` returns."""
    deadline = time.monotonic() + HANG_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def error_of(reply):
    """An error's status, code and field."""
    error = reply.json()["error"]
    return reply.status_code, error["code"], error["field"]
