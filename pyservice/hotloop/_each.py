"""`hotloop.each`, which needs no torch to be imported."""

from __future__ import annotations

from collections.abc import Iterable

from hotloop._errors import InputError, InputTypeError

MAX_VALUES = 10_000_000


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
    held = tuple(x for _, x in zip(range(MAX_VALUES + 1), values, strict=False))
    if not 0 < len(held) <= MAX_VALUES:
        raise InputError(f"each takes from 1 to {MAX_VALUES:,} values, one for each step.")
    return Each(held)
