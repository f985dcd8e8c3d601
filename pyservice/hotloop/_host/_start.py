"""Starting one host per process, and refusing calls after a fork or once Python is exiting."""

import atexit
import os
import threading
from typing import Any

from .. import _toolchain
from .._errors import HotloopError, SetupError
from . import _existing, _exit, _load
from ._choice import choose, quick_launcher, requested_host
from ._host import EXITING, FORKED, Host
from ._julia_thread import JuliaThread

_lock = threading.Lock()
_host: Host | None = None
_julia_thread: JuliaThread | None = None  # Set once we begin to load Julia, which can't be undone.
_refusal: str | None = None


def start(*, for_fuse: bool = False) -> Host:
    """Return this process's host. The first call installs what is missing and starts Julia.

    With `for_fuse`, that call installs and compiles no more than a fused step needs.
    """
    if _host is not None:
        return _host
    if _refusal is not None:
        raise HotloopError(_refusal)
    with _lock:
        return _host or _start(for_fuse)


def can_run() -> bool:
    """Whether this process may use Julia. It may not after a fork from one that had started it."""
    return _refusal is None


def julia() -> Any:
    """Return the `HotLoop` Julia module as a juliacall object, to write losses in Julia.

    If you have imported juliacall, HotLoop is loaded into your session. Otherwise Julia is started
    as for any other hotloop call. Where juliacall can't run, this raises a `SetupError`.

    Example:
        hotloop.julia()  # starts Julia, and makes `using HotLoop` work
        from juliacall import Main
        Main.seval("using HotLoop; gradient(w -> sum(w .^ 2), Float32[1, 2])")  # [2, 4]
    """
    host = start()
    host.guard()
    reason: object = host.reason
    try:
        import juliacall  # After a quick start, this adds it to the running Julia.
    except ImportError as error:
        reason = error.__cause__ or reason
    if host.name != "juliacall":
        raise SetupError(
            f"hotloop.julia() needs juliacall, but this process runs Julia through libjulia, "
            f"because {reason}. Restart Python with HOTLOOP_HOST=juliacall, which tries "
            "juliacall again and shows its whole error."
        )
    _toolchain.offer_enzyme()
    return juliacall.Main.seval(_load.MODULE)


def _start(for_fuse: bool) -> Host:
    global _host, _julia_thread
    if _julia_thread is None:
        requested = requested_host()
        _toolchain.check_platform()
        if not for_fuse:
            _toolchain.offer_enzyme()
        if _existing.is_running():
            _host = _existing.join(requested)
            return _host
        _existing.refuse_other_julia()
        if for_fuse and (launcher := quick_launcher(requested)):
            depot = _toolchain.Depot(_toolchain.precompile_quickly(launcher.julia), is_quick=True)
        else:
            launcher = choose(requested)
            depot = _toolchain.Depot(_toolchain.precompile(launcher.julia))
        _julia_thread = JuliaThread(launcher, depot)
    _host = _julia_thread.wait()
    return _host


def _retire(refusal: str) -> None:
    global _refusal
    _refusal = refusal
    if _host is not None:
        _host.refusal = refusal


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # Its holder may be a thread that the child does not have.
    if _julia_thread is not None or _existing.is_running():
        _retire(FORKED)


def _at_exit() -> None:
    if _refusal is None and (_julia_thread is not None or _host is not None):
        _retire(EXITING)
        if _julia_thread is not None:
            _exit.shut_down(_julia_thread)


# Registered at import, so that exit handlers which the user adds later run while Julia lives.
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
