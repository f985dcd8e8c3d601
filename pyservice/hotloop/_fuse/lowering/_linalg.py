"""Products and distances."""

import math
from collections.abc import Sequence

import numpy as np

from ..graph import Value, ops
from ..graph.ops import where
from ._arithmetic import absolute, larger, power, scaled, sign, sqrt
from ._reductions import norm, sum_
from ._table import Number, is_exactly, lowers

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


def _pulls(grad: Value, gaps: Value, order: float, distances: Value) -> Value:
    """The gradient in `gaps` of their norms along the last axis."""
    grad, distances = (ops.unsqueeze(x, x.ndim) for x in (grad, distances))
    if math.isinf(order):
        slopes = absolute(gaps).eq(distances).to(gaps.dtype)
    else:
        slopes = where(gaps.eq(0) | (order == 0), 0, power(absolute(gaps) / distances, order - 1))
    return grad * sign(gaps) * slopes


@lowers("_cdist_backward")
def cdist_backward(grad: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    return sum_(_pulls(grad, _differences(a, b), order, distances), -2)


def _pairs(x: Value) -> tuple[Value, Value]:
    first, second = np.triu_indices(x.shape[0], 1)
    return x.graph.constant(first), x.graph.constant(second)


@lowers("_pdist_forward")
def pdist(x: Value, order: float = 2) -> Value:
    first, second = _pairs(x)
    return norm(ops.gather(x, first) - ops.gather(x, second), order, 1)


@lowers("_pdist_backward")
def pdist_backward(grad: Value, x: Value, order: float, distances: Value) -> Value:
    first, second = _pairs(x)
    pulls = _pulls(grad, ops.gather(x, first) - ops.gather(x, second), order, distances)
    total = ops.scatter(x.graph.full(x.shape, 0, x.dtype), first, pulls, add=True)
    return ops.scatter(total, second, -pulls, add=True)
