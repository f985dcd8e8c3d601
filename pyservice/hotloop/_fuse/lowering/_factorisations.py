"""Small factorisations and solvers, unrolled a row at a time."""

import torch

from ..graph import Unsupported, Value, ops
from ..graph.ops import where
from ._arithmetic import absolute, log, sign, sqrt
from ._factories import eye
from ._reductions import argmax, prod, sum_
from ._table import lowers
from ._views import diagonal, select, tril

MAX_SIDE = 64


def _side(a: Value) -> int:
    if a.shape[-1] > MAX_SIDE:
        raise Unsupported(
            f"A matrix of side {a.shape[-1]} is past the limit of {MAX_SIDE} for factorising and "
            "solving. For a diagonal covariance, use Independent(Normal(mean, std), 1)."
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


def _swapped(x: Value, i: int, other: Value) -> Value:
    """Each matrix with row `i` and row `other` exchanged."""
    axis, rows = x.ndim - 2, ops.positions(x, x.shape, x.ndim - 2)
    is_other = rows.eq(ops.reshape(other, (*other.shape, 1, 1)))
    found = ops.reduce("sum", where(is_other, x, 0), [axis])
    return where(rows.eq(i), found, where(is_other, ops.narrow(x, axis, i, 1), x))


@lowers("linalg_lu_factor_ex")
def lu_factor(a: Value, pivot: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    """As LAPACK's getrf: both factors in one matrix, and row swaps that count from 1."""
    if a.shape[-2] != _side(a) or a.size == 0:
        raise Unsupported("Only a square matrix with elements can be factorised.")
    last, swaps, info = a.ndim - 1, [], a.graph.full((*a.shape[:-2], 1, 1), 0, torch.int32)
    rows, columns = (ops.positions(a, a.shape, axis) for axis in (last - 1, last))
    for i in range(_side(a)):
        swaps.append(argmax(where(rows >= i, absolute(ops.narrow(a, last, i, 1)), -1), -2))
        a = _swapped(a, i, select(swaps[-1], -1, 0))
        column, row = ops.narrow(a, last, i, 1), ops.narrow(a, last - 1, i, 1)
        corner = ops.narrow(row, last, i, 1)
        info = where(info.eq(0) & corner.eq(0), i + 1, info)
        factors = where(corner.eq(0), column, column / corner)
        below = where(columns > i, a - factors * row, factors)
        a = where((rows > i) & (columns >= i), below, a)
    info = ops.reshape(info, a.shape[:-2])
    if check_errors:
        check_info(info, "linalg.lu_factor_ex")
    return a, (ops.concatenate(swaps, last - 1) + 1).to(torch.int32), info


# This is no rule for linalg_lu_solve. torch's backward passes call that with the factors of either
# the matrix or its transpose, according to its strides, and values have none.
def _lu_solve(lu: Value, swaps: Value, b: Value) -> Value:
    b = ops.broadcast(b, (*ops.joint_shape(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for i in range(_side(lu)):
        b = _swapped(b, i, select(swaps, -1, i).to(torch.int64) - 1)
    return solve_triangular(lu, solve_triangular(lu, b, False, unitriangular=True), upper=True)


@lowers("_linalg_solve_ex")
def solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    if not left:
        x, *rest = solve(ops.transposed(a), ops.transposed(b), True, check_errors)
        return ops.transposed(x), *rest
    lu, swaps, info = lu_factor(a, check_errors=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(lu, swaps, ops.unsqueeze(b, b.ndim) if is_vector else b)
    return select(x, -1, 0) if is_vector else x, lu, swaps, info


@lowers("linalg_inv_ex")
def inverse(a: Value, check_errors: bool = False) -> tuple[Value, Value]:
    lu, swaps, info = lu_factor(a, check_errors=check_errors)
    return _lu_solve(lu, swaps, eye(a.graph, _side(a), dtype=a.dtype)), info


@lowers("_linalg_slogdet")
def slogdet(a: Value) -> tuple[Value, ...]:
    lu, swaps, _ = lu_factor(a)
    pivots, stays = diagonal(lu, 0, -2, -1), swaps.to(torch.int64).eq(a.graph.iota(_side(a)) + 1)
    signs = where(stays, sign(pivots), -sign(pivots))
    return prod(signs, -1), sum_(log(absolute(pivots)), -1), lu, swaps
