"""Shutting Julia down at exit, without a crash even if a daemon thread is still in a call."""

import ctypes
import sys
import threading
import time
import traceback

from ._julia_thread import JuliaThread

_GRACE_SECONDS = 0.25  # A running update comes back to Python well within this.


def shut_down(julia_thread: JuliaThread) -> None:
    """Run Julia's exit hooks if no call is in progress. New calls must already be refused."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while (busy := _calls_in_progress(julia_thread.thread)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if busy or julia_thread.library is None:
        _skip_c_destructors()
    else:
        julia_thread.library.jl_atexit_hook(0)


def _calls_in_progress(julia_thread: threading.Thread) -> bool:
    # Inspecting the threads' stacks once, here, is cheaper than a counter in every call.
    return any(
        frame.f_globals.get("__name__", "").startswith("hotloop.")
        for thread, top in sys._current_frames().items()
        if thread not in (julia_thread.ident, threading.get_ident())
        for frame, _ in traceback.walk_stack(top)
    )


def _skip_c_destructors() -> None:
    # LLVM's static destructors would free memory under a thread that is still compiling. glibc
    # passes the exit status to `on_exit` handlers, newest first, once Python has finalised.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
