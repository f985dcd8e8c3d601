"""The juliacall host, when the user imported juliacall first: their Julia and their settings."""

import ctypes
import sys
import threading

from .. import _toolchain
from .._errors import HotloopError, SetupError
from . import _load
from ._failures import PREFERENCE_ADVICE
from ._host import Host

_WRONG_THREAD = (
    "juliacall was imported before hotloop started, so only the thread that imported it can call "
    "hotloop: any other would deadlock Julia's garbage collector. To use threads, make one hotloop "
    "call before importing juliacall."
)


def is_running() -> bool:
    """Return whether juliacall has started Julia in this process."""
    # PythonCall.jl adds `Main` once Julia is up.
    return hasattr(sys.modules.get("juliacall"), "Main")


def refuse_other_julia() -> None:
    """Raise if Julia is running without a working juliacall. A second start would crash."""
    is_initialized = getattr(ctypes.CDLL(None), "jl_is_initialized", None)
    if is_initialized is not None and is_initialized():
        raise SetupError(
            "Julia has already been started in this process, by an `import juliacall` that failed "
            "or by another package, and it can be started only once. Restart Python, and call "
            "hotloop before importing juliacall. If that import failed on OpenSSL (`version "
            f"OPENSSL_… not found`), you can instead {PREFERENCE_ADVICE}."
        )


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
