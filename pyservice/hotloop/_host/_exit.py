"""Leaving the process, with its exit status intact, whatever daemon threads are doing in Julia."""

import ctypes
import sys
import threading
import time
import traceback

from ._resident import Resident

_GRACE_SECONDS = 0.25  # A running update comes back to Python well within this.


def shut_down(resident: Resident) -> None:
    """Run Julia's exit hooks if no call is in progress. New calls must already be refused."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while (busy := _calls_in_progress(resident.thread)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if busy or resident.library is None:
        _skip_c_destructors()
    else:
        resident.library.jl_atexit_hook(0)


def _calls_in_progress(resident: threading.Thread) -> bool:
    # Looking at the stacks once, here, spares every call the cost of counting itself.
    return any(
        frame.f_globals.get("__name__", "").startswith("hotloop.")
        for thread, top in sys._current_frames().items()
        if thread not in (resident.ident, threading.get_ident())
        for frame, _ in traceback.walk_stack(top)
    )


def _skip_c_destructors() -> None:
    # LLVM's static destructors would free memory under a thread that is still compiling. glibc
    # passes the exit status to `on_exit` handlers, newest first, once Python has finalised.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
