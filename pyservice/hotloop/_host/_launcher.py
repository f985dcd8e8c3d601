"""What differs between the two ways of starting Julia: through juliacall, or through libjulia."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._toolchain import Julia


class Launcher(NamedTuple):
    """How to start one host. Making a launcher loads nothing into this process."""

    name: str
    """Either `juliacall` or `libjulia`."""
    reason: str
    """Why this host was chosen, as a clause that follows "because"."""
    julia: Julia
    variables: Mapping[str, str]
    """Environment variables that are set while Julia starts."""
    initialise: Callable[[ctypes.CDLL], None]
    """Given libjulia, start Julia. The calling thread becomes Julia's main thread."""
    admits_juliacall: bool = False
    """Whether juliacall may be added later to a Julia that starts without it."""
