"""Gathers from a view of a large storage, and scatters into one, without copying the view.

`buffer[ids, 3] = x` reaches the graph as a slice, a scatter into that column, and a write of the
column. Each would take time in proportion to the buffer. So the ids are turned into addresses in
the storage itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph import Value, ops
from ..graph.ops import apply, where

_MOVES = ("reshape", "permute", "slice")
_SCATTERS = ("scatter", "scatter_add")
# A view is cheap enough to copy unless it has this many elements for each that is addressed, and
# this many in all.
_SPARSITY, _LARGE = 8, 4096

Runs = tuple[tuple[int, int], ...]  # counts and strides, the slowest first


class _Layout(NamedTuple):
    """Where the elements of a value are in its base, in row-major order."""

    runs: Runs
    offset: int = 0


def _joined(runs: Sequence[tuple[int, int]]) -> Runs:
    """The shortest list of runs that gives the same addresses."""
    joined: list[tuple[int, int]] = []
    for count, stride in runs:
        if joined and joined[-1][1] == count * stride:
            joined[-1] = joined[-1][0] * count, stride
        elif count > 1:
            joined.append((count, stride))
    return tuple(joined)


def _dense(x: Value) -> _Layout:
    return _Layout(_joined([(x.size, 1)]))


def _by_axis(runs: Runs, shape: Sequence[int]) -> list[Runs] | None:
    """The runs of each axis of `shape`, unless an axis ends in the middle of one."""
    left, axes = list(runs), []
    for size in shape:
        taken = []
        while size > 1:
            count, stride = left.pop(0)
            if size % count and count % size:
                return None
            if count > size:
                left.insert(0, (count // size, stride))
                count, stride = size, stride * (count // size)
            taken.append((count, stride))
            size //= count
        axes.append(tuple(taken))
    return axes


def _moved(layout: _Layout, view: Value) -> _Layout | None:
    """The layout of `view`, given that of its argument."""
    if view.op == "reshape":
        return layout
    if (axes := _by_axis(layout.runs, view.args[0].shape)) is None:
        return None
    if view.op == "permute":
        return _Layout(_joined([run for axis in view.attrs for run in axes[axis]]), layout.offset)
    runs, offset = list[tuple[int, int]](), layout.offset
    for axis, count, start, step in zip(axes, view.shape, *view.attrs, strict=True):
        if len(axis) == 1:
            runs.append((count, axis[0][1] * step))
            offset += start * axis[0][1]
        elif step == 1 and count == math.prod(n for n, _ in axis):
            runs += axis
        elif axis:
            return None
    return _Layout(_joined(runs), offset)


def _addresses(positions: Value, runs: Runs) -> Value:
    """The distance in memory of each of some valid positions from position 0."""
    if len(runs) <= 1:
        return positions * (runs[0][1] if runs else 0)
    count, stride = runs[-1]
    above = apply("quotient", positions, count)
    return _addresses(above, runs[:-1]) + (positions - above * count) * stride


def _rows(base: Value, layout: _Layout, count: int, ids: Value) -> tuple[Value, Value] | None:
    """`base` as a table, and the ids of its rows that make up rows `ids` of the `count` in a view.

    The table's rows are as long as the layout allows. The new ids have one more axis.
    """
    width = math.prod(n for n, _ in layout.runs) // count
    if (axes := _by_axis(layout.runs, (count, width))) is None:
        return None
    outer, inner = axes
    unit = 1
    if inner and inner[-1][1] == 1:
        strides = (stride for _, stride in (*outer, *inner[:-1]))
        unit = math.gcd(inner[-1][0], layout.offset, base.size, *strides)
        inner = (*inner[:-1], (inner[-1][0] // unit, unit))
    outer, inner = (_joined([(n, stride // unit) for n, stride in x]) for x in (outer, inner))
    starts = _addresses(ids, outer) + base.graph.number(layout.offset // unit, torch.int64)
    addresses = ops.unsqueeze(starts, ids.ndim)
    if inner:
        addresses += _addresses(base.graph.iota(width // unit), inner)
    return ops.reshape(base, (base.size // unit, unit)), addresses


def _is_sparse(table: Value, touched: int) -> bool:
    return touched > 0 and table.size > max(_LARGE, _SPARSITY * touched)


def _copies(x: Value, layout: _Layout, shape: Sequence[int]) -> bool:
    """Whether the engine copies `x` to reshape it. It follows strides only if the axes stay."""
    keeps_axes = [n for n in x.shape if n > 1] == [n for n in shape if n > 1]
    return not keeps_axes and layout.runs != _dense(x).runs


def gather_rows(table: Value, ids: Value, *, always: bool = False) -> Value:
    """`ops.gather`, but straight from the base of a view that it would have to copy or wait for.

    With `always`, it is from the base of any view that allows it.
    """
    count, views, base = table.shape[0], [], table
    if not _is_sparse(table, ids.size * math.prod(table.shape[1:])):
        return ops.gather(table, ids)
    while base.op in _MOVES and base not in base.graph.packed:
        views.append(base)
        base = base.args[0]
    layout, is_copied = _dense(base), False
    for view in reversed(views):
        is_copied |= view.op == "reshape" and _copies(view.args[0], layout, view.shape)
        if (moved := _moved(layout, view)) is None:
            return ops.gather(table, ids)
        layout = moved
    is_copied |= _copies(table, layout, (count, table.size // count))
    if layout == _dense(base) or not (always or is_copied or base.op in _SCATTERS):
        return ops.gather(table, ids)
    nearest = where(ids < 0, 0, where(ids < count, ids, count - 1))
    if (found := _rows(base, layout, count, nearest)) is None:
        return ops.gather(table, ids)
    return ops.reshape(ops.gather(*found), (*ids.shape, *table.shape[1:]))


def scatter_through(
    storage: Value, value: Value, strides: Sequence[int], offset: int
) -> Value | None:
    """`storage` with `value` in place of a view of it, if `value` is that view scattered into."""
    base, steps, source = storage.args[0] if storage.op == "reshape" else storage, [], value
    while source is not base:
        # Rows that are scattered before a slice might lie outside the view.
        if source.op not in _MOVES and (source.op not in _SCATTERS or source.size != value.size):
            return None
        steps.append(source)
        source = source.args[0]
    touched = sum(x.args[2].size for x in steps if x.op in _SCATTERS)
    is_whole = value.size == base.size and all(x.op not in ("permute", "slice") for x in steps)
    if is_whole or not _is_sparse(storage, touched):
        return None
    layout, result = _dense(base), base
    for step in reversed(steps):
        if step.op in _MOVES:
            if (moved := _moved(layout, step)) is None:
                return None
            layout = moved
            continue
        _, ids, rows = step.args
        if (found := _rows(result, layout, step.shape[0], ids)) is None:
            return None
        table, addresses = found
        is_valid = ops.unsqueeze((ids >= 0) & (ids < step.shape[0]), 1)
        rows = ops.reshape(rows, (*addresses.shape, table.shape[1]))
        result = ops.scatter(table, where(is_valid, addresses, -1), rows, add=step.op != "scatter")
    is_same_view = layout == _Layout(_joined(list(zip(value.shape, strides, strict=True))), offset)
    return ops.reshape(result, storage.shape) if is_same_view else None
