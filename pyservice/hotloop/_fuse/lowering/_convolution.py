"""Convolutions as products with gathered patches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop._arrays import Array

from ..graph import Shape, Value, ops
from ..graph.ops import where
from ._reductions import sum_
from ._table import lowers

Sizes = Sequence[int]


class Grid(NamedTuple):
    """Where a kernel is laid on an image. A setting with one entry holds for every axis."""

    image: Shape
    result: Shape
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    def taps(self) -> Array:
        """For each result and kernel element, the flat position read, or -1 in the padding."""
        rank = len(self.image)
        flat, inside = np.zeros((), np.int64), np.ones((), np.bool_)
        for axis, size in enumerate(self.image):
            taps, stride, padding, dilation = (s[axis % len(s)] for s in self[2:])
            places = np.arange(self.result[axis])[:, None] * stride - padding
            places = places + np.arange(taps) * dilation
            others = [i for i in range(2 * rank) if i % rank != axis]
            places = np.expand_dims(places, others)
            flat, inside = flat * size + places, inside & (places >= 0) & (places < size)
        return np.where(inside, flat, -1).reshape(math.prod(self.result), -1)


def lay_out(image: Shape, *settings: Sizes, ceil: bool = False) -> Grid:
    result = []
    for axis, size in enumerate(image):
        taps, stride, padding, dilation = (s[axis % len(s)] for s in settings)
        room = size + 2 * padding - dilation * (taps - 1) - 1
        count = (room + (stride - 1 if ceil else 0)) // stride + 1
        result.append(count - (ceil and (count - 1) * stride >= size + padding))
    return Grid(image, tuple(result), *settings)


def _pixel_ids(like: Value, grid: Grid) -> Value:
    """The taps of a batch, as rows of a table of pixels. The padding is the row after the last."""
    batch, pixels, taps = like.shape[0], math.prod(grid.image), like.graph.constant(grid.taps())
    starts = ops.reshape(like.graph.iota(batch) * pixels, (batch, 1, 1))
    return where(taps < 0, batch * pixels, starts + taps)


def _by_group(x: Value, groups: int) -> Value:
    """`[rows, taps, channels]` as `[groups, rows, taps × channels of a group]`."""
    rows, taps, channels = x.shape
    x = ops.move(ops.reshape(x, (rows, taps, groups, channels // groups)), 2, 0)
    return ops.reshape(x, (groups, rows, taps * channels // groups))


def _pixels(x: Value) -> Value:
    return ops.reshape(
        ops.move(x, 1, x.ndim - 1), (math.prod(ops.replaced(x.shape, 1)), x.shape[1])
    )


def _image(pixels: Value, batch: int, size: Shape) -> Value:
    return ops.move(ops.reshape(pixels, (batch, *size, pixels.shape[-1])), len(size) + 1, 1)


def _patches(x: Value, grid: Grid, groups: int) -> Value:
    table = _pixels(x)
    if any(grid.padding):
        table = ops.pad(table, (0, 0), (1, 1), (table.shape[0] + 1, table.shape[1]))
    ids = _pixel_ids(x, grid)
    ids = ops.reshape(ids, (ids.shape[0] * ids.shape[1], ids.shape[2]))
    return _by_group(ops.gather(table, ids), groups)


def _filters(weight: Value, groups: int) -> Value:
    """`[groups, filters of a group, taps × channels of a group]`."""
    shape = (groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    return ops.reshape(ops.move(weight, 1, weight.ndim - 1), shape)


def _responses(y: Value, groups: int) -> Value:
    return _by_group(ops.unsqueeze(_pixels(y), 1), groups)


def _correlate(x: Value, weight: Value, grid: Grid, groups: int) -> Value:
    y = ops.move(
        ops.matmul(_patches(x, grid, groups), ops.transposed(_filters(weight, groups))), 0, 1
    )
    return _image(ops.reshape(y, (y.shape[0], weight.shape[0])), x.shape[0], grid.result)


def _spread(y: Value, weight: Value, grid: Grid, groups: int) -> Value:
    """The transpose of `_correlate` in its image."""
    ids, channels = _pixel_ids(y, grid), weight.shape[1]
    patches = ops.matmul(_responses(y, groups), _filters(weight, groups))
    patches = ops.move(ops.reshape(patches, (groups, ids.size, channels)), 0, 1)
    zeros = y.graph.full((y.shape[0] * math.prod(grid.image), groups * channels), 0, y.dtype)
    rows = ops.reshape(patches, (ids.size, groups * channels))
    return _image(ops.scatter(zeros, ops.flatten(ids), rows, add=True), y.shape[0], grid.image)


@lowers("convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Value:
    settings = (weight.shape[2:], stride, padding, dilation)
    if transposed:
        image = []
        for axis, size in enumerate(x.shape[2:]):
            taps, step, pad, gap, more = (s[axis % len(s)] for s in (*settings, extra))
            image.append((size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1)
        y = _spread(x, weight, Grid(tuple(image), x.shape[2:], *settings), groups)
    else:
        y = _correlate(x, weight, lay_out(x.shape[2:], *settings), groups)
    if bias is None:
        return y
    # Added with the channels last, it is folded into the product.
    return _image(_pixels(y) + bias, y.shape[0], y.shape[2:])


@lowers("convolution_backward")
def convolution_backward(
    grad: Value,
    x: Value,
    weight: Value,
    bias_shape: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    mask: Sequence[bool],
) -> tuple[Value | None, ...]:
    image, result = (grad, x) if transposed else (x, grad)
    grid = Grid(image.shape[2:], result.shape[2:], weight.shape[2:], stride, padding, dilation)
    dx = (_correlate if transposed else _spread)(grad, weight, grid, groups)
    dw = ops.matmul(ops.transposed(_responses(result, groups)), _patches(image, grid, groups))
    dw = _image(
        ops.reshape(dw, (dw.size // weight.shape[1], weight.shape[1])),
        weight.shape[0],
        weight.shape[2:],
    )
    grads = (dx, dw, sum_(_pixels(grad), 0))
    return tuple(x if wanted else None for wanted, x in zip(mask, grads, strict=True))
