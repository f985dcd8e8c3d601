"""Sums, extremes, norms and what is built from them."""

import math
from typing import Any

import torch

from ..graph import Value, ops
from ..graph.ops import where
from ._arithmetic import absolute, exp, isinf, isnan, log, power, sqrt
from ._table import Dims, as_float, at_least_1d, axes_of, axis_of, like, lowers, without

Dtype = torch.dtype | None


def _reduce(op: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    axes = axes_of(x, dim)
    return without(ops.reduce(op, x, axes), axes, keepdim)


def _count(x: Value, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _widened(x: Value, dtype: Dtype) -> Value:
    return x.to(dtype or (x.dtype if x.is_float else torch.int64))


@lowers("sum")
def sum_(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Value:
    return _reduce("sum", _widened(x, dtype), dim, keepdim)


@lowers("prod")
def prod(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Value:
    return _reduce("prod", _widened(x, dtype), dim, keepdim)


@lowers("mean")
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Value:
    return sum_(x, dim, keepdim, dtype) / _count(x, dim)


@lowers("amax")
def amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _reduce("maximum", x, dim, keepdim)


@lowers("amin")
def amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _reduce("minimum", x, dim, keepdim)


@lowers("aminmax")
def aminmax(x: Value, dim: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@lowers("any", "_is_any_true")
def any_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool) if dim in ([], ()) else amax(x.to(torch.bool), dim, keepdim)


@lowers("all", "_is_all_true")
def all_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool) if dim in ([], ()) else amin(x.to(torch.bool), dim, keepdim)


def _first_extreme(op: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    """The first position of the extreme, which is the first NaN if there is one."""
    if dim is None:
        found = _first_extreme(op, ops.flatten(x), 0, False)
        return ops.reshape(found, (1,) * x.ndim) if keepdim else found
    if x.ndim == 0:
        return x.graph.full((), 0, torch.int64)
    axis = axis_of(x, dim)
    hits = x.eq(ops.reduce(op, x, [axis]))
    hits = hits | isnan(x) if x.is_float else hits
    places = where(hits, ops.positions(x, x.shape, axis).to(torch.int32), x.shape[axis] - 1)
    found = ops.reduce("minimum", places, [axis]).to(torch.int64)
    return without(x.graph.bounded(found, x.shape[axis]), [axis], keepdim)


@lowers("argmax")
def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _first_extreme("maximum", x, dim, keepdim)


@lowers("argmin")
def argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _first_extreme("minimum", x, dim, keepdim)


@lowers("max")
def max_(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return amax(x) if dim is None else (amax(x, dim, keepdim), argmax(x, dim, keepdim))


@lowers("min")
def min_(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return amin(x) if dim is None else (amin(x, dim, keepdim), argmin(x, dim, keepdim))


def moments(
    x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    """The variance and the mean, both in `x`'s own dtype."""
    centred = x - mean(x, dim, keepdim=True)
    freedom = max(_count(x, dim) - (1 if correction is None else correction), 0)
    return sum_(centred * centred, dim, keepdim) / freedom, mean(x, dim, keepdim)


# torch works these two out in float64, so the squares neither overflow nor vanish.
@lowers("var_mean")
def var_mean(x: Value, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, centre = moments(x.to(torch.float64), *args, **kwargs)
    return variance.to(x.dtype), centre.to(x.dtype)


@lowers("std_mean")
def std_mean(x: Value, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, centre = moments(x.to(torch.float64), *args, **kwargs)
    return sqrt(variance).to(x.dtype), centre.to(x.dtype)


lowers("var")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers("std")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@lowers("linalg_vector_norm", "norm")
def norm(
    x: Value, order: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Value:
    x = x.to(dtype or x.dtype)
    if order is None or order == 2:
        return sqrt(sum_(x * x, dim, keepdim))
    if order == 0:
        return sum_(x.ne(0), dim, keepdim, x.dtype)
    if math.isinf(order):
        return (amax if order > 0 else amin)(absolute(x), dim, keepdim)
    return power(sum_(power(absolute(x), order), dim, keepdim), 1 / order)


@lowers("linalg__powsum", "powsum")
def powsum(
    x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Value:
    return sum_(power(absolute(x.to(dtype or x.dtype)), order), dim, keepdim)


@lowers("logsumexp")
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x = as_float(x)
    peak = amax(x, dim, keepdim=True)
    peak = where(isinf(peak), 0, peak)
    return without(log(sum_(exp(x - peak), dim, keepdim=True)) + peak, axes_of(x, dim), keepdim)


@lowers("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ops.softmax(x, axis_of(x, dim))


@lowers("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: Dtype = None) -> Value:
    """A row that is masked throughout gives zeros."""
    x = x.to(dtype or x.dtype)
    return where(amax(x, dim, keepdim=True).eq(-math.inf), 0, softmax(x, dim))


@lowers("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ops.softmax(x, axis_of(x, dim), log=True)


@lowers("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, dim: int, dtype: Dtype = None) -> Value:
    return y * (grad - sum_(grad * y, dim, keepdim=True))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, y: Value, dim: int, dtype: Dtype = None) -> Value:
    # A softmax of the same logits shares its exponentials with the forward pass.
    shares = y.op == "log_softmax" and y.attrs == (axis_of(y, dim),)
    return grad - (softmax(y.args[0], dim) if shares else exp(y)) * sum_(grad, dim, keepdim=True)


def _scan(op: str, x: Value, dim: int, dtype: Dtype) -> Value:
    return ops.reshape(ops.scan(op, at_least_1d(_widened(x, dtype)), axis_of(x, dim)), x.shape)


@lowers("cumsum")
def cumsum(x: Value, dim: int, dtype: Dtype = None) -> Value:
    return _scan("cumsum", x, dim, dtype)


@lowers("cumprod")
def cumprod(x: Value, dim: int, dtype: Dtype = None) -> Value:
    return _scan("cumprod", x, dim, dtype)


@lowers("renorm")
def renorm(x: Value, order: float, dim: int, limit: float) -> Value:
    others = [axis for axis in range(x.ndim) if axis != axis_of(x, dim)]
    length, most = norm(x, order, others, keepdim=True), like(x, limit)
    return x * where(length > most, most / (length + 1e-7), 1)
