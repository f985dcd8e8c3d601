"""All that differs between the two ways in which hotloop starts Julia."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._toolchain import Julia


class Plan(NamedTuple):
    name: str
    reason: str
    julia: Julia
    variables: Mapping[str, str]
    """Environment variables that are set while Julia starts."""
    initialise: Callable[[ctypes.CDLL], None]
    """Given libjulia, makes the calling thread Julia's first."""
