"""Pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..graph import Value, ops
from ._arithmetic import div
from ._convolution import Sizes, Slide, correlate, lay_out, spread
from ._indexing import take
from ._reductions import argmax
from ._table import lowers


def _plane_starts(x: Value, rank: int) -> Value:
    """The flat position at which each plane of `x` starts, in a shape that broadcasts to it."""
    planes, pixels = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    return ops.reshape(x.graph.iota(planes) * pixels, (*x.shape[:-rank], *(1,) * rank))


def _max_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> tuple[Value, Value]:
    along = lay_out(x.shape[-rank:], kernel, stride or kernel, dilation, padding, ceil=ceil)
    shape = (*x.shape[:-rank], *(s.result for s in along))
    planes = ops.reshape(x, (math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])))
    values, positions = ops.window_maximum(
        planes if x.is_float else planes.to(torch.float64), along
    )
    values = values if x.is_float else ops.gather(ops.flatten(x), positions)
    return ops.reshape(values, shape), ops.reshape(positions, shape) - _plane_starts(x, rank)


def _max_pool_backward(rank: int, grad: Value, x: Value, *rest: Value) -> Value:
    indices, starts = rest[-1], _plane_starts(x, rank)
    # The engine has a kernel for a scatter to the very positions that pooling found.
    is_own = indices.op == "subtract" and indices.args[1] is starts
    positions = indices.args[0] if is_own else indices + starts
    zeros = x.graph.full((x.size,), 0, x.dtype)
    return ops.reshape(ops.scatter(zeros, positions, grad, add=True), x.shape)


def _adaptive_windows(image: Sizes, result: Sizes) -> np.ndarray[Any, Any]:
    """The pixels of each window as a row. A window that is short along an axis repeats its last."""
    pixels = np.zeros((1, 1), np.int64)
    for n, m in zip(image, result, strict=True):
        first, stop = np.arange(m)[:, None] * n // m, -(np.arange(1, m + 1)[:, None] * -n // m)
        along = np.minimum(first + np.arange((stop - first).max()), stop - 1)
        pixels = (n * pixels[:, None, :, None] + along[:, None]).reshape(len(pixels) * m, -1)
    return pixels


def _adaptive_max_pool(rank: int, x: Value, size: Sizes) -> tuple[Value, Value]:
    image, shape = x.shape[-rank:], (*x.shape[:-rank], *size)
    if all(n % m == 0 for n, m in zip(image, size, strict=True)):
        return _max_pool(rank, x, [n // m for n, m in zip(image, size, strict=True)])
    windows = _adaptive_windows(image, size)
    pixels = x.graph.constant(windows.ravel())
    planes = ops.reshape(x, (math.prod(x.shape[:-rank]), math.prod(image)))
    winners = argmax(ops.reshape(take(planes, 1, pixels), (planes.shape[0], *windows.shape)), 2)
    places = winners + x.graph.iota(len(windows)) * windows.shape[1]
    indices = ops.reshape(ops.gather(pixels, places), shape)
    return ops.gather(ops.flatten(x), indices + _plane_starts(x, rank)), indices


def _averaging(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[Slide], Value, Value]:
    """The windows, a filter that sums one, and what each sum is divided by."""
    along = lay_out(x.shape[-rank:], kernel, stride or kernel, (1,), padding, ceil=ceil)
    counts = np.ones((), np.int64)
    for s in along:
        starts, margin = np.arange(s.result) * s.stride - s.padding, s.padding * counts_padding
        inside = np.minimum(starts + s.taps, s.image + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, inside)
    counts = counts if divisor is None else np.full_like(counts, divisor)
    counts = np.array(counts.max()) if counts.min() == counts.max() else counts
    ones = x.graph.full((1, 1, *(s.taps for s in along)), 1, x.dtype)
    return along, ones, x.graph.constant(counts).to(x.dtype)


def _plane_by_plane(convolve: Callable[[Value], Value], x: Value, rank: int) -> Value:
    y = convolve(ops.reshape(x, (math.prod(x.shape[:-rank]), 1, *x.shape[-rank:])))
    return ops.reshape(y, (*x.shape[:-rank], *y.shape[2:]))


def _average_pool(rank: int, x: Value, *settings: Any) -> Value:
    along, ones, counts = _averaging(rank, x, *settings)
    sums = _plane_by_plane(lambda planes: correlate(planes, ones, along), x, rank)
    return div(sums, counts, None if x.is_float else "trunc")


def _average_pool_backward(rank: int, grad: Value, x: Value, *settings: Any) -> Value:
    along, ones, counts = _averaging(rank, x, *settings)
    return _plane_by_plane(lambda planes: spread(planes, ones, along), grad / counts, rank)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d_backward")(functools.partial(_max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))
