"""Interpolation and adaptive averaging, where torch has no decomposition of them.

Each is linear, and treats one axis after another. So torch's own operation, applied to an identity
matrix, shows the weights along an axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..dispatching import torch_function_off
from ..graph import Value, ops
from ._convolution import Sizes
from ._table import lowers

Resampler = Callable[[torch.Tensor], torch.Tensor]
Option = bool | float | None


def _resample(x: Value, shape: Sizes, resamplers: Sequence[Resampler], backward: bool) -> Value:
    """Apply `resamplers` to the last axes of images of `shape`. `backward` transposes them."""
    for axis, resample in enumerate(resamplers, x.ndim - len(resamplers)):
        with _disable_current_modes(), torch_function_off():
            identity = torch.eye(shape[axis], dtype=x.dtype, device="cpu")
            matrix = resample(identity[None])[0].numpy()
        matrix = matrix if backward else matrix.T
        targets, sources = matrix.nonzero()
        graph, rows = x.graph, ops.move(x, axis, 0)
        weights = graph.constant(matrix[targets, sources].reshape(-1, *(1,) * (x.ndim - 1)))
        shares = ops.gather(rows, graph.constant(sources)) * weights
        zeros = graph.full((len(matrix), *rows.shape[1:]), 0, x.dtype)
        x = ops.move(ops.scatter(zeros, graph.constant(targets), shares, add=True), 0, axis)
    return x


def _averagers(size: Sizes) -> list[Resampler]:
    return [functools.partial(torch.adaptive_avg_pool1d, output_size=n) for n in size]


@lowers("_adaptive_avg_pool3d")
def adaptive_average(x: Value, size: Sizes) -> Value:
    return _resample(x, x.shape, _averagers(size), backward=False)


def _adaptive_average_backward(rank: int, grad: Value, x: Value) -> Value:
    return _resample(grad, x.shape, _averagers(grad.shape[-rank:]), backward=True)


for _rank in (2, 3):
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(
        functools.partial(_adaptive_average_backward, _rank)
    )


def _interpolators(name: str, size: Sizes, options: Sequence[Option]) -> list[Resampler]:
    """`options` are `align_corners`, if the method has it, and then each axis's scale."""
    flags = [x for x in options if isinstance(x, bool)]
    scales = [*options[len(flags) :], *(None,) * len(size)]
    op = getattr(torch.ops.aten, name).default

    def along(axis: int, x: torch.Tensor) -> Any:
        if "1d" in name:
            return op(x, [size[axis]], *flags, scales[axis])
        return op(x[:, :, None], [1, size[axis]], *flags, None, scales[axis])[:, :, 0]

    return [functools.partial(along, axis) for axis in range(len(size))]


def _interpolate(name: str, x: Value, size: Sizes, *options: Option) -> Value:
    return _resample(x, x.shape, _interpolators(name, size, options), backward=False)


def _interpolate_backward(
    name: str, grad: Value, size: Sizes, shape: Sizes, *options: Option
) -> Value:
    return _resample(grad, shape, _interpolators(name, size, options), backward=True)


_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")

for _name in _ANTIALIASED:
    lowers(_name)(functools.partial(_interpolate, _name))

for _names in (
    [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    *([name] for name in ("upsample_bicubic2d", *_ANTIALIASED)),
):
    lowers(*(f"{n}_backward" for n in _names))(functools.partial(_interpolate_backward, _names[0]))
