"""Random draws, from the program's counter. They follow torch's laws, and not its streams."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Graph, Value, ops
from ..graph.ops import apply, where
from ._arithmetic import cos, exp, floor, larger, log, log1p, sin, smaller, sqrt
from ._ordering import count_before
from ._reductions import softmax, sum_
from ._table import Number, Operand, Weak, is_exactly, like, lowers, makes, operand, promoted

Dtype = torch.dtype | None

# A try at a gamma variate fails less than 1 time in 20, so all of these fail less than 1 in 10¹⁰.
_GAMMA_TRIES = 8


@makes("rand")
def rand(graph: Graph, shape: Sequence[int], dtype: Dtype = None, **_: Any) -> Value:
    return graph.uniform(shape, dtype or torch.get_default_dtype())


@makes("randn")
def randn(graph: Graph, shape: Sequence[int], dtype: Dtype = None, **_: Any) -> Value:
    return graph.normal(shape, dtype or torch.get_default_dtype())


@lowers("rand_like")
def rand_like(x: Value, dtype: Dtype = None, **_: Any) -> Value:
    return x.graph.uniform(x.shape, dtype or x.dtype)


@lowers("randn_like")
def randn_like(x: Value, dtype: Dtype = None, **_: Any) -> Value:
    return x.graph.normal(x.shape, dtype or x.dtype)


@lowers("uniform")
def uniform(x: Value, low: Number = 0, high: Number = 1, **_: Any) -> Value:
    start, end = like(x, low), like(x, high)
    drawn = rand_like(x) * (end - start) + start
    return where(drawn < end, drawn, start)  # Rounding can reach the open end.


@lowers("normal_", "normal_functional")
def normal_like(x: Value, mean: Operand = 0, std: Operand = 1, **_: Any) -> Value:
    noise = randn_like(x)
    if is_exactly(mean, 0) and is_exactly(std, 1):
        return noise
    if not isinstance(std, int | float):
        x.graph.require(like(x, std) >= 0, "normal needs a standard deviation of at least 0")
    return noise * like(x, std) + like(x, mean)


@makes("normal")
def normal(
    graph: Graph,
    mean: Operand,
    std: Operand = 1,
    shape: Sequence[int] | None = None,
    **options: Any,
) -> Value:
    if shape is None:
        tensors = promoted(*(x for x in (mean, std) if isinstance(x, Value)))
        shape, dtype = ops.joint_shape(*(x.shape for x in tensors)), tensors[0].dtype
    else:
        dtype = options.get("dtype") or torch.get_default_dtype()
    return normal_like(graph.full(shape, 0, dtype), mean, std)


def _integers(graph: Graph, shape: Sequence[int], low: Operand, high: Operand) -> Value:
    start, end = (operand(graph, x, torch.int64) for x in (low, high))
    if isinstance(low, Value | Weak) or isinstance(high, Value | Weak):
        graph.require(start < end, "randint needs a lower bound that is less than its upper bound")
    return start + apply("remainder", apply("shift_right", graph.bits(shape), 1), end - start)


@makes("randint")
def randint(graph: Graph, *args: Any, dtype: Dtype = None, **_: Any) -> Value:
    low = args[0] if len(args) == 3 else 0
    return _integers(graph, args[-1], low, args[-2]).to(dtype or torch.int64)


@lowers("randint_like")
def randint_like(x: Value, *bounds: Operand, dtype: Dtype = None, **_: Any) -> Value:
    return _integers(x.graph, x.shape, *(0, *bounds)[-2:]).to(dtype or x.dtype)


@lowers("random")
def random(x: Value, *bounds: Number | None, **_: Any) -> Value:
    largest = {torch.bool: 1, torch.float32: 2**24, torch.float64: 2**53}.get(x.dtype)
    end = min((largest or torch.iinfo(x.dtype).max) + 1, 2**63 - 1)
    low, high = (0, *(bounds or (None,)))[-2:]
    return randint_like(x, low or 0, end if high is None else high)


@makes("randperm")
def randperm(graph: Graph, n: int, dtype: Dtype = None, **_: Any) -> Value:
    return ops.argsort(graph.bits((n,)), 0).to(dtype or torch.int64)


@lowers("bernoulli")
def bernoulli(x: Value, p: Operand | None = None, **_: Any) -> Value:
    p = x if p is None else p
    dtype = p.dtype if isinstance(p, Value) else torch.float32
    chance = operand(x.graph, p, dtype)
    if not isinstance(p, int | float):
        x.graph.require((chance >= 0) & (chance <= 1), "a probability is not between 0 and 1")
    return (x.graph.uniform(x.shape, dtype) < chance).to(x.dtype)


lowers("bernoulli_")(lambda x, p=0.5, **_: bernoulli(x, p))


@lowers("native_dropout")
def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, x.graph.full(x.shape, True, torch.bool)
    kept = x.graph.uniform(x.shape, torch.float32) >= x.graph.number(p, torch.float32)
    return x * kept.to(x.dtype) * like(x, 0 if p == 1 else 1 / (1 - p)), kept


def _open_uniform(x: Value) -> Value:
    """A draw from (0, 1), whose logarithm is finite and not zero."""
    return larger(rand_like(x), torch.finfo(x.dtype).eps / 4)


@lowers("exponential")
def exponential(x: Value, rate: Number = 1, **_: Any) -> Value:
    return -log1p(-_open_uniform(x)) / like(x, rate)


@lowers("log_normal")
def log_normal(x: Value, mean: Number = 1, std: Number = 2, **_: Any) -> Value:
    return exp(normal_like(x, mean, std))


@lowers("cauchy")
def cauchy(x: Value, median: Number = 0, sigma: Number = 1, **_: Any) -> Value:
    angle = (_open_uniform(x) - 0.5) * math.pi
    return like(x, median) + like(x, sigma) * sin(angle) / cos(angle)


@lowers("geometric")
def geometric(x: Value, p: Number, **_: Any) -> Value:
    wide = x.to(torch.float64)
    return (floor(log(_open_uniform(wide)) / log1p(-like(wide, p))) + 1).to(x.dtype)


@lowers("multinomial")
def multinomial(weights: Value, count: int, replacement: bool = False, **_: Any) -> Value:
    graph, last, classes = weights.graph, weights.ndim - 1, weights.shape[-1]
    total = sum_(weights, -1, keepdim=True)
    graph.require(
        (weights >= 0) & (total > 0) & (total < math.inf),
        "multinomial needs probabilities that are finite, at least 0, and not all 0",
    )
    if not replacement and count > 1:
        # The winners of a race whose times are exponential (Efraimidis and Spirakis 2006).
        speeds = weights / exponential(weights)
        return ops.argsort(speeds, last, descending=True, ranks=range(count))
    ends = ops.scan("cumsum", weights.to(torch.float64), last)
    drawn = graph.uniform((*weights.shape[:-1], count), torch.float64)
    found = count_before(ends, drawn * ops.narrow(ends, last, classes - 1, 1), right=True)
    return graph.bounded(smaller(found, classes - 1), classes)


def _log_gamma_variate(alpha: Value) -> Value:
    """Marsaglia and Tsang 2000. As a logarithm, since small shapes give tiny variates."""
    boosted = where(alpha < 1, alpha + 1, alpha)
    d = boosted - 1 / 3
    drawn = log(d)
    for _ in range(_GAMMA_TRIES):
        noise = randn_like(alpha)
        root = 1 + noise / sqrt(9 * d)
        v = root * root * root
        accepted = log(_open_uniform(alpha)) < noise * noise / 2 + d * (1 - v + log(v))
        drawn = where(accepted, log(d) + log(v), drawn)
    return where(alpha < 1, drawn + log(_open_uniform(alpha)) / alpha, drawn)


@lowers("_standard_gamma")
def standard_gamma(alpha: Value, generator: object = None) -> Value:
    return larger(exp(_log_gamma_variate(alpha)), torch.finfo(alpha.dtype).tiny)


@lowers("_sample_dirichlet")
def dirichlet(alpha: Value, generator: object = None) -> Value:
    limits = torch.finfo(alpha.dtype)
    shares = softmax(_log_gamma_variate(alpha), -1)
    return smaller(larger(shares, limits.tiny), 1 - limits.eps / 2)
