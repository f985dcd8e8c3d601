"""Elementwise arithmetic, comparisons and selections."""

import math
from collections.abc import Callable

import torch

from ..graph import Value, ops
from ..graph.ops import Term, apply, where
from ._table import Number, Operand, as_float, is_exactly, like, lowers, promoted, result_type


def scaled(x: Value, alpha: Number) -> Value:
    return x if is_exactly(alpha, 1) else mul(x, like(x, alpha))


@lowers("add")
def add(x: Operand, y: Operand, alpha: Number = 1) -> Value:
    a, b = promoted(x, y)
    return a | scaled(b, alpha) if a.dtype == torch.bool else a + scaled(b, alpha)


@lowers("sub")
def sub(x: Operand, y: Operand, alpha: Number = 1) -> Value:
    a, b = promoted(x, y)
    return a - scaled(b, alpha)


@lowers("rsub")
def rsub(x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return sub(y, x, alpha)


@lowers("mul")
def mul(x: Operand, y: Operand) -> Value:
    a, b = promoted(x, y)
    return a & b if a.dtype == torch.bool else a * b


@lowers("floor")
def floor(x: Value) -> Value:
    return apply("floor", x) if x.is_float else x


@lowers("ceil")
def ceil(x: Value) -> Value:
    return -floor(-x)


@lowers("trunc")
def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))


@lowers("round")
def round_(x: Value, decimals: int = 0) -> Value:
    if not x.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


def _divisible(x: Operand, y: Operand) -> list[Value]:
    a, b = promoted(x, y)
    if not a.is_float and a.size and (not isinstance(y, int) or y == 0):
        a.graph.require(b.ne(0), "an integer is divided by zero")
    return [a, b]


def _truncated_rest(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and where its sign is not the divisor's."""
    # Floor division needs the quotient too, and a second division would double its time.
    rest = apply("fmod", a, b) if a.is_float else a - apply("quotient", a, b) * b
    return rest, rest.ne(0) & (rest < 0).ne(b < 0)


@lowers("fmod")
def fmod(x: Operand, y: Operand) -> Value:
    return _truncated_rest(*_divisible(x, y))[0]


@lowers("remainder")
def remainder(x: Operand, y: Operand) -> Value:
    a, b = _divisible(x, y)
    rest, crosses = _truncated_rest(a, b)
    return where(crosses, rest + b, rest)


@lowers("floor_divide")
def floor_divide(x: Operand, y: Operand) -> Value:
    a, b = _divisible(x, y)
    rest, crosses = _truncated_rest(a, b)
    if not a.is_float:
        return apply("quotient", a, b) - crosses.to(a.dtype)
    return where(b.eq(0), a / b, apply("round", (a - rest) / b - crosses.to(a.dtype)))


@lowers("div", "true_divide")
def div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    a, b = _divisible(x, y) if rounding_mode else promoted(x, y, floating=True)
    if not a.is_float:
        return apply("quotient", a, b)
    return trunc(a / b) if rounding_mode else a / b


@lowers("addcmul")
def addcmul(x: Value, y: Value, z: Value, value: Number = 1) -> Value:
    a, b, c = promoted(x, y, z)
    return a + scaled(b, value) * c


@lowers("addcdiv")
def addcdiv(x: Value, y: Value, z: Value, value: Number = 1) -> Value:
    a, b, c = promoted(x, y, z, floating=True)
    return a + scaled(b, value) / c


@lowers("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    a, b, w = promoted(start, end, weight)
    # Counting from the nearer end makes both ends exact.
    near = absolute(w) < 0.5
    if isinstance(weight, int | float):
        return a + w * (b - a) if abs(weight) < 0.5 else b + (w - 1) * (b - a)
    return where(near, a, b) + where(near, w, w - 1) * (b - a)


def _whole_power(x: Value, n: int) -> Value:
    if n <= 1:
        return x if n else x.graph.full(x.shape, 1, x.dtype)
    half = _whole_power(x, n // 2)
    return half * half * x if n % 2 else half * half


_LOW_BITS = 6


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. Exponents are nearly always small, so their high bits are seldom looked at."""
    result, square = base.graph.full((), 1, base.dtype), base
    for bit in range(8 * base.dtype.itemsize - 1):
        if bit == _LOW_BITS:
            low = result
        result = where((exponent & 1 << bit).ne(0), result * square, result)
        square = square * square
    if result.size:
        is_large = ops.reduce("maximum", ops.flatten(exponent), [0]) >= 1 << _LOW_BITS
        result = ops.when(is_large, result, low)
    inverse = where(absolute(base).eq(1), where((exponent & 1).ne(0), base, 1), 0)
    return where(exponent < 0, inverse, result)


@lowers("pow")
def power(x: Operand, y: Operand) -> Value:
    if isinstance(x, Value) and isinstance(y, int | float):
        base = x.to(result_type(x, y))
        if y in (0, 1, 2, 3, 4) or not base.is_float:
            return _whole_power(base, int(y))
        if y in (-1, -2, -3):
            return 1 / _whole_power(base, -int(y))
        if y in (0.5, -0.5):
            return sqrt(base) if y > 0 else 1 / sqrt(base)
    a, b = promoted(x, y)
    return apply("power", a, b) if a.is_float else _integer_power(a, b)


def _unary(op: str) -> Callable[[Value], Value]:
    return lowers(op)(lambda x: apply(op, as_float(x)))


sqrt, exp, expm1, log, log1p = map(_unary, ("sqrt", "exp", "expm1", "log", "log1p"))
tanh, sigmoid, sin, cos, erf = map(_unary, ("tanh", "sigmoid", "sin", "cos", "erf"))
lowers("neg")(lambda x: -x)
lowers("reciprocal")(lambda x: 1 / as_float(x))
lowers("rsqrt")(lambda x: 1 / sqrt(x))
lowers("frac")(lambda x: x - trunc(x))


@lowers("abs")
def absolute(x: Value) -> Value:
    # Subtracting from zero, unlike negating, leaves no -0.
    return where(x <= 0, 0 - x, x)


@lowers("sign", "sgn")
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@lowers("signbit")
def signbit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0) if x.is_float else x.to(torch.int64) < 0


def _comparison(name: str, compare: Callable[[Value, Value], Value]) -> None:
    @lowers(name)
    def rule(x: Operand, y: Operand) -> Value:
        a, b = promoted(x, y)
        return compare(*(x.to(torch.int32) if x.dtype == torch.bool else x for x in (a, b)))


_comparison("eq", Value.eq)
_comparison("ne", Value.ne)
_comparison("lt", Value.__lt__)
_comparison("le", Value.__le__)
_comparison("gt", Value.__gt__)
_comparison("ge", Value.__ge__)


def _bitwise(op: str) -> None:
    lowers(f"bitwise_{op}")(lambda x, y: apply(op, *promoted(x, y)))
    lowers(f"logical_{op}")(lambda x, y: apply(op, x.to(torch.bool), y.to(torch.bool)))


for _op in ("and", "or", "xor"):
    _bitwise(_op)
lowers("bitwise_not")(lambda x: ~x)
lowers("logical_not")(lambda x: ~x.to(torch.bool))


@lowers("bitwise_right_shift", "__rshift__")
def right_shift(x: Operand, y: Operand) -> Value:
    a, b = promoted(x, y)
    # The graph's shift brings in zeros, so a negative number is inverted before and after.
    sign = -(a < 0).to(a.dtype)
    return apply("xor", apply("shift_right", apply("xor", a, sign), b), sign)


@lowers("bitwise_left_shift", "__lshift__")
def left_shift(x: Operand, y: Operand) -> Value:
    a, b = promoted(x, y)
    bits = 8 * a.dtype.itemsize
    return a * apply("shift_right", -(1 << bits - 1), bits - 1 - b)


@lowers("isnan")
def isnan(x: Value) -> Value:
    return x.ne(x)


@lowers("isinf")
def isinf(x: Value) -> Value:
    return x.eq(math.inf) | x.eq(-math.inf) if x.is_float else x.ne(x)


def larger(a: Value, b: Term) -> Value:
    """The maximum, or NaN if `a` is."""
    return where(a < b, b, a)


def smaller(a: Value, b: Term) -> Value:
    return where(a > b, b, a)


def _extreme(x: Operand, y: Operand, pick: Callable[[Value, Value], Value]) -> Value:
    a, b = promoted(x, y)
    if a.dtype == torch.bool:
        return pick(a.to(torch.int32), b.to(torch.int32)).ne(0)
    may_be_nan = a.is_float and (not isinstance(y, int | float) or math.isnan(y))
    return where(isnan(b), b, pick(a, b)) if may_be_nan else pick(a, b)


@lowers("maximum", "clamp_min")
def maximum(x: Operand, y: Operand) -> Value:
    return _extreme(x, y, larger)


@lowers("minimum", "clamp_max")
def minimum(x: Operand, y: Operand) -> Value:
    return _extreme(x, y, smaller)


@lowers("fmax")
def fmax(x: Value, y: Value) -> Value:
    a, b = promoted(x, y)
    return where(isnan(a), b, where(isnan(b), a, maximum(a, b)))


@lowers("fmin")
def fmin(x: Value, y: Value) -> Value:
    a, b = promoted(x, y)
    return where(isnan(a), b, where(isnan(b), a, minimum(a, b)))


@lowers("clamp")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@lowers("where")
def select(condition: Value, yes: Operand, no: Operand) -> Value:
    dtype = result_type(yes, no)
    zero = condition.graph.full((), 0, dtype)
    return where(condition.to(torch.bool), like(zero, yes), like(zero, no))


@lowers("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return ops.where(mask, like(x, value), x)
