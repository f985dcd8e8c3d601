"""Starting one host per process, and retiring it after a fork and at exit."""

import atexit
import os
import threading
from typing import Any

from .. import _toolchain
from .._errors import HotloopError, SetupError
from . import _borrowed, _exit, _load
from ._choice import choose, requested_host
from ._host import EXITING, FORKED, Host
from ._resident import Resident

_lock = threading.Lock()
_host: Host | None = None
_resident: Resident | None = None  # Set once we begin to load Julia, which can't be undone.
_refusal: str | None = None


def start() -> Host:
    """The host of this process. The first call installs what is missing and starts Julia."""
    if _host is not None:
        return _host
    if _refusal is not None:
        raise HotloopError(_refusal)
    with _lock:
        return _host or _start()


def julia() -> Any:
    """The `HotLoop` Julia module as a juliacall object, for losses and updates written in Julia.

    If you have imported juliacall, HotLoop is loaded into your session. Otherwise Julia is started
    as for any other hotloop call. Under the libjulia host this raises a `SetupError`.
    """
    host = start()
    host.guard()
    if host.name != "juliacall":
        raise SetupError(
            f"hotloop.julia() needs juliacall, but this process runs Julia through libjulia "
            f"({host.reason}). Import juliacall before the first hotloop call, or set "
            "HOTLOOP_HOST=juliacall."
        )
    import juliacall

    return juliacall.Main.seval(_load.MODULE)


def _start() -> Host:
    global _host, _resident
    if _resident is None:
        requested = requested_host()
        _toolchain.find_enzyme()
        if _borrowed.is_running():
            _host = _borrowed.join(requested)
            return _host
        plan = choose(requested)
        _resident = Resident(plan, _toolchain.precompile(plan.julia))
    _host = _resident.wait()
    return _host


def _retire(refusal: str) -> None:
    global _refusal
    _refusal = refusal
    if _host is not None:
        _host.refusal = refusal


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # Its holder may be a thread that the child does not have.
    if _resident is not None or _borrowed.is_running():
        _retire(FORKED)


def _at_exit() -> None:
    if _refusal is None and (_resident is not None or _host is not None):
        _retire(EXITING)
        if _resident is not None:
            _exit.shut_down(_resident)


# Registered at import, so that exit handlers which the user adds later run while Julia lives.
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
