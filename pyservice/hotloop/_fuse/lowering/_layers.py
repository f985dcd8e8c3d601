"""Normalisation, attention and the negative log-likelihood."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..graph import Value, ops
from ..graph.ops import where
from ._activations import MEAN, NONE
from ._arithmetic import exp, isinf, log, sqrt
from ._indexing import checked, take_along
from ._linalg import product
from ._reductions import amax, logsumexp, mean, moments, safe_softmax, softmax_backward, sum_
from ._table import Dims, like, lowers

Maybe = Value | None


def _moments(x: Value, axes: Dims, eps: float) -> tuple[Value, Value]:
    """The mean and the reciprocal of the standard deviation."""
    variance, centre = moments(x, axes, 0, keepdim=True)
    return centre, 1 / sqrt(variance + like(x, eps))


def _affine(x: Value, weight: Maybe, bias: Maybe) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_moments(grad: Value, normalised: Value, scale: Value, axes: Dims) -> Value:
    """The gradient in `x` of `(x - mean) * scale`, given that in the result."""
    return (
        grad - mean(grad, axes, True) - normalised * mean(grad * normalised, axes, True)
    ) * scale


def _wanted(mask: Sequence[bool], *grads: Value) -> tuple[Maybe, ...]:
    return tuple(grad if wanted else None for wanted, grad in zip(mask, grads, strict=True))


@lowers("native_layer_norm")
def layer_norm(
    x: Value, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Value, Value, Value]:
    centre, scale = _moments(x, range(-len(shape), 0), eps)
    return _affine((x - centre) * scale, weight, bias), centre, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    scale: Value,
    weight: Maybe,
    bias: Maybe,
    mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    normalised, outer = (x - centre) * scale, range(x.ndim - len(shape))
    dx = _through_moments(_affine(grad, weight, None), normalised, scale, range(-len(shape), 0))
    sums = (ops.reshape(ops.reduce("sum", y, outer), shape) for y in (grad * normalised, grad))
    return _wanted(mask, dx, *sums)


def _per_channel(x: Value, vector: Value) -> Value:
    return ops.reshape(vector.to(x.dtype), (vector.size, *(1,) * (x.ndim - 2)))


def _batch_axes(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


@lowers("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> tuple[Value, Value, Value]:
    *running, training, _, eps = rest
    if training:
        centre, scale = _moments(x, _batch_axes(x), eps)
        saved = ops.flatten(centre), ops.flatten(scale)
    else:
        centre, variance = (_per_channel(x, vector) for vector in running)
        scale, saved = 1 / sqrt(variance + like(x, eps)), (x.graph.full((0,), 0, x.dtype),) * 2
    weight, bias = (None if v is None else _per_channel(x, v) for v in (weight, bias))
    return _affine((x - centre) * scale, weight, bias), *saved


def running_statistics(arguments: Mapping[str, Any]) -> dict[str, Value]:
    """What a batch norm writes to its arguments. Its schema may not say that it does."""
    if not arguments.get("training"):
        return {}
    x = arguments["input"]
    fresh = zip(("running_var", "running_mean"), moments(x, _batch_axes(x)), strict=True)
    share = like(x, arguments["momentum"])
    return {
        name: (share * new + (1 - share) * old.to(x.dtype)).to(old.dtype)
        for name, new in fresh
        if (old := arguments.get(name)) is not None
    }


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Maybe,
    running_mean: Value,
    running_var: Value,
    centre: Value,
    scale: Value,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> tuple[Maybe, ...]:
    if not training:
        centre, scale = running_mean, 1 / sqrt(running_var + like(running_var, eps))
    centre, scale, axes = _per_channel(x, centre), _per_channel(x, scale), _batch_axes(x)
    normalised = (x - centre) * scale
    scale = scale if weight is None else scale * _per_channel(x, weight)
    dx = _through_moments(grad, normalised, scale, axes) if training else grad * scale
    return _wanted(mask, dx, sum_(grad * normalised, axes), sum_(grad, axes))


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Value, direction: Value, length: Value, norms: Value, dim: int
) -> tuple[Value, Value]:
    others = [axis for axis in range(grad.ndim) if axis != dim]
    along = ops.reduce("sum", grad * direction, others) / norms
    return length / norms * (grad - direction * along / norms), along


def _for_each_head(x: Value, q: Value) -> Value:
    """Keys or values, repeated where several of the queries' heads share one."""
    batch, groups, *rest = x.shape
    repeated = ops.broadcast(ops.unsqueeze(x, 2), (batch, groups, q.shape[1] // groups, *rest))
    return ops.reshape(repeated, (batch, q.shape[1], *rest))


def _for_each_group(grad: Value, x: Value) -> Value:
    """The gradient in `x`, given that in `_for_each_head` of it."""
    groups = x.shape[1]
    return sum_(ops.reshape(grad, ops.replaced(grad.shape, 1, groups, grad.shape[1] // groups)), 2)


def _scores(q: Value, k: Value, causal: bool, mask: Maybe, scale: float | None) -> Value:
    scores = product(q, ops.transposed(_for_each_head(k, q))) * _attention_scale(q, scale)
    if causal:
        seen = ops.positions(q, scores.shape, 3) <= ops.positions(q, scores.shape, 2)
        scores = where(seen, scores, -math.inf)
    return scores if mask is None else scores + mask.to(q.dtype)


def _attention_scale(q: Value, scale: float | None) -> Value:
    """One value in the forward and the backward pass, so that they share the softmax."""
    with q.graph.fixed_numbers():
        return like(q, q.shape[-1] ** -0.5 if scale is None else scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    scores = _scores(q, k, causal, attn_mask, scale)
    totals = logsumexp(scores, -1)
    mixed = product(safe_softmax(scores, -1), _for_each_head(v, q))
    return mixed, where(isinf(totals), 0, totals)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    totals: Value,
    dropout: float,
    causal: bool,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    weights = safe_softmax(_scores(q, k, causal, attn_mask, scale), -1)
    scores = softmax_backward(product(grad, ops.transposed(_for_each_head(v, q))), weights, -1)
    scores = scores * _attention_scale(q, scale)
    dk, dv = product(ops.transposed(scores), q), product(ops.transposed(weights), grad)
    return product(scores, _for_each_head(k, q)), _for_each_group(dk, k), _for_each_group(dv, v)


def _targets(x: Value, target: Value, weight: Maybe, ignored: int) -> tuple[int, Value, Value]:
    """The axis of classes, and each target's class and weight with that axis kept."""
    axis = min(x.ndim - 1, 1)
    target = ops.reshape(target, ops.replaced(x.shape, axis, 1))
    counts = target.ne(ignored)
    classes = checked(where(counts, target, 0), x.shape[axis])
    return (
        axis,
        classes,
        counts.to(x.dtype) if weight is None else where(counts, ops.gather(weight, classes), 0),
    )


def _log_probabilities(x: Value, axis: int, classes: Value) -> Value:
    """`x` at `classes`. Of a log-softmax, only those are worked out, and in the same steps."""
    if x.op != "log_softmax" or x.attrs != (axis,):
        return take_along(x, axis, classes)
    logits = x.args[0]
    peak = amax(logits, axis, keepdim=True)
    total = sum_(exp(logits - peak), axis, keepdim=True)
    return take_along(logits, axis, classes) - peak - log(total)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Value, target: Value, weight: Maybe, reduction: int, ignored: int
) -> tuple[Value, Value]:
    axis, classes, weights = _targets(x, target, weight, ignored)
    counts = ops.reshape(target, classes.shape).ne(ignored)
    losses = where(counts, -_log_probabilities(x, axis, classes) * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return ops.reshape(losses, target.shape), x.graph.full((), 0, x.dtype)
    return sum_(losses) / sum_(weights) if reduction == MEAN else sum_(losses), sum_(weights)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Maybe, reduction: int, ignored: int, total: Value
) -> Value:
    axis, classes, weights = _targets(x, target, weight, ignored)
    grad = ops.reshape(grad, classes.shape) if reduction == NONE else grad
    target = ops.reshape(target.to(torch.int64), classes.shape)
    # Narrow integers fill a vector as the floats do. The forward pass has checked their range.
    kind = torch.int32 if x.shape[axis] < 2**31 else torch.int64
    wanted = where(target.eq(ignored), -1, classes).to(kind)
    hits = wanted.eq(ops.positions(x, x.shape, axis).to(kind))
    return where(hits, -weights * (grad / total if reduction == MEAN else grad), 0)
