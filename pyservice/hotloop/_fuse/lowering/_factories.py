"""Operations that make a tensor from numbers. Memory that torch leaves unset holds zeros."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Graph, Unsupported, Value, ops
from ._table import RULES, Number, Operand, is_exactly, lowers, makes, number_dtype, operand
from ._views import require_plain

Dtype = torch.dtype | None


@makes("full")
def full(
    graph: Graph, shape: Sequence[int], value: Operand, dtype: Dtype = None, **options: Any
) -> Value:
    require_plain(options)
    dtype = dtype or number_dtype(value)
    # The engine skips work on zeros that it knows of.
    if is_exactly(value, 0):
        return graph.full(shape, 0, dtype)
    return ops.broadcast(operand(graph, value, dtype), shape)


@lowers("full_like", "fill")
def full_like(x: Value, value: Operand, dtype: Dtype = None, **options: Any) -> Value:
    return full(x.graph, x.shape, value, dtype or x.dtype, **options)


@lowers("new_full")
def new_full(
    x: Value, shape: Sequence[int], value: Number, dtype: Dtype = None, **options: Any
) -> Value:
    return full(x.graph, shape, value, dtype or x.dtype, **options)


@makes("scalar_tensor")
def scalar_tensor(graph: Graph, value: Number, dtype: Dtype = None, **options: Any) -> Value:
    return full(graph, (), value, dtype or torch.get_default_dtype(), **options)


def _enter_filled(name: str, value: int) -> None:
    def plain(
        graph: Graph, shape: Sequence[int], *_: Any, dtype: Dtype = None, **rest: Any
    ) -> Value:
        require_plain(rest)
        return graph.full(shape, value, dtype or torch.get_default_dtype())

    def new(x: Value, shape: Sequence[int], *_: Any, dtype: Dtype = None, **rest: Any) -> Value:
        return plain(x.graph, shape, dtype=dtype or x.dtype, **rest)

    makes(name)(plain)
    lowers(f"new_{name}")(new)
    lowers(f"{name}_like")(lambda x, **options: new(x, x.shape, **options))


_enter_filled("ones", 1)
_enter_filled("zeros", 0)
_enter_filled("empty", 0)
RULES["zero"] = RULES["zeros_like"]
RULES["_efficientzerotensor"] = RULES["empty_strided"] = RULES["empty_permuted"] = RULES["zeros"]
RULES["new_empty_strided"] = RULES["new_zeros"]


@makes("arange")
def arange(graph: Graph, *bounds: float, dtype: Dtype = None, **_: Any) -> Value:
    if not all(isinstance(bound, int | float) for bound in bounds):
        raise Unsupported("arange needs plain numbers, since they decide its shape.")
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(isinstance(bound, int) for bound in bounds)
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    if dtype == torch.int64:
        start, end, step = int(start), int(end), int(step)
    exact = torch.int64 if whole or not dtype.is_floating_point else torch.float64
    counts = graph.iota(max(math.ceil((end - start) / step), 0)).to(exact)
    counts = counts if step == 1 else counts * graph.number(step, exact)
    return (counts if start == 0 else counts + graph.number(start, exact)).to(dtype)


@makes("linspace")
def linspace(
    graph: Graph, start: Operand, end: Operand, steps: int, dtype: Dtype = None, **_: Any
) -> Value:
    dtype = dtype or torch.get_default_dtype()
    exact = dtype if dtype.is_floating_point else torch.float64
    low, high = (operand(graph, x, dtype).to(exact) for x in (start, end))
    counts, step = graph.iota(steps).to(exact), (high - low) / max(steps - 1, 1)
    # Each half is counted from its own end, so that both ends are exact.
    halves = low + step * counts, high - step * (steps - 1 - counts)
    return ops.where(counts < max(steps // 2, 1), *halves).to(dtype)


@makes("eye")
def eye(graph: Graph, n: int, m: int | None = None, dtype: Dtype = None, **_: Any) -> Value:
    rows, columns = ops.unsqueeze(graph.iota(n), 1), graph.iota(n if m is None else m)
    return rows.eq(columns).to(dtype or torch.get_default_dtype())


@lowers("_assert_async")
def assert_async(flag: Value, message: str = "an assertion failed") -> None:
    flag.graph.require(flag, message)
