"""Pooling as reductions of gathered windows, and the gradients of resampling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graph import Shape, Value, ops
from ..graph.ops import where
from ._arithmetic import div
from ._convolution import Sizes, lay_out
from ._indexing import take_along
from ._reductions import amax, argmax, sum_
from ._table import lowers


def _planes(x: Value, rank: int) -> Value:
    """`[positions, planes]`, so that a position's values are one row."""
    return ops.transposed(ops.reshape(x, (math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))))


def _from_planes(planes: Value, like: Value, size: Shape) -> Value:
    return ops.reshape(ops.transposed(planes), (*like.shape[: -len(size)], *size))


def _max_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> tuple[Value, Value]:
    grid = lay_out(x.shape[-rank:], kernel, stride or kernel, padding, dilation, ceil=ceil)
    # A tap in the padding repeats the window's first in the image, so it changes no result.
    taps = grid.taps()
    first = np.take_along_axis(taps, (taps >= 0).argmax(1)[:, None], 1)
    ids = x.graph.constant(np.where(taps < 0, first, taps))
    windows = ops.gather(_planes(x, rank), ids)
    places = take_along(ids, 1, argmax(windows, 1))
    return _from_planes(amax(windows, 1), x, grid.result), _from_planes(places, x, grid.result)


def _max_pool_backward(rank: int, grad: Value, x: Value, *rest: Value) -> Value:
    planes, pixels = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    starts = ops.reshape(x.graph.iota(planes) * pixels, (*x.shape[:-rank], *(1,) * rank))
    zeros = x.graph.full((x.size,), 0, x.dtype)
    return ops.reshape(ops.scatter(zeros, starts + rest[-1], grad, add=True), x.shape)


def _average_weights(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Shape, Value, Value]:
    """The result's size, its taps, and what each of its sums is divided by."""
    grid = lay_out(x.shape[-rank:], kernel, stride or kernel, padding, (1,), ceil=ceil)
    padded = tuple(n + 2 * padding[axis % len(padding)] for axis, n in enumerate(grid.image))
    counted = grid._replace(image=padded, padding=(0,)) if counts_padding else grid
    counts = (counted.taps() >= 0).sum(1, keepdims=True)
    counts = counts if divisor is None else np.full_like(counts, divisor)
    return grid.result, x.graph.constant(grid.taps()), x.graph.constant(counts).to(x.dtype)


def _average_pool(rank: int, x: Value, *settings: Any) -> Value:
    size, ids, counts = _average_weights(rank, x, *settings)
    windows = where(ops.unsqueeze(ids, 2) < 0, 0, ops.gather(_planes(x, rank), ids))
    return _from_planes(div(sum_(windows, 1), counts, None if x.is_float else "trunc"), x, size)


def _average_pool_backward(rank: int, grad: Value, x: Value, *settings: Any) -> Value:
    _, ids, counts = _average_weights(rank, x, *settings)
    zeros = x.graph.full(_planes(x, rank).shape, 0, x.dtype)
    shares = ops.unsqueeze(_planes(grad, rank) / counts, 1)
    return _from_planes(ops.scatter(zeros, ids, shares, add=True), x, x.shape[-rank:])


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))


def _resampling_transposed(
    grad: Value, shape: Sequence[int], resamplers: Sequence[Callable[[torch.Tensor], torch.Tensor]]
) -> Value:
    """Each resampler is linear in one of the last axes. An identity matrix shows its weights."""
    for axis, resample in enumerate(resamplers, grad.ndim - len(resamplers)):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            identity = torch.eye(shape[axis], dtype=grad.dtype, device="cpu")
            matrix = resample(identity[None])[0].numpy()
        sources, results = matrix.nonzero()
        graph, rows = grad.graph, ops.move(grad, axis, 0)
        weights = graph.constant(matrix[sources, results].reshape(-1, *(1,) * (grad.ndim - 1)))
        shares = ops.gather(rows, graph.constant(results)) * weights
        zeros = graph.full((shape[axis], *rows.shape[1:]), 0, grad.dtype)
        grad = ops.move(ops.scatter(zeros, graph.constant(sources), shares, add=True), 0, axis)
    return grad


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_average_backward(grad: Value, x: Value) -> Value:
    pools = [functools.partial(torch.adaptive_avg_pool1d, output_size=n) for n in grad.shape[-2:]]
    return _resampling_transposed(grad, x.shape, pools)


def _upsampling_backward(
    name: str, grad: Value, size: Sizes, shape: Sizes, *options: bool | float | None
) -> Value:
    """`options` are `align_corners`, if the method has it, and then each axis's scale."""
    flags = [x for x in options if isinstance(x, bool)]
    scales = [*options[len(flags) :], *(None,) * len(size)]

    def along(axis: int, x: torch.Tensor) -> Any:
        return getattr(torch.ops.aten, name).default(x, [size[axis]], *flags, scales[axis])

    resamplers = [functools.partial(along, axis) for axis in range(len(size))]
    return _resampling_transposed(grad, shape, resamplers)


for _names in (
    [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
):
    lowers(*(f"{n}_backward" for n in _names))(functools.partial(_upsampling_backward, _names[0]))
