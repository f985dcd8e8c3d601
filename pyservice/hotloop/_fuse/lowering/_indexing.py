"""Reading and writing by tensors of indices. An index out of range fails a check."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph import Shape, Unsupported, Value, ops
from ..graph.ops import where
from ._arithmetic import floor_divide, larger, smaller
from ._refusals import refusal
from ._table import Number, Operand, at_least_1d, axis_of, is_exactly, like, lowers
from ._through_views import gather_rows

Indices = Sequence[Value | None]


def checked(ids: Value, count: int, *, wraps: bool = False) -> Value:
    """`ids` as int64s in `range(count)`. With `wraps`, negative ones count from the end."""
    ids = ids.to(torch.int64)
    if ids.graph.is_bounded(ids, count):
        return ids
    message = f"an index is out of range for a dimension of size {count}"
    ids.graph.require((ids >= (-count if wraps else 0)) & (ids < count), message)
    return where(ids < 0, ids + count, ids) if wraps else ids


def take(x: Value, axis: int, ids: Value) -> Value:
    """The slices of `x` at a vector of ids along one axis."""
    return ops.move(gather_rows(ops.move(x, axis, 0), ids), 0, axis)


def _addresses(shape: Shape, axis: int, ids: Value) -> Value:
    """The flat positions in `shape` of the elements that `gather` and `scatter` pair with `ids`."""
    addresses = ids * math.prod(shape[axis + 1 :])
    for other in range(len(shape)):
        if other != axis and ids.shape[other] > 1:
            addresses += ops.positions(ids, ids.shape, other) * math.prod(shape[other + 1 :])
    return addresses


def take_along(x: Value, axis: int, ids: Value) -> Value:
    return gather_rows(ops.flatten(x), _addresses(x.shape, axis, ids))


@lowers("gather")
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.size == 0:
        return x.graph.full(index.shape, 0, x.dtype)
    x, axis = at_least_1d(x), axis_of(x, dim)
    return ops.reshape(take_along(x, axis, checked(at_least_1d(index), x.shape[axis])), index.shape)


@lowers("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    rows, axis = at_least_1d(x), axis_of(x, dim)
    picked = take(rows, axis, checked(ops.flatten(index), rows.shape[axis]))
    return picked if x.ndim else ops.reshape(picked, ())


@lowers("take")
def take_flat(x: Value, index: Value) -> Value:
    return gather_rows(ops.flatten(x), checked(index, x.size, wraps=True))


@lowers("put")
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    ids = checked(ops.flatten(index), x.size, wraps=True)
    return ops.reshape(
        ops.scatter(ops.flatten(x), ids, ops.flatten(source), add=accumulate), x.shape
    )


def combine(table: Value, ids: Value, values: Value, how: str | None, with_old: bool) -> Value:
    """A vector with `values` merged in at `ids`, by one of `scatter_reduce`'s reductions."""
    if how is None:
        return ops.scatter(table, ids, values)
    if how in ("sum", "add", "mean"):
        start = table if with_old else ops.scatter(table, ids, table.graph.full((), 0, table.dtype))
        total = ops.scatter(start, ids, values, add=True)
        if how != "mean":
            return total
        one = table.graph.full((), 1, table.dtype)
        counts = ops.scatter(
            table.graph.full(table.shape, with_old, table.dtype), ids, one, add=True
        )
        return (
            total / larger(counts, 1) if table.is_float else floor_divide(total, larger(counts, 1))
        )
    if how not in ("amax", "amin"):
        raise Unsupported(f"Scattering with reduce={how!r} can't be compiled. Add logarithms.")
    # Without its old element, a place starts from any one of its values.
    start = table if with_old else ops.scatter(table, ids, values)
    return ops.scatter_extreme(start, ids, values, largest=how == "amax")


@lowers("scatter", "scatter_reduce")
def scatter(
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if index.size == 0:
        return x
    table, axis, index, values = (
        at_least_1d(x),
        axis_of(x, dim),
        at_least_1d(index),
        like(x, source),
    )
    if values.ndim:
        values = ops.window(values, (0,) * index.ndim, (1,) * index.ndim, index.shape)
    ids = ops.flatten(_addresses(table.shape, axis, checked(index, table.shape[axis])))
    values = ops.flatten(ops.broadcast(values, index.shape))
    return ops.reshape(combine(ops.flatten(x), ids, values, reduce, include_self), x.shape)


@lowers("scatter_add")
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(x, dim, index, source, "sum")


def _put_slices(x: Value, dim: int, ids: Value, slices: Value, add: bool = False) -> Value:
    axis = axis_of(x, dim)
    slices = ops.move(slices, axis, 0) if slices.ndim else slices
    table = ops.scatter(ops.move(at_least_1d(x), axis, 0), ops.flatten(ids), slices, add=add)
    return ops.reshape(ops.move(table, 0, axis), x.shape)


@lowers("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    source = source if is_exactly(alpha, 1) else source * like(source, alpha)
    return _put_slices(x, dim, checked(index, at_least_1d(x).shape[dim]), source, add=True)


@lowers("index_copy")
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_slices(x, dim, checked(index, at_least_1d(x).shape[dim]), source)


@lowers("index_fill")
def index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    return _put_slices(
        x, dim, checked(index, at_least_1d(x).shape[dim], wraps=True), like(x, value)
    )


@lowers("index_reduce")
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    ids = ops.reshape(index, (index.size, *(1,) * (x.ndim - 1 - axis_of(x, dim))))
    return scatter(x, dim, ops.broadcast(ids, source.shape), source, reduce, include_self)


class _Picked(NamedTuple):
    """Indexing as rows of a table, whose first axis runs over all the indexed axes."""

    order: list[int]
    table: Value
    ids: Value
    result_order: list[int]
    """How the gathered rows' axes are ordered in torch's result."""


def _picked(x: Value, indices: Indices, clamps: bool = False) -> _Picked:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Unsupported(refusal("Indexing with a mask"))
    axes, ids = list(given), x.graph.full((), 0, torch.int64)
    for axis, index in given.items():
        count = x.shape[axis]
        if clamps:
            index = smaller(larger(index.to(torch.int64), 0), count - 1)
        else:
            index = checked(index, count, wraps=True)
        ids = index if axis == axes[0] else ids * count + index
    rest = [axis for axis in range(x.ndim) if axis not in given]
    shape = (math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in rest))
    table = ops.reshape(ops.permute(x, axes + rest), shape)
    # The indices' axes stand where the indexed ones did, or first if those were apart.
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = list(range(ids.ndim, ids.ndim + len(rest)))
    return _Picked(axes + rest, table, ids, [*others[:before], *range(ids.ndim), *others[before:]])


@lowers("index", "_unsafe_index")
def index(x: Value, indices: Indices, clamps: bool = False) -> Value:
    _, table, ids, result_order = _picked(x, indices, clamps)
    return ops.permute(gather_rows(table, ids), result_order)


@lowers("_unsafe_masked_index")
def masked_index(x: Value, mask: Value, indices: Indices, fill: Number) -> Value:
    return where(mask, index(x, indices, clamps=True), like(x, fill))


@lowers("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Value, indices: Indices, values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    values = values.to(x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        return _masked_put(x, *given[0], values, accumulate)
    order, table, ids, result_order = _picked(x, indices)
    shape = (*ids.shape, *table.shape[1:])
    values = ops.reshape(values, values.shape[max(values.ndim - len(shape), 0) :])
    values = ops.broadcast(values, [shape[axis] for axis in result_order])
    table = ops.scatter(table, ids, ops.permute(values, ops.inverse(result_order)), add=accumulate)
    return ops.permute(ops.reshape(table, [x.shape[axis] for axis in order]), ops.inverse(order))


def _masked_put(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[mask] = values`, for values that are the same wherever the mask holds."""
    after = x.ndim - axis - mask.ndim
    shape = (1,) * (axis + 1 + after - values.ndim) + values.shape
    if shape[-after - 1] != 1:
        raise Unsupported(refusal("Indexing with a mask"))
    values = ops.reshape(values, ops.replaced(shape, len(shape) - after - 1, *(1,) * mask.ndim))
    mask = ops.reshape(mask, (*mask.shape, *(1,) * after))
    return ops.reshape(where(mask, x + values if accumulate else values, x), x.shape)


@lowers("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = ops.joint_shape(x.shape, mask.shape)
    mask = ops.broadcast(mask, shape)
    counts = ops.scan("cumsum", ops.flatten(mask).to(torch.int64), 0)
    x.graph.require(counts <= source.size, "masked_scatter has too few values for its mask")
    return where(mask, ops.reshape(ops.gather(ops.flatten(source), counts - 1), shape), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(grad: Value, mask: Value, shape: Sequence[int]) -> Value:
    mask = ops.flatten(ops.broadcast(mask, grad.shape))
    ids = where(mask, ops.scan("cumsum", mask.to(torch.int64), 0) - 1, -1)
    zeros = grad.graph.full((math.prod(shape),), 0, grad.dtype)
    return ops.reshape(ops.scatter(zeros, ids, ops.flatten(grad)), shape)


@lowers("bincount")
def bincount(ids: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    if not minlength:
        raise Unsupported(refusal("bincount"))
    message = "bincount needs ids from 0 up to its minlength, which fixes its shape"
    ids.graph.require((ids >= 0) & (ids < minlength), message)
    if weights is None:
        weights = ids.graph.full((), 1, torch.int64)
    elif not weights.is_float:
        weights = weights.to(torch.float64)
    zeros = ids.graph.full((minlength,), 0, weights.dtype)
    return ops.scatter(zeros, ids.to(torch.int64), weights, add=True)


@lowers("one_hot")
def one_hot(ids: Value, num_classes: int = -1) -> Value:
    if num_classes < 0:
        raise Unsupported("one_hot's shape depends on the data here. Pass num_classes.")
    ids = ops.unsqueeze(checked(ids, num_classes), ids.ndim)
    return ids.eq(ids.graph.iota(num_classes)).to(torch.int64)


def _pad_by_index(x: Value, pad: Sequence[int], reflects: bool) -> Value:
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - i
        last = x.shape[axis] - 1
        ids = x.graph.iota(last + 1 + before + after) - before
        if reflects:
            ids = where(ids < 0, -ids, where(ids > last, 2 * last - ids, ids))
        x = take(x, axis, ids)  # An id out of range reads the nearest slice.
    return x


def _unpad_by_index(grad: Value, x: Value, pad: Sequence[int], reflects: bool) -> Value:
    for i, sides in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - i
        ids = _pad_by_index(x.graph.iota(x.shape[axis]), sides, reflects)
        zeros = x.graph.full(ops.replaced(grad.shape, axis, x.shape[axis]), 0, x.dtype)
        grad = _put_slices(zeros, axis, ids, grad, add=True)
    return grad


for _kind in ("reflection", "replication"):
    _names, _reflects = [f"{_kind}_pad{rank}d" for rank in (1, 2, 3)], _kind == "reflection"
    lowers(*_names)(functools.partial(_pad_by_index, reflects=_reflects))
    lowers(*(f"{n}_backward" for n in _names))(
        functools.partial(_unpad_by_index, reflects=_reflects)
    )
