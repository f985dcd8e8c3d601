"""Labelled pairs of ids: checked, converted and padded."""

from __future__ import annotations

from typing import Any

import numpy as np

from hotloop._arrays import Array, as_array, as_ids, converted, describe_first, dtype_name, is_dense
from hotloop._errors import InputError
from hotloop._memory import require_memory

Pairs = tuple[Any, Any, Any]
"""NumPy arrays, or tensors that the back end holds."""
NAMES = ("center_ids", "context_ids", "labels")

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_LAYOUTS = {
    1: "[pairs]. Flatten all three",
    2: "[steps, batch]. Reshape all three; ids[None] is one step",
}
# A float's unsigned twin, and 1.0 read as that. Negative floats and NaN read as more.
_BITS_OF_ONE: dict[np.dtype[Any], tuple[np.dtype[Any], int]] = {
    np.dtype(np.float32): (np.dtype(np.uint32), 0x3F80_0000),
    np.dtype(np.float64): (_UINT64, 0x3FF0_0000_0000_0000),
}


def as_pairs(
    center_ids: object,
    context_ids: object,
    labels: object,
    ndim: int,
    centers: int,
    contexts: int,
    dtype: np.dtype[Any],
) -> Pairs:
    """Contiguous int64 ids below `centers` and `contexts`, and labels of `dtype` in [0, 1]."""
    i = as_array("center_ids", center_ids)
    j = as_array("context_ids", context_ids)
    y = as_array("labels", labels)
    if not (i.ndim == ndim and i.size and i.shape == j.shape == y.shape):
        raise _shape_error((i, j, y), ndim)
    return (
        _as_ids("center_ids", i, centers),
        _as_ids("context_ids", j, contexts),
        _as_labels(y, dtype),
    )


def as_held_pairs(
    center_ids: Any,
    context_ids: Any,
    labels: Any,
    ndim: int,
    centers: int,
    contexts: int,
    dtype: np.dtype[Any],
) -> Pairs:
    """Like `as_pairs`, for tensors on a device. They are copied out only to describe a fault."""
    i, j, y = given = center_ids, context_ids, labels
    if (
        all(map(is_dense, given))
        and all("int" in dtype_name(ids) for ids in (i, j))
        and (i.ndim == ndim and i.numel() and i.shape == j.shape == y.shape)
    ):
        i, j = converted(i, _INT64), converted(j, _INT64)
        valid = (i >= 0) & (i < centers) & (j >= 0) & (j < contexts) & (y >= 0) & (y <= 1)
        if valid.all().item():
            return i, j, converted(y, dtype)
    return as_pairs(*given, ndim, centers, contexts, dtype)


def pad(padded: Array, given: Array) -> None:
    """Fill `padded` with `given`, and repeat each step's last pair.

    The program gives padding no weight, but still visits its rows: Adam would move any other.
    """
    count = given.shape[-1]
    padded[..., :count] = given
    padded[..., count:] = given[..., -1:]


def changed_during_call() -> InputError:
    """The error for an id that passed these checks, and then failed the program's own."""
    return InputError("center_ids or context_ids changed during the call. Pass copies.")


def _shape_error(pairs: Pairs, ndim: int) -> InputError:
    shape = pairs[0].shape
    for name, array in zip(NAMES, pairs, strict=True):
        if not array.size:
            return InputError(f"{name} is empty, of shape {array.shape}. Pass at least one pair.")
        if array.ndim != ndim:
            return InputError(f"{name} has shape {array.shape}, but it must be {_LAYOUTS[ndim]}.")
        if array.shape != shape:
            break
    return InputError(
        f"{name} has shape {array.shape}, but center_ids has {shape}. "
        "Each pair needs two ids and a label."
    )


def _largest(array: Array) -> int:
    # argmax starts in a quarter of the time, but copies an array that is read-only.
    largest: int = array.item(array.argmax()) if array.size < 4096 else array.max().item()
    return largest


def _as_ids(name: str, array: Array, rows: int) -> Array:
    if array.dtype == _INT64 and array.flags.c_contiguous and _largest(array.view(_UINT64)) < rows:
        return array
    require_memory(array.size * _INT64.itemsize, f"{name} as int64")
    return as_ids(name, array, rows)


def _as_labels(array: Array, dtype: np.dtype[Any]) -> Array:
    unsigned, one = _BITS_OF_ONE[dtype]
    if array.dtype == dtype and array.flags.c_contiguous and _largest(array.view(unsigned)) <= one:
        return array
    if array.dtype.kind != "b" and not (array.min() >= 0 and array.max() <= 1):
        found = describe_first("labels", array, ~((array >= 0) & (array <= 1)))
        raise InputError(
            f"{found}, but labels lie in [0, 1]. Use 1 for a true pair and 0 for a negative one."
        )
    return array.astype(dtype, order="C", copy=False)
