"""An `Embedding`'s options, checked."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from hotloop._embedding._limits import MAX_DIM
from hotloop._errors import InputError, InputTypeError

# What each optimiser of julia/src/models remembers about a weight.
SLOTS = {"sgd": (), "adagrad": ("squares",), "adam": ("m", "v")}

_MAX_VOCAB = 2**31 - 1
_MAX_LR = 1e6
_MAX_THREADS = 1024


class Options(NamedTuple):
    """What fixes a model's arrays and its program."""

    vocab: int
    dim: int
    optimizer: str
    dtype: str


def check_options(vocab: object, dim: object, optimizer: object, dtype: object) -> Options:
    return Options(
        check_integer("vocab", vocab, 1, _MAX_VOCAB),
        check_integer("dim", dim, 1, MAX_DIM),
        _check_choice("optimizer", optimizer, tuple(SLOTS)),
        _check_choice("dtype", _dtype_name(dtype), ("float32", "float64")),
    )


def check_integer(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InputTypeError(f"{name} is {value!r}, but it must be an integer.")
    if not lowest <= int(value) <= highest:
        raise InputError(f"{name} is {value}, but it must be from {lowest} to {highest}.")
    return int(value)


def check_lr(lr: Any) -> float:
    if isinstance(lr, bool) or not isinstance(lr, numbers.Real):
        raise InputTypeError(f"lr is {lr!r}, but it must be a number.")
    if lr < 0 or not lr <= _MAX_LR:
        raise InputError(f"lr is {lr}, but it must be from 0 to {_MAX_LR:g}.")
    return float(lr)


def check_threads(threads: object) -> int | None:
    return None if threads is None else check_integer("threads", threads, 1, _MAX_THREADS)


def check_backend(backend: object) -> None:
    if _check_choice("backend", backend, ("auto", "native", "xla")) == "xla":
        raise InputError("backend is 'xla', which is not available in this release. Use 'native'.")


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if isinstance(value, str) and value in choices:
        return str(value)
    error = InputError if isinstance(value, str) else InputTypeError
    raise error(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, choices))}.")


def _dtype_name(dtype: Any) -> object:
    if dtype is None:  # which NumPy reads as float64
        return None
    try:
        return np.dtype(dtype).name
    except (TypeError, ValueError):
        return str(dtype).removeprefix("torch.")
