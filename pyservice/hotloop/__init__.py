"""Thousands of small, sequential updates as one compiled loop. Importing this starts nothing."""

from hotloop._errors import (
    CheckpointError,
    DivergenceError,
    HotloopError,
    InputError,
    InputTypeError,
    SetupError,
)
from hotloop._host import julia

__all__ = [
    "CheckpointError",
    "DivergenceError",
    "HotloopError",
    "InputError",
    "InputTypeError",
    "SetupError",
    "julia",
]
