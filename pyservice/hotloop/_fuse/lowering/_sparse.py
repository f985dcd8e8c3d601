"""The operations that carry an embedding's sparse gradient to its optimiser."""

from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Sparse, Unsupported, Value, ops
from . import _arithmetic
from ._table import SPARSE_RULES, Number, Operand, like, lowers


@lowers("_sparse_coo_tensor_with_dims_and_tensors")
def sparse_tensor(
    sparse_dim: int, dense_dim: int, shape: Sequence[int], ids: Value, rows: Value, **_: Any
) -> Sparse:
    if sparse_dim != 1:
        raise Unsupported("Only an embedding's gradient can be sparse. Use a dense tensor here.")
    return Sparse(tuple(shape), ops.flatten(ids), rows)


def _with_rows(x: Sparse, rows: Value) -> Sparse:
    return Sparse(x.shape, x.ids, rows)


@lowers("clone", "detach", "alias", "_to_copy", table=SPARSE_RULES)
def identity(x: Sparse, dtype: torch.dtype | None = None, **_: Any) -> Sparse:
    return _with_rows(x, x.rows.to(dtype or x.rows.dtype))


lowers("_indices", table=SPARSE_RULES)(lambda x: ops.unsqueeze(x.ids, 0))
lowers("_values", table=SPARSE_RULES)(lambda x: x.rows)
lowers("_to_dense", "to_dense", table=SPARSE_RULES)(lambda x, *_, **__: x.dense())
lowers("neg", table=SPARSE_RULES)(lambda x: _with_rows(x, -x.rows))
lowers("copy", table=SPARSE_RULES)(
    lambda x, new, *_: new if isinstance(x, Sparse) else new.dense().to(x.dtype)
)


@lowers("zero", "zeros_like", table=SPARSE_RULES)
def zero(x: Sparse, **_: Any) -> Sparse:
    return Sparse(x.shape, ops.narrow(x.ids, 0, 0, 0), ops.narrow(x.rows, 0, 0, 0))


def _factor(x: Sparse, factor: Operand | Sparse) -> Value:
    if isinstance(factor, Sparse) or (isinstance(factor, Value) and factor.size != 1):
        raise Unsupported("A sparse tensor can only be scaled by one number. Use sparse=False.")
    return ops.reshape(like(x.rows, factor), ())


@lowers("mul", table=SPARSE_RULES)
def mul(x: Any, y: Any) -> Sparse:
    x, y = (x, y) if isinstance(x, Sparse) else (y, x)
    return _with_rows(x, x.rows * _factor(x, y))


@lowers("div", table=SPARSE_RULES)
def div(x: Sparse, y: Operand) -> Sparse:
    return _with_rows(x, x.rows / _factor(x, y))


@lowers("add", table=SPARSE_RULES)
def add(x: Value | Sparse, y: Value | Sparse, alpha: Number = 1) -> Value | Sparse:
    if isinstance(y, Value):
        return _arithmetic.add(x.dense() if isinstance(x, Sparse) else x, y, alpha)
    rows = _arithmetic.scaled(y.rows, alpha)
    if isinstance(x, Value):
        return ops.scatter(x, y.ids, rows.to(x.dtype), add=True)
    return Sparse(x.shape, ops.concatenate([x.ids, y.ids], 0), ops.concatenate([x.rows, rows], 0))


@lowers("sub", table=SPARSE_RULES)
def sub(x: Value | Sparse, y: Value | Sparse, alpha: Number = 1) -> Value | Sparse:
    return add(x, -y if isinstance(y, Value) else _with_rows(y, -y.rows), alpha)
