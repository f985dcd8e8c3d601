"""Activations and losses that torch's decompositions spell slowly, or differently at the edges."""

import math

from ..graph import Value, ops
from ..graph.ops import Term, where
from ._arithmetic import absolute, clamp, exp, expm1, larger, log, log1p, scaled, sigmoid, smaller
from ._reductions import mean, sum_
from ._table import Number, is_exactly, like, lowers, promoted

NONE, MEAN, SUM = range(3)


def _gate(x: Value, threshold: Term, y: Value) -> Value:
    """The engine folds ReLU and its gradient into products, if no view of `y` lies between."""
    if x.shape == y.shape and y.op == "reshape":
        (source,) = y.args
        return ops.reshape(_gate(ops.reshape(x, source.shape), threshold, source), y.shape)
    if x.shape == y.shape and y.op == "permute":
        return ops.permute(_gate(ops.permute(x, ops.inverse(y.attrs)), threshold, *y.args), y.attrs)
    return where(x <= threshold, 0, y)


@lowers("relu")
def relu(x: Value) -> Value:
    return _gate(x, 0, x)


@lowers("threshold_backward")
def threshold_backward(grad: Value, x: Value, threshold: Number) -> Value:
    return _gate(x, 0 if is_exactly(threshold, 0) else like(x, threshold), grad)


@lowers("tanh_backward")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@lowers("sigmoid_backward")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@lowers("hardtanh")
def hardtanh(x: Value, low: Number = -1, high: Number = 1) -> Value:
    return clamp(x, low, high).to(x.dtype)


@lowers("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    below = expm1(scaled(x, input_scale))
    return where(x <= 0, scaled(below, alpha * scale), scaled(x, scale))


@lowers("elu_backward")
def elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    below = x + like(x, alpha * scale) if is_result else exp(scaled(x, input_scale))
    below = scaled(below, input_scale if is_result else input_scale * alpha * scale)
    return where(x <= 0, grad * below, scaled(grad, scale))


@lowers("softshrink_backward", "hardshrink_backward")
def shrink_backward(grad: Value, x: Value, width: Number) -> Value:
    return where(absolute(x) <= like(x, width), 0, grad)


@lowers("silu")
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@lowers("log_sigmoid_forward")
def log_sigmoid(x: Value) -> tuple[Value, Value]:
    buffer = exp(-absolute(x))
    return smaller(x, 0) - log1p(buffer), buffer


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(grad: Value, x: Value, buffer: Value) -> Value:
    return grad * sigmoid(-x)


def reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == NONE else mean(losses) if reduction == MEAN else sum_(losses)


def _per_element(grad: Value, count: int, reduction: int, factor: float = 1) -> Value:
    """The gradient of each term of a loss. It is a single number unless the terms were kept."""
    return grad * (factor / max(count, 1) if reduction == MEAN else factor)


@lowers("mse_loss")
def mse_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    a, b = promoted(x, target)
    return reduced((a - b) * (a - b), reduction)


@lowers("mse_loss_backward")
def mse_loss_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    a, b = promoted(x, target)
    return (a - b) * _per_element(grad.to(a.dtype), x.size, reduction, 2)


@lowers("smooth_l1_loss_backward")
def smooth_l1_backward(grad: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    a, b = promoted(x, target)
    slope = smaller(larger((a - b) / like(a, beta), -1), 1)
    return slope * _per_element(grad.to(a.dtype), x.size, reduction)


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    for values in (x, target):
        message = "binary_cross_entropy needs inputs and targets between 0 and 1"
        x.graph.require((values >= 0) & (values <= 1), message)
    losses = (target - 1) * larger(log1p(-x), -100) - target * larger(log(x), -100)
    return reduced(losses if weight is None else losses * weight, reduction)


@lowers("logaddexp")
def logaddexp(x: Value, y: Value) -> Value:
    a, b = promoted(x, y, floating=True)
    total = ops.where(a < b, b, a) + log1p(exp(-absolute(a - b)))
    return where(a.eq(b) & absolute(a).eq(math.inf), a, total)
