"""Thousands of small, sequential updates as one compiled loop. Importing this starts nothing."""

from hotloop._collector import Collector
from hotloop._each import each
from hotloop._embedding import Embedding, embedding_grad
from hotloop._errors import (
    CheckpointError,
    DivergenceError,
    HotloopError,
    InputError,
    InputTypeError,
    SetupError,
)
from hotloop._fuse import fuse
from hotloop._fuse.marks import host
from hotloop._host import julia
from hotloop._julia_loss import JuliaLoss, julia_loss
from hotloop._profile import Profile
from hotloop._sac import SAC
from hotloop._words import WordVectors, embed
from hotloop._xla.exported import Exported

__all__ = [
    "SAC",
    "CheckpointError",
    "Collector",
    "DivergenceError",
    "Embedding",
    "Exported",
    "HotloopError",
    "InputError",
    "InputTypeError",
    "JuliaLoss",
    "Profile",
    "SetupError",
    "WordVectors",
    "each",
    "embed",
    "embedding_grad",
    "fuse",
    "host",
    "julia",
    "julia_loss",
]
