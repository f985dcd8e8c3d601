"""Convolutions. Transposed ones and both gradients are the same operation on permuted arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Shape, Value, ops
from ._reductions import sum_
from ._table import lowers

Sizes = Sequence[int]


class Slide(NamedTuple):
    """How a window moves along one axis, from an image of size `image` to one of size `result`."""

    image: int
    taps: int
    result: int
    stride: int
    dilation: int
    padding: int


def slides(image: Shape, result: Shape, *settings: Sizes) -> list[Slide]:
    """`settings` are the taps, stride, dilation and padding. One entry holds for every axis."""
    columns = ([s[axis % len(s)] for axis in range(len(image))] for s in settings)
    return [
        Slide(n, taps, m, *rest) for n, m, taps, *rest in zip(image, result, *columns, strict=True)
    ]


def lay_out(image: Shape, *settings: Sizes, ceil: bool = False) -> list[Slide]:
    """`slides`, with as many results as there is room for."""
    found = []
    for s in slides(image, image, *settings):
        room = s.image + 2 * s.padding - s.dilation * (s.taps - 1) - 1
        count = (room + (s.stride - 1 if ceil else 0)) // s.stride + 1
        found.append(
            s._replace(result=count - (ceil and (count - 1) * s.stride >= s.image + s.padding))
        )
    return found


def _split(x: Value, axis: int, groups: int) -> Value:
    """`x`, with an axis of groups in front of `axis`."""
    return ops.reshape(x, ops.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def _merged(x: Value, axis: int) -> Value:
    return ops.reshape(
        x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    )


def _swapped(x: Value, a: int, b: int) -> Value:
    return ops.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def correlate(x: Value, weight: Value, along: Sequence[Slide], groups: int = 1) -> Value:
    windows = [(s.result, s.stride, s.dilation, s.padding, 1) for s in along]
    return _merged(ops.convolution(_split(x, 1, groups), _split(weight, 0, groups), windows), 1)


def spread(y: Value, weight: Value, along: Sequence[Slide], groups: int = 1) -> Value:
    """The transpose of `correlate` in its image."""
    filters = _swapped(_split(weight, 0, groups), 1, 2)
    for axis, s in enumerate(along, 3):
        filters = ops.narrow(filters, axis, s.taps - 1, s.taps, -1)
    windows = [
        (s.image, 1, s.dilation, (s.taps - 1) * s.dilation - s.padding, s.stride) for s in along
    ]
    return _merged(ops.convolution(_split(y, 1, groups), filters, windows), 1)


def _filters_gradient(x: Value, y: Value, along: Sequence[Slide], groups: int) -> Value:
    """The transpose of `correlate` in its weights. The batch takes the place of the channels."""
    images, filters = _swapped(_split(x, 1, groups), 0, 2), ops.move(_split(y, 1, groups), 0, 2)
    windows = [(s.taps, s.dilation, s.stride, s.padding, 1) for s in along]
    return _merged(ops.move(ops.convolution(images, filters, windows), 0, 2), 0)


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
    size, settings = x.shape[2:], (weight.shape[2:], stride, dilation, padding)
    if transposed:
        along = []
        for axis, s in enumerate(slides(size, size, *settings)):
            reach = (s.result - 1) * s.stride + s.dilation * (s.taps - 1) + 1
            along.append(s._replace(image=reach - 2 * s.padding + extra[axis % len(extra)]))
        y = spread(x, weight, along, groups)
    else:
        y = correlate(x, weight, lay_out(size, *settings), groups)
    return y if bias is None else y + ops.reshape(bias, (bias.size, *(1,) * len(size)))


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
    along = slides(image.shape[2:], result.shape[2:], weight.shape[2:], stride, dilation, padding)
    grads = (
        (correlate if transposed else spread)(grad, weight, along, groups),
        _filters_gradient(image, result, along, groups),
        sum_(grad, [0, *range(2, grad.ndim)]),
    )
    return tuple(x if wanted else None for wanted, x in zip(mask, grads, strict=True))
