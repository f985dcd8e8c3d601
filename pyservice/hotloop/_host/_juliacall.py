"""The juliacall host, when hotloop is the first to import juliacall."""

import ctypes
import sys
import warnings

from . import _environment, _options
from ._failures import UnavailableError
from ._launcher import Launcher


def launcher(reason: str, *, retry: bool) -> Launcher:
    """Prepare juliacall's environment, or raise `UnavailableError`."""
    if (init := _options.read("juliacall", "init")) and init.value == "no":
        raise UnavailableError(f"{init.source} tells juliacall not to start Julia")
    if "juliacall" in sys.modules:
        raise UnavailableError("juliacall was imported without starting Julia")
    julia, variables = _environment.prepare(retry=retry)
    return Launcher("juliacall", reason, julia, variables, _initialise)


def _initialise(library: ctypes.CDLL) -> None:
    with warnings.catch_warnings(), _options.overridden():
        # The order of the two imports is tested, and is not the user's doing.
        warnings.filterwarnings("ignore", "torch was imported before juliacall")
        import juliacall

    # juliacall's exit handler would shut Julia down under running calls, and in forked children.
    # It looks the function up only then. `_exit.py` makes the real call when that is safe.
    juliacall.CONFIG["lib"].jl_atexit_hook = lambda status: None
