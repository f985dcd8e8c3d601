"""`hotloop.each`, which needs no torch to be imported."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable

import numpy as np

from hotloop._errors import InputError, InputTypeError

MAX_VALUES = 10_000_000
_IMMUTABLE = (int, float, str, type(None), np.number, np.bool_, enum.Enum)


class Each:
    __slots__ = ("values",)

    def __init__(self, values: tuple[object, ...]) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"<each of {len(self.values)} values>"


def each(values: Iterable[object]) -> Each:
    """Give each step of a fused function's `run` a Python value of its own.

    Args:
        values: One value for each step, up to ten million: numbers, bools, strings or `None`, also
            in tuples, lists or dicts. Tensors are stacked instead.

    Example:
        >>> losses = update.run(batches, hotloop.each(range(1000)))  # update(batch, step)
    """
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise InputTypeError(f"each takes one value per step, not a {type(values).__name__}.")
    held = tuple(map(_copied, itertools.islice(values, MAX_VALUES + 1)))
    if not 0 < len(held) <= MAX_VALUES:
        raise InputError(f"each takes from 1 to {MAX_VALUES:,} values, one for each step.")
    return Each(held)


def _copied(value: object) -> object:
    """A generator may give the same dict again, with new contents."""
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is dict:
        return {key: _copied(x) for key, x in value.items()}
    if type(value) is tuple or type(value) is list:
        return type(value)(map(_copied, value))
    raise InputTypeError(
        "each takes numbers, bools, strings and None, also in tuples, lists or dicts, and not a "
        f"{type(value).__name__}. Pass tensors to run() with torch.stack."
    )
