"""Gradients that touch a few rows of a table."""

from dataclasses import dataclass

from . import ops
from ._value import Shape, Value


@dataclass(frozen=True, eq=False)
class Sparse:
    """Zeros of `shape`, with `rows` added at `ids`. Ids may repeat, and -1 stands for no row."""

    shape: Shape
    ids: Value
    rows: Value

    def dense(self) -> Value:
        zeros = self.rows.graph.full(self.shape, 0, self.rows.dtype)
        return ops.scatter(zeros, self.ids, self.rows, add=True)
