"""Operations that only move elements, and the inverses of those that make views."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Graph, Unsupported, Value, ops
from ._strided import read_strided, write_strided, write_window
from ._table import Dims, Number, axes_of, axis_of, is_exactly, like, lowers, makes, result_type


@lowers("_pin_memory")
@lowers("alias", "detach", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")
@lowers("view_of", "resolve_conj", "resolve_neg", "_conj", "alias_copy", "detach_copy")
def identity(x: Value, **_: Any) -> Value:
    return x


@lowers("_to_copy")
def to_copy(x: Value, dtype: torch.dtype | None = None, **options: Any) -> Value:
    require_plain(options)
    return x.to(dtype or x.dtype)


def require_plain(options: dict[str, Any]) -> None:
    if options.get("layout") not in (None, torch.strided):
        raise Unsupported(f"{options['layout']} tensors can't be compiled. Use dense ones.")


@lowers("copy")
def copy(x: Value, source: Value | Number, non_blocking: bool = False) -> Value:
    return ops.broadcast(like(x, source), x.shape)


@lowers("view", "_unsafe_view", "reshape", "view_copy", "_reshape_alias")
def view(x: Value, shape: Sequence[int] | torch.dtype, strides: object = None) -> Value:
    if isinstance(shape, torch.dtype):
        if shape != x.dtype:
            raise Unsupported("A view as another dtype can't be compiled. Convert with .to(dtype).")
        return x
    known = math.prod(n for n in shape if n != -1)
    return ops.reshape(x, [x.size // known if n == -1 else n for n in shape])


@lowers("expand", "expand_copy")
def expand(x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    return ops.broadcast(
        x, [x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)]
    )


@lowers("unsqueeze", "unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return ops.unsqueeze(x, dim % (x.ndim + 1))


@lowers("squeeze", "squeeze_copy")
def squeeze(x: Value, dim: Dims = None) -> Value:
    axes = [] if dim == [] or dim == () else axes_of(x, dim)
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@lowers("permute", "permute_copy")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ops.permute(x, [axis_of(x, dim) for dim in dims])


@lowers("transpose", "transpose_copy", "t", "t_copy")
def transpose(x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return ops.permute(x, [swap.get(axis, axis) for axis in range(x.ndim)])


@lowers("slice", "slice_copy")
def slice_(
    x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    picked = range(x.shape[dim])[start:end:step]
    return ops.narrow(x, axis_of(x, dim), picked.start, len(picked), step)


@lowers("select", "select_copy")
def select(x: Value, dim: int, index: int) -> Value:
    axis = axis_of(x, dim)
    return ops.reshape(ops.narrow(x, axis, index % x.shape[axis], 1), ops.replaced(x.shape, axis))


@lowers("slice_scatter")
def slice_scatter(
    x: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    axis, picked = axis_of(x, dim), range(x.shape[dim])[start:end:step]
    starts = ops.replaced((0,) * x.ndim, axis, picked.start)
    return write_window(x, source.to(x.dtype), starts, ops.replaced((1,) * x.ndim, axis, step))


@lowers("select_scatter")
def select_scatter(x: Value, source: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return slice_scatter(x, ops.unsqueeze(source, axis_of(x, dim)), dim, index, index + 1)


@makes("slice_backward")
def slice_backward(graph: Graph, grad: Value, shape: Sequence[int], *where: int) -> Value:
    return slice_scatter(graph.full(shape, 0, grad.dtype), grad, *where)


@makes("select_backward")
def select_backward(graph: Graph, grad: Value, shape: Sequence[int], dim: int, index: int) -> Value:
    return select_scatter(graph.full(shape, 0, grad.dtype), grad, dim, index)


@lowers("split_with_sizes", "unsafe_split_with_sizes", "split_with_sizes_copy")
@lowers("split", "unsafe_split", "split_copy")
def split(x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    total = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes or 1)] or [0]
    return [ops.narrow(x, axis_of(x, dim), sum(sizes[:i]), n) for i, n in enumerate(sizes)]


@lowers("unbind", "unbind_copy")
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@lowers("cat")
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    dtype = result_type(*parts)
    # torch lets an empty vector join tensors of any shape.
    kept = [part.to(dtype) for part in parts if part.shape != (0,)] or [parts[0].to(dtype)]
    return ops.concatenate(kept, axis_of(kept[0], dim))


@lowers("stack")
def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return cat([unsqueeze(part, dim) for part in parts], dim)


@lowers("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(x, dims) if dims else ():
        x = ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("roll")
def roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return ops.reshape(roll(ops.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = ops.concatenate([slice_(x, dim, cut), slice_(x, dim, 0, cut)], axis_of(x, dim))
    return x


@lowers("repeat")
def repeat(x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = ops.reshape(x, [size for _, n in pairs for size in (1, n)])
    spread = ops.broadcast(spread, [size for pair in pairs for size in pair])
    return ops.reshape(spread, [times * n for times, n in pairs])


@lowers("constant_pad_nd")
def constant_pad(x: Value, pad: Sequence[int], value: Number = 0) -> Value:
    starts, shape = [0] * x.ndim, list(x.shape)
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - i
        starts[axis], shape[axis] = max(before, 0), shape[axis] + before + after
        x = slice_(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    filler = x.graph.full((), 0, x.dtype) if is_exactly(value, 0) else like(x, value)
    return write_window(ops.broadcast(filler, shape), x, starts, [1] * x.ndim)


def _dense_strides(x: Value) -> list[int]:
    return [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]


def _diagonal(x: Value, offset: int, dim1: int, dim2: int) -> tuple[list[int], list[int], int]:
    row, column, strides = axis_of(x, dim1), axis_of(x, dim2), _dense_strides(x)
    down, right = max(-offset, 0), max(offset, 0)
    rest = [axis for axis in range(x.ndim) if axis not in (row, column)]
    count = max(min(x.shape[row] - down, x.shape[column] - right), 0)
    return (
        [*(x.shape[axis] for axis in rest), count],
        [*(strides[axis] for axis in rest), strides[row] + strides[column]],
        down * strides[row] + right * strides[column],
    )


@lowers("diagonal", "diagonal_copy")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return read_strided(x, *_diagonal(x, offset, dim1, dim2))


@lowers("diagonal_scatter")
def diagonal_scatter(x: Value, new: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return write_strided(x, new.to(x.dtype), *_diagonal(x, offset, dim1, dim2)[1:])


@lowers("unfold", "unfold_copy")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if x.ndim == 0:
        return ops.broadcast(x, (size,))
    axis, strides = axis_of(x, dim), _dense_strides(x)
    shape = (*ops.replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    return read_strided(
        x, shape, (*ops.replaced(strides, axis, strides[axis] * step), strides[axis]), 0
    )


def _diagonal_numbers(x: Value) -> Value:
    return ops.positions(x, x.shape, x.ndim - 1) - ops.positions(x, x.shape, x.ndim - 2)


@lowers("tril")
def tril(x: Value, diagonal: int = 0) -> Value:
    return ops.where(_diagonal_numbers(x) <= diagonal, x, 0)


@lowers("triu")
def triu(x: Value, diagonal: int = 0) -> Value:
    return ops.where(_diagonal_numbers(x) >= diagonal, x, 0)
