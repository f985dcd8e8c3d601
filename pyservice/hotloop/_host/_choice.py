"""juliacall wherever it can start, and libjulia elsewhere."""

import os

from .._errors import SetupError
from . import _juliacall, _libjulia
from ._environment import UnavailableError
from ._plan import Plan


def requested_host() -> str:
    """The value of `HOTLOOP_HOST`."""
    name = os.environ.get("HOTLOOP_HOST") or "auto"
    if name not in ("auto", "juliacall", "libjulia"):
        raise SetupError(f"HOTLOOP_HOST is {name!r}. Use 'juliacall', 'libjulia' or 'auto'.")
    return name


def choose(requested: str) -> Plan:
    """Prepare a host without loading Julia, so that a failure leaves the other one possible."""
    if requested == "libjulia":
        return _libjulia.plan("HOTLOOP_HOST asks for it")
    if requested == "juliacall":
        try:
            return _juliacall.plan("HOTLOOP_HOST asks for it", retry=True)
        except UnavailableError as error:
            raise SetupError(
                f"HOTLOOP_HOST is 'juliacall', but {error}. Unset it to let hotloop load Julia "
                f"itself.\n\n{error.__cause__ or ''}".strip()
            ) from None
    try:
        return _juliacall.plan("it is the default, and it starts here", retry=False)
    except UnavailableError as error:
        return _libjulia.plan(str(error))
