"""Sorting and searching. Equal elements keep their order, where torch leaves that open."""

from collections.abc import Callable

import torch

from ..graph import Unsupported, Value, ops
from ..graph.ops import apply, where
from ._activations import logaddexp
from ._arithmetic import isnan
from ._indexing import gather, take_along
from ._reductions import any_, argmax, sum_
from ._refusals import refusal
from ._table import Operand, at_least_1d, axis_of, lowers, promoted, without

# Up to this many, comparing with every boundary is quicker than halving.
_FEW = 32


def _ranked(x: Value, dim: int, start: int, count: int, descending: bool) -> tuple[Value, Value]:
    if x.ndim == 0:
        return x, x.graph.full((), 0, torch.int64)
    axis = axis_of(x, dim)
    order = ops.argsort(x, axis, descending=descending, ranks=range(start, start + count))
    return take_along(x, axis, order), order


@lowers("sort")
def sort(
    x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return _ranked(x, dim, 0, at_least_1d(x).shape[dim], descending)


@lowers("topk")
def topk(
    x: Value, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Value, Value]:
    return _ranked(x, dim, 0, k, largest)


@lowers("kthvalue")
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    value, index = _ranked(x, dim, k - 1, 1, False)
    return without(value, [axis_of(x, dim)], keepdim), without(index, [axis_of(x, dim)], keepdim)


@lowers("median")
def median(x: Value, dim: int | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    rows, axis = (ops.flatten(x), 0) if dim is None or x.ndim == 0 else (x, axis_of(x, dim))
    index = _ranked(rows, axis, (rows.shape[axis] - 1) // 2, 1, False)[1]
    index = where(any_(isnan(rows), axis, True), argmax(rows, axis, True), index)
    value, keepdim = take_along(rows, axis, index), keepdim and x.ndim > 0
    if dim is None:
        return ops.reshape(value, ())
    return without(value, [axis], keepdim), without(index, [axis], keepdim)


def count_before(boundaries: Value, x: Value, right: bool) -> Value:
    """How many sorted boundaries lie before each `x`. With several rows, each row has its own."""

    def passes(boundary: Value, x: Value) -> Value:
        return ~(boundary > x) if right else ~(boundary >= x)

    count = boundaries.shape[-1]
    if count <= _FEW:
        spread = ops.unsqueeze(boundaries, boundaries.ndim - 1) if x.ndim else boundaries
        return sum_(passes(spread, ops.unsqueeze(x, x.ndim)), -1)
    found = x.graph.full(x.shape, 0, torch.int64)
    for bit in reversed(range(count.bit_length())):
        further = found + (1 << bit)
        if boundaries.ndim == 1:
            boundary = ops.gather(boundaries, further - 1)
        else:
            boundary = take_along(boundaries, x.ndim - 1, further - 1)
        found = where((further <= count) & passes(boundary, x), further, found)
    return found


@lowers("searchsorted")
def searchsorted(
    boundaries: Value,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    boundaries = boundaries if sorter is None else gather(boundaries, -1, sorter)
    boundaries, x = promoted(boundaries, x)
    found = count_before(boundaries, x, right or side == "right")
    return found.to(torch.int32 if out_int32 else torch.int64)


@lowers("bucketize")
def bucketize(x: Operand, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    return searchsorted(boundaries, x, out_int32, right)


@lowers("repeat_interleave")
def repeat_interleave(counts: Value, output_size: int | None = None) -> Value:
    if output_size is None:
        raise Unsupported(refusal("repeat_interleave"))
    wide = counts.to(torch.int64)
    message = "repeat_interleave's counts are negative, or don't add up to output_size"
    counts.graph.require((wide >= 0) & sum_(wide).eq(output_size), message)
    ends = ops.scan("cumsum", wide, 0)
    return count_before(ends, counts.graph.iota(output_size), True).to(counts.dtype)


def _by_doubling(
    merge: Callable[[list[Value], list[Value]], list[Value]], parts: list[Value], axis: int
) -> list[Value]:
    """A running `merge(earlier, later)` along an axis, in a logarithmic number of passes."""
    count, shift = parts[0].shape[axis], 1
    while shift < count:
        merged = merge(
            [ops.narrow(part, axis, 0, count - shift) for part in parts],
            [ops.narrow(part, axis, shift, count - shift) for part in parts],
        )
        parts = [
            ops.concatenate([ops.narrow(part, axis, 0, shift), new], axis)
            for part, new in zip(parts, merged, strict=True)
        ]
        shift *= 2
    return parts


def _running_extreme(x: Value, dim: int, largest: bool) -> tuple[Value, ...]:
    def merge(earlier: list[Value], later: list[Value]) -> list[Value]:
        pair = (earlier[0], later[0]) if largest else (later[0], earlier[0])
        wins = apply("less_equal", *pair) | isnan(later[0])
        return [where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    rows, axis = at_least_1d(x.to(torch.int32) if x.dtype == torch.bool else x), axis_of(x, dim)
    places = ops.broadcast(ops.positions(x, rows.shape, axis), rows.shape)
    values, places = _by_doubling(merge, [rows, places], axis)
    return ops.reshape(values, x.shape).to(x.dtype), ops.reshape(places, x.shape)


lowers("cummax")(lambda x, dim: _running_extreme(x, dim, True))
lowers("cummin")(lambda x, dim: _running_extreme(x, dim, False))


@lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    (total,) = _by_doubling(lambda a, b: [logaddexp(*a, *b)], [at_least_1d(x)], axis_of(x, dim))
    return ops.reshape(total, x.shape)
