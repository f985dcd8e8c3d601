"""Functions that the engine lacks, from those that it has.

Those that would lose digits are worked out in float64.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ..graph import Unsupported, Value
from ..graph.ops import apply, where
from ._arithmetic import (
    absolute,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isinf,
    log,
    log1p,
    sin,
    smaller,
    sqrt,
)
from ._table import Operand, as_float, lowers, promoted

# B(2), B(4), …: the Bernoulli numbers of Stirling's series, which is used from _SHIFT upwards.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 10

Function = Callable[[Value], Value]


def _in_float64(function: Function) -> Function:
    return functools.wraps(function)(lambda x: function(x.to(torch.float64)).to(as_float(x).dtype))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.graph.full((), coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _odd(function: Function) -> Function:
    """Extend a function of positive numbers."""

    def extended(x: Value) -> Value:
        y = function(absolute(x))
        return where(x < 0, -y, y)

    return _in_float64(extended)


@lowers("atan2")
def atan2(y: Operand, x: Operand) -> Value:
    return apply("atan2", *promoted(y, x, floating=True))


def _cathetus(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _asinh(x: Value) -> Value:
    return where(x > 1e8, log(x) + math.log(2), log1p(x + x * x / (1 + sqrt(1 + x * x))))


def _acosh(x: Value) -> Value:
    return where(x > 1e8, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


lowers("exp2")(lambda x: apply("power", 2, as_float(x)))
lowers("log2")(_in_float64(lambda x: log(x) / math.log(2)))
lowers("log10")(_in_float64(lambda x: log(x) / math.log(10)))
lowers("tan")(lambda x: sin(x) / cos(x))
lowers("atan")(lambda x: apply("atan2", as_float(x), 1))
lowers("asin")(lambda x: atan2(x, _cathetus(as_float(x))))
lowers("acos")(lambda x: atan2(_cathetus(as_float(x)), x))
lowers("sinh")(_in_float64(lambda x: (expm1(x) - expm1(-x)) / 2))
lowers("cosh")(_in_float64(lambda x: (exp(x) + exp(-x)) / 2))
lowers("atanh")(lambda x: (log1p(x) - log1p(-as_float(x))) / 2)
lowers("asinh")(_odd(_asinh))
lowers("acosh")(_in_float64(_acosh))


@lowers("hypot")
def hypot(x: Value, y: Value) -> Value:
    a, b = (absolute(each) for each in promoted(x, y, floating=True))
    high, low = where(a < b, b, a), where(a < b, a, b)
    ratio = where(high.eq(0), low, low / high)
    return where(isinf(a) | isinf(b), math.inf, high * sqrt(1 + ratio * ratio))


def _erfc(x: Value) -> Value:
    """Past 2, where `1 - erf` cancels, it is Laplace's continued fraction."""
    fraction = x
    for k in range(40, 0, -1):
        fraction = x + k / 2 / fraction
    return where(x > 2, exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - erf(x))


def _erfinv(x: Value) -> Value:
    """Winitzki's approximation, refined by Halley's method."""
    logarithm, a = log1p(-x) + log1p(x), 0.147
    half = 2 / (math.pi * a) + logarithm / 2
    y = where(
        x < 1e-3, x * (math.sqrt(math.pi) / 2), sqrt(sqrt(half * half - logarithm / a) - half)
    )
    for _ in range(2):
        miss = where(x < 0.5, erf(y) - x, (1 - x) - _erfc(y))
        step = miss * exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return where(x.eq(1), math.inf, y)


lowers("erfc")(_in_float64(_erfc))
lowers("erfinv")(_odd(_erfinv))


def _reflected(x: Value) -> tuple[Value, Value, Value]:
    """`x` or `1 - x`, whichever is positive; π times `x`'s fraction; and where the poles are."""
    return where(x < 0, 1 - x, x), (x - apply("round", x)) * math.pi, (x <= 0) & floor(x).eq(x)


@lowers("lgamma")
@_in_float64
def lgamma(x: Value) -> Value:
    z, angle, is_pole = _reflected(x)
    small, far = smaller(z, _SHIFT), where(z < _SHIFT, z + _SHIFT, z)
    rising = functools.reduce(Value.__mul__, (small + k for k in range(_SHIFT)))
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    y = (far - 0.5) * log(far) - far + _polynomial(1 / (far * far), terms) / far
    y = y + math.log(2 * math.pi) / 2 - where(z < _SHIFT, log(rising), 0)
    y = where(x < 0, log(math.pi / absolute(sin(angle))) - y, where(z.eq(1) | z.eq(2), 0, y))
    return where(is_pole | isinf(x), math.inf, y)


@lowers("digamma")
@_in_float64
def digamma(x: Value) -> Value:
    z, angle, is_pole = _reflected(x)
    far = z + _SHIFT
    terms = [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    y = log(far) - 0.5 / far - _polynomial(1 / (far * far), terms)
    y = functools.reduce(Value.__sub__, (1 / (z + k) for k in range(_SHIFT)), y)
    return where(x < 0, where(is_pole, math.nan, y - math.pi * cos(angle) / sin(angle)), y)


@_in_float64
def _trigamma(x: Value) -> Value:
    z, angle, _ = _reflected(x)
    far = z + _SHIFT
    y = (_polynomial(1 / (far * far), (1, *_BERNOULLI)) + 0.5 / far) / far
    y = functools.reduce(Value.__add__, (1 / ((z + k) * (z + k)) for k in range(_SHIFT)), y)
    return where(x < 0, math.pi**2 / (sin(angle) * sin(angle)) - y, y)


@lowers("polygamma")
def polygamma(n: int | Value, x: Value | int) -> Value:
    if isinstance(n, Value):  # The in-place form takes them the other way round.
        n, x = x, n
    if not isinstance(x, Value) or n not in (0, 1):
        raise Unsupported("polygamma can be compiled only for orders 0 and 1.")
    return _trigamma(x) if n else digamma(x)
