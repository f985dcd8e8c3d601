"""Choosing a host: juliacall wherever it can start, and libjulia elsewhere."""

import os

from .. import _toolchain
from .._errors import SetupError
from . import _juliacall, _libjulia, _options
from ._failures import UnavailableError
from ._launcher import Launcher


def requested_host() -> str:
    """Return the value of `HOTLOOP_HOST`."""
    name = os.environ.get("HOTLOOP_HOST") or "auto"
    if name not in ("auto", "juliacall", "libjulia"):
        raise SetupError(f"HOTLOOP_HOST is {name!r}. Use 'juliacall', 'libjulia' or 'auto'.")
    return name


def quick_launcher(requested: str) -> Launcher | None:
    """Return the host for a start on a quick depot, unless the start is to be a full one.

    That host is libjulia: juliacall would first compile PythonCall.jl, and then much of HotLoop a
    second time. juliacall can join it later, but too late for its options to apply. So whoever has
    set one of those, or has asked for juliacall, gets the full start.
    """
    if requested == "juliacall" or (requested == "auto" and _options.any_given()):
        return None
    if requested == "auto":
        reason = "its first call was a fused step, and nothing has asked for juliacall since"
        launcher = _libjulia.launcher(reason)._replace(admits_juliacall=True)
    else:
        launcher = choose(requested)
    return launcher if _toolchain.starts_quickly(launcher.julia) else None


def choose(requested: str) -> Launcher:
    """Prepare a host without loading Julia, so that a failure leaves the other one possible."""
    if requested == "libjulia":
        return _libjulia.launcher("HOTLOOP_HOST asks for it")
    if requested == "juliacall":
        try:
            return _juliacall.launcher("HOTLOOP_HOST asks for it", retry=True)
        except UnavailableError as error:
            raise SetupError(
                f"HOTLOOP_HOST is 'juliacall', but {error}. Unset HOTLOOP_HOST to let hotloop load "
                f"Julia itself.\n\n{error.__cause__ or ''}".strip()
            ) from None
    try:
        return _juliacall.launcher("it is the default, and it starts here", retry=False)
    except UnavailableError as error:
        if error.tell_user:
            _toolchain.announce(f"running Julia through libjulia, because {error}.")
        return _libjulia.launcher(str(error))
