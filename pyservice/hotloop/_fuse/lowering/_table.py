"""The table of rules, and torch's conventions for types and axes.

A rule takes an operation's arguments as its schema orders them. It serves every overload of its
name, and the in-place, `out=` and `_foreach` forms too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..graph import Graph, Value, ops


@dataclass(frozen=True, eq=False)
class Weak:
    """A 0-d value that promotes as a Python number does."""

    value: Value


Number = Weak | float
Operand = Value | Number
Dims = int | Sequence[int] | None

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Each takes the graph, and then the operation's arguments.
RULES: dict[str, Callable[..., Any]] = {}
SPARSE_RULES: dict[str, Callable[..., Any]] = {}


def makes(*names: str) -> Callable[[Rule], Rule]:
    """Enter a rule whose first argument is the graph."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return enter


def lowers(*names: str, table: dict[str, Callable[..., Any]] = RULES) -> Callable[[Rule], Rule]:
    """Enter a rule that finds the graph through its arguments."""

    def enter(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names, lambda _, *args, **kwargs: rule(*args, **kwargs)))
        return rule

    return enter


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def number_dtype(x: Operand) -> torch.dtype:
    """The dtype of a tensor made from a number."""
    if isinstance(x, Value):
        return x.dtype
    kind = _kind(x.value.dtype) if isinstance(x, Weak) else {bool: 0, int: 1}.get(type(x), 2)
    return (torch.bool, torch.int64, torch.get_default_dtype())[kind]


def result_type(*operands: Operand) -> torch.dtype:
    """Arrays outrank 0-d tensors, which outrank numbers, except by a higher kind of dtype."""
    ranks: dict[int, torch.dtype] = {}
    for x in operands:
        rank, dtype = int(x.ndim == 0) if isinstance(x, Value) else 2, number_dtype(x)
        old = ranks.setdefault(rank, dtype)
        ranks[rank] = max(old, dtype, key=lambda each: (_kind(each), each.itemsize))
    return max((ranks[rank] for rank in sorted(ranks)), key=_kind)


def operand(graph: Graph, x: Operand, dtype: torch.dtype) -> Value:
    """A Python number becomes a run-time input, so that changing it compiles nothing."""
    if isinstance(x, Weak):
        return x.value.to(dtype)
    return x.to(dtype) if isinstance(x, Value) else graph.number(x, dtype)


def like(x: Value, number: Operand) -> Value:
    return operand(x.graph, number, x.dtype)


def is_exactly(number: Operand, expected: float) -> bool:
    return isinstance(number, int | float) and number == expected


def promoted(*operands: Operand, floating: bool = False) -> list[Value]:
    """The operands at their common dtype. With `floating`, integers become the default float."""
    dtype = result_type(*operands)
    if floating and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    values = [x.value if isinstance(x, Weak) else x for x in operands]
    graph = next(x.graph for x in values if isinstance(x, Value))
    return [operand(graph, x, dtype) for x in operands]


def as_float(x: Value) -> Value:
    return x if x.is_float else x.to(torch.get_default_dtype())


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No dimensions stand for all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else ops.reshape(x, (1,))


def without(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    """Drop the axes of size 1 that a reduction left."""
    shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return x if keepdim else ops.reshape(x, shape)
