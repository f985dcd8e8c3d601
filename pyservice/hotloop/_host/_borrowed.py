"""The juliacall host, when the user started it: their Julia, with their settings."""

import ctypes
import sys
import threading

from .. import _toolchain
from .._errors import HotloopError, SetupError
from . import _load
from ._host import Host

_WRONG_THREAD = (
    "juliacall was imported before hotloop started, so only the thread that imported it can call "
    "hotloop: any other would deadlock Julia's garbage collector. To use threads, make one hotloop "
    "call before importing juliacall."
)


def is_running() -> bool:
    # PythonCall.jl adds `Main` once Julia is up.
    return hasattr(sys.modules.get("juliacall"), "Main")


def join(requested: str) -> Host:
    """Load HotLoop into the running session."""
    if requested == "libjulia":
        raise SetupError(
            "HOTLOOP_HOST is 'libjulia', but juliacall has already started Julia, and a process "
            "can start it only once. Unset HOTLOOP_HOST."
        )
    juliacall = sys.modules["juliacall"]
    library = juliacall.CONFIG.get("lib") or ctypes.PyDLL(None)
    if not _is_first_thread(library):
        raise HotloopError(_WRONG_THREAD)
    owner, current = threading.get_ident(), threading.get_ident

    def check_thread() -> None:
        if current() != owner:
            raise HotloopError(_WRONG_THREAD)

    evaluate = juliacall.Main.seval
    depots = [None, *_toolchain.compiled_depots()]
    if not evaluate(_load.is_compiled(depots)):
        _toolchain.announce("compiling HotLoop for your juliacall session (once)")
    functions = _load.functions(evaluate(_load.script(depots)))
    julia = evaluate('"$VERSION at $(Sys.BINDIR)/julia (juliacall)"')
    return Host("juliacall", "it was already imported", julia, functions, check_thread)


def _is_first_thread(library: ctypes.CDLL) -> bool:
    # Asked in C: running any Julia code on another thread is already unsafe.
    task_stack = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("jl_get_pgcstack", library))
    thread_id = ctypes.PYFUNCTYPE(ctypes.c_int16)(("jl_threadid", library))
    return task_stack() is not None and bool(thread_id() == 0)
