"""An `Embedding`'s options, checked."""

from __future__ import annotations

from typing import NamedTuple

from hotloop._embedding._limits import MAX_DIM
from hotloop._settings import choice, float_name, real, whole

# What each optimiser of julia/src/models remembers about a weight.
SLOTS = {"sgd": (), "adagrad": ("squares",), "adam": ("m", "v")}

_MAX_VOCAB = 2**31 - 1
_MAX_LR = 1e6


class Options(NamedTuple):
    """The options that determine a model's arrays and its compiled program."""

    vocab: int
    dim: int
    optimizer: str
    dtype: str


def check_options(vocab: object, dim: object, optimizer: object, dtype: object) -> Options:
    return Options(
        whole("vocab", vocab, 1, _MAX_VOCAB),
        whole("dim", dim, 1, MAX_DIM),
        choice("optimizer", optimizer, tuple(SLOTS)),
        float_name(dtype),
    )


def check_lr(lr: object) -> float:
    return real("lr", lr, 0, _MAX_LR)
