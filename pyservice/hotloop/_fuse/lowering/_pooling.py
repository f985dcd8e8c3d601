"""Pooling, and the gradients of resampling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graph import Value, ops
from ._arithmetic import div
from ._convolution import Sizes, Slide, correlate, lay_out, spread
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
