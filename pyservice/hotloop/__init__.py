"""Thousands of small, sequential updates as one compiled loop. Importing this starts nothing."""

from hotloop._embedding import Embedding, embedding_grad
from hotloop._errors import (
    CheckpointError,
    DivergenceError,
    HotloopError,
    InputError,
    InputTypeError,
    SetupError,
)
from hotloop._host import julia
from hotloop._sac import SAC

__all__ = [
    "SAC",
    "CheckpointError",
    "DivergenceError",
    "Embedding",
    "HotloopError",
    "InputError",
    "InputTypeError",
    "SetupError",
    "embedding_grad",
    "julia",
]
