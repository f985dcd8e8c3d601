"""The suite runs under the host that `HOTLOOP_HOST` names, libjulia by default."""

import os
import signal

import pytest

from support.backends import backend  # noqa: F401 (a fixture)
from support.pythoncall import juliacall_variables


def pytest_configure(config: pytest.Config) -> None:
    os.environ.setdefault("HOTLOOP_VERIFY", "1")
    # Everything is compiled before the first test, whether or not that is one of `fuse`.
    os.environ.setdefault("HOTLOOP_PRECOMPILE", "1")
    # Two suites run at once, and torch's idle threads would spin on the other's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would wait for it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    host = os.environ.setdefault("HOTLOOP_HOST", "libjulia")
    if host == "juliacall" and "PYTHON_JULIACALL_PROJECT" not in os.environ:
        os.environ.update(juliacall_variables())


def pytest_report_header() -> str:
    return f"hotloop host: {os.environ['HOTLOOP_HOST']}"
