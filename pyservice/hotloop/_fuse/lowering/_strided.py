"""Reads and writes the elements that a tensor's sizes, strides and offset pick from its storage."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..graph import Shape, Unsupported, Value, ops

# Past this many elements, a write to a few rows leaves the others where they are.
_LARGE = 4096


class _Window(NamedTuple):
    """A view as a window of the elements after `skipped`, once those have the shape `whole`."""

    skipped: int
    whole: Shape
    starts: Shape
    steps: Shape
    counts: Shape


def _runs(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> list[list[int]]:
    """The count and stride of each axis, with neighbours joined where memory runs on."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and runs[-1][1] == shape[axis] * strides[axis]:
            runs[-1] = [runs[-1][0] * shape[axis], strides[axis]]
        else:
            runs.append([shape[axis], strides[axis]])
    return runs


def _find_window(size: int, runs: Sequence[Sequence[int]], offset: int) -> _Window | None:
    if not runs or runs[-1][1] != 1:
        runs = [*runs, (1, 1)]
    counts, strides = zip(*runs, strict=True)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    inner = [outer // inner for outer, inner in pairwise(strides)]
    # The view's rows may be those of the whole storage, or of a tensor that starts within it.
    for skipped in (0, offset):
        whole = ((size - skipped) // strides[0], *inner)
        first = offset - skipped
        starts = (
            first // strides[0],
            *(first // s % n for s, n in zip(strides[1:], inner, strict=True)),
        )
        if all(a + n <= room for a, n, room in zip(starts, counts, whole, strict=True)):
            return _Window(skipped, whole, starts, (1,) * len(whole), counts)
    return None


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes that move through memory, slowest first."""
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    return sorted(moving, key=lambda axis: -strides[axis])


def _addresses(like: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
    addresses = like.graph.full(shape, offset, torch.int64)
    for axis, stride in enumerate(strides):
        addresses = addresses + ops.positions(like, shape, axis) * stride
    return addresses


def _require_within(storage: Value, shape: Sequence[int], strides: Sequence[int], at: int) -> None:
    last = at + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if at < 0 or last >= storage.size or min(strides, default=0) < 0:
        raise Unsupported("A view reaches outside its tensor. Use slicing, not as_strided.")


def read_strided(
    storage: Value, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Value:
    """A view of `storage`, whose own shape doesn't matter. Strides and offset count elements."""
    if 0 in shape:
        return storage.graph.full(shape, 0, storage.dtype)
    _require_within(storage, shape, strides, offset)
    axes = _memory_order(shape, strides)
    found = _find_window(storage.size, _runs(shape, strides, axes), offset)
    if found is None:
        return ops.gather(ops.flatten(storage), _addresses(storage, shape, strides, offset))
    part = ops.narrow(ops.flatten(storage), 0, found.skipped, math.prod(found.whole))
    x = ops.window(ops.reshape(part, found.whole), found.starts, found.steps, found.counts)
    x = ops.reshape(x, [shape[axis] for axis in axes])
    x = ops.permute(x, [axes.index(axis) for axis in sorted(axes)])
    return ops.broadcast(
        ops.reshape(x, [n if i in axes else 1 for i, n in enumerate(shape)]), shape
    )


def write_strided(storage: Value, value: Value, strides: Sequence[int], offset: int) -> Value:
    """`storage` with `value` in place of a view of it."""
    shape = value.shape
    if value.size == 0:
        return storage
    _require_within(storage, shape, strides, offset)
    axes = _memory_order(shape, strides)
    reach = 0
    for axis in reversed(axes):
        reach = reach + (shape[axis] - 1) * strides[axis] if strides[axis] > reach else math.inf  # type: ignore[assignment]
    if reach == math.inf or math.prod(shape[axis] for axis in axes) != value.size:
        raise Unsupported("A view whose elements share memory is written to. Clone it first.")
    flat, found = (
        ops.flatten(storage),
        _find_window(storage.size, _runs(shape, strides, axes), offset),
    )
    if found is None:
        flat = ops.scatter(flat, _addresses(storage, shape, strides, offset), value)
        return ops.reshape(flat, storage.shape)
    value = ops.permute(value, [*axes, *(axis for axis in range(len(shape)) if axis not in axes)])
    part = ops.reshape(ops.narrow(flat, 0, found.skipped, math.prod(found.whole)), found.whole)
    part = write_window(part, ops.reshape(value, found.counts), found.starts, found.steps)
    return ops.reshape(write_window(flat, ops.flatten(part), [found.skipped], [1]), storage.shape)


def write_window(base: Value, new: Value, starts: Sequence[int], steps: Sequence[int]) -> Value:
    """`base` with `new` in place of the window at `starts`."""
    if new.size == 0:
        return base
    if new.shape == base.shape or base.literal == 0:
        return ops.pad(new, starts, steps, base.shape)
    axis = next(axis for axis, n in enumerate(new.shape) if n != base.shape[axis])
    start, step, count = starts[axis], steps[axis], new.shape[axis]
    slab = ops.narrow(base, axis, start, count, step)
    slab = write_window(slab, new, ops.replaced(starts, axis, 0), ops.replaced(steps, axis, 1))
    if step != 1 or (axis == 0 and base.size > max(_LARGE, 8 * slab.size)):
        ids = base.graph.iota(count) * step + base.graph.number(start, torch.int64)
        return ops.move(ops.scatter(ops.move(base, axis, 0), ids, ops.move(slab, axis, 0)), 0, axis)
    after = ops.narrow(base, axis, start + count, base.shape[axis] - start - count)
    return ops.concatenate([ops.narrow(base, axis, 0, start), slab, after], axis)
