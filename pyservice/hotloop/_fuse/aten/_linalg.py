"""Products, distances, and the triangular algebra of a multivariate normal."""

import math
from collections.abc import Sequence

import torch

from ..graph import Unsupported, Value, ops
from ..graph.ops import where
from ._arithmetic import absolute, larger, power, scaled, sign, sqrt
from ._reductions import norm, sum_
from ._table import Number, is_exactly, lowers
from ._views import tril

# Factorisations are unrolled a row at a time.
MAX_TRIANGLE = 64

lowers("mm", "bmm")(ops.matmul)


def product(a: Value, b: Value) -> Value:
    """Matrices in the last two axes, with the others broadcast."""
    batch = ops.joint_shape(a.shape[:-2], b.shape[:-2])
    a, b = (
        ops.reshape(ops.broadcast(x, (*batch, *x.shape[-2:])), (math.prod(batch), *x.shape[-2:]))
        for x in (a, b)
    )
    return ops.reshape(ops.matmul(a, b), (*batch, a.shape[1], b.shape[2]))


@lowers("mv")
def mv(a: Value, x: Value) -> Value:
    return ops.flatten(ops.matmul(a, ops.unsqueeze(x, 1)))


@lowers("dot", "vdot")
def dot(x: Value, y: Value) -> Value:
    return sum_(x * y, dtype=x.dtype)


def _plus(start: Value, result: Value, beta: Number, alpha: Number) -> Value:
    # With a beta of 0, torch ignores even NaN in the start.
    result = scaled(result, alpha)
    return result if is_exactly(beta, 0) else result + scaled(start, beta)


@lowers("addmm", "baddbmm")
def addmm(start: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus(start, ops.matmul(a, b), beta, alpha)


@lowers("addmv")
def addmv(start: Value, a: Value, x: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus(start, mv(a, x), beta, alpha)


@lowers("addbmm")
def addbmm(start: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus(start, sum_(ops.matmul(a, b), 0, dtype=a.dtype), beta, alpha)


@lowers("_trilinear")
def trilinear(
    a: Value,
    b: Value,
    c: Value,
    expand_a: Sequence[int],
    expand_b: Sequence[int],
    expand_c: Sequence[int],
    dims: Sequence[int],
    unroll_dim: int = 1,
) -> Value:
    def spread(x: Value, axes: Sequence[int]) -> Value:
        for axis in sorted(axes):
            x = ops.unsqueeze(x, axis)
        return x

    total = spread(a, expand_a) * spread(b, expand_b) * spread(c, expand_c)
    return sum_(total, dims) if dims else total


def _differences(a: Value, b: Value) -> Value:
    return ops.unsqueeze(a, a.ndim - 1) - ops.unsqueeze(b, b.ndim - 2)


@lowers("_cdist_forward")
def cdist(a: Value, b: Value, order: float, mode: int | None = None) -> Value:
    return norm(_differences(a, b), order, -1)


@lowers("_euclidean_dist")
def euclidean_dist(a: Value, b: Value) -> Value:
    squares = sum_(a * a, -1, keepdim=True) + ops.transposed(sum_(b * b, -1, keepdim=True))
    return sqrt(larger(squares - 2 * product(a, ops.transposed(b)), 0))


@lowers("_cdist_backward")
def cdist_backward(grad: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    if grad.size == 0:
        return a.graph.full((*grad.shape[:-1], a.shape[-1]), 0, a.dtype)
    gaps, distances = _differences(a, b), ops.unsqueeze(distances, distances.ndim)
    if math.isinf(order):
        slopes = absolute(gaps).eq(distances).to(a.dtype)
    else:
        slopes = where(gaps.eq(0) | (order == 0), 0, power(absolute(gaps) / distances, order - 1))
    return sum_(ops.unsqueeze(grad, grad.ndim) * sign(gaps) * slopes, -2)


def _side(a: Value) -> int:
    if a.shape[-1] > MAX_TRIANGLE:
        raise Unsupported(
            f"A triangular matrix of side {a.shape[-1]} is past the limit of {MAX_TRIANGLE}. For a "
            "diagonal covariance, use Independent(Normal(mean, std), 1)."
        )
    return a.shape[-1]


@lowers("linalg_cholesky_ex")
def cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    rest, last, columns = ops.transposed(a) if upper else a, a.ndim - 1, []
    info = a.graph.full((*a.shape[:-2], 1, 1), 0, torch.int32)
    for j in range(_side(a)):
        column = ops.narrow(rest, last, j, 1)
        pivot = ops.narrow(column, last - 1, j, 1)
        info = where(info.eq(0) & ~(pivot > 0), j + 1, info)
        columns.append(column / sqrt(pivot))
        rest = rest - columns[-1] * ops.transposed(columns[-1])
    factor, info = tril(ops.concatenate(columns or [a], last)), ops.reshape(info, a.shape[:-2])
    if check_errors:
        check_info(info, "linalg.cholesky_ex")
    return ops.transposed(factor) if upper else factor, info


@lowers("_linalg_check_errors")
def check_info(info: Value, name: str, is_matrix: bool = False) -> None:
    info.graph.require(info.eq(0), f"{name} got a matrix that it can't factorise")


@lowers("linalg_solve_triangular")
def solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not left:
        a, b = ops.transposed(a), ops.transposed(b)
        return ops.transposed(solve_triangular(a, b, not upper, True, unitriangular))
    side, rows = _side(a), {}
    b = ops.broadcast(b, (*ops.joint_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for i in reversed(range(side)) if upper else range(side):
        column, row = ops.narrow(a, a.ndim - 1, i, 1), ops.narrow(b, b.ndim - 2, i, 1)
        rows[i] = row if unitriangular else row / ops.narrow(column, a.ndim - 2, i, 1)
        b = b - column * rows[i]
    return ops.concatenate([rows[i] for i in range(side)] or [b], b.ndim - 2)
