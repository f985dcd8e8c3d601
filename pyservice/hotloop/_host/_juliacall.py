"""The juliacall host, when hotloop is the first to import juliacall."""

import ctypes
import warnings

from . import _environment
from ._plan import Plan


def plan(reason: str, *, retry: bool) -> Plan:
    julia, variables = _environment.prepare(retry=retry)
    return Plan("juliacall", reason, julia, variables, _initialise)


def _initialise(library: ctypes.CDLL) -> None:
    with warnings.catch_warnings():
        # The order of the two imports is tested, and is not the user's doing.
        warnings.filterwarnings("ignore", "torch was imported before juliacall")
        import juliacall

    # juliacall's exit handler would shut Julia down under running calls, and in forked children.
    # It looks the function up only then. `_exit.py` makes the real call when that is safe.
    juliacall.CONFIG["lib"].jl_atexit_hook = lambda status: None
