"""Symbolic arrays, and the elementwise primitives on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hotloop._errors import HotloopError

if TYPE_CHECKING:
    from ._graph import Graph

Shape = tuple[int, ...]

DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.bool: np.dtype(np.bool_),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}

_COMPARISONS = frozenset({"equal", "unequal", "less", "less_equal"})


class Unsupported(HotloopError):
    """An operation that no program can hold. The message lacks the user's file and line."""


def require_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise Unsupported(
            f"{dtype} can't be compiled. Use float32, float64, int32, int64 or bool, and convert "
            "outside the fused function."
        )


class Value:
    """One node of a graph. Equal operations on equal arguments are one object.

    Operators follow no promotion rule: both sides have one dtype, and a Python number becomes a
    constant of it.
    """

    __slots__ = ("args", "attrs", "dtype", "graph", "op", "serial", "shape")

    def __init__(
        self,
        graph: Graph,
        serial: int,
        op: str,
        args: tuple[Value, ...],
        shape: Shape,
        dtype: torch.dtype,
        attrs: tuple[Any, ...],
    ) -> None:
        self.graph, self.serial, self.op, self.args = graph, serial, op, args
        self.shape, self.dtype, self.attrs = shape, dtype, attrs

    def with_args(self, args: tuple[Value, ...]) -> Value:
        """The same operation, on other arguments of the same shapes."""
        return self.graph.intern(type(self), self.op, args, self.shape, self.dtype, self.attrs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def type_name(self) -> str:
        """Its element type as Julia reads it."""
        return str(DTYPES[self.dtype].name)

    @property
    def literal(self) -> float | None:
        """The number that every element is known to equal, if there is one."""
        source = self.args[0] if self.op == "broadcast" else self
        return source.attrs[0] if source.op == "constant" else None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} has no value until its program runs")

    def to(self, dtype: torch.dtype) -> Value:
        """Floats round towards zero."""
        if dtype == self.dtype:
            return self
        if self.literal == 0:
            return self.graph.full(self.shape, 0, dtype)
        return self.graph.node("convert", (self,), self.shape, dtype)

    def eq(self, other: Term) -> Value:
        return apply("equal", self, other)

    def ne(self, other: Term) -> Value:
        return apply("unequal", self, other)

    def __add__(self, other: Term) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Term) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Term) -> Value:
        return apply("multiply", self, other)

    def __rmul__(self, other: float) -> Value:
        return apply("multiply", other, self)

    def __truediv__(self, other: Term) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("divide", other, self)

    def __neg__(self) -> Value:
        return apply("negate", self)

    def __lt__(self, other: Term) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Term) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Term) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Term) -> Value:
        return apply("less_equal", other, self)

    def __and__(self, other: Term) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Term) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Term) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("xor", self, True if self.dtype == torch.bool else -1)


class Results(Value):
    """A node with several results, which only `result` nodes read. It has no shape of its own."""

    __slots__ = ()

    @property
    def type_name(self) -> str:
        return "tuple"


Term = Value | float


def joint_shape(*shapes: Shape) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else tuple(np.broadcast_shapes(*shapes))


def _as_values(terms: Sequence[Term], like: Value) -> tuple[Value, ...]:
    values = tuple(x if isinstance(x, Value) else like.graph.full((), x, like.dtype) for x in terms)
    if any(value.dtype != like.dtype for value in values):
        raise HotloopError(f"{values} differ in dtype. This is a fault in hotloop.")
    return values


def apply(op: str, *terms: Term) -> Value:
    """An operation of the Julia package's `IR.ELEMENTWISE`. Its arguments broadcast."""
    like = next(x for x in terms if isinstance(x, Value))
    args = _as_values(terms, like)
    dtype = torch.bool if op in _COMPARISONS else like.dtype
    return like.graph.node(op, args, joint_shape(*(x.shape for x in args)), dtype)


def where(condition: Value, yes: Term, no: Term) -> Value:
    """Both sides are computed. At least one must be a `Value`, to give the dtype."""
    like = next(x for x in (yes, no) if isinstance(x, Value))
    args = (condition, *_as_values((yes, no), like))
    return like.graph.node("select", args, joint_shape(*(x.shape for x in args)), like.dtype)
