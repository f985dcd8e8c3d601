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


def as_sparse(x: Value) -> Sparse | None:
    """The rows of a matrix made by adding rows to zeros, such as a dense embedding's gradient."""
    parts, terms = [], [x]
    while terms:
        term = terms.pop()
        if term.shape != x.shape or not (term.op in ("add", "scatter_add") or term.literal == 0):
            return None
        if term.op == "scatter_add":
            parts.append(term.args[1:])
            terms.append(term.args[0])
        elif term.op == "add":
            terms += term.args
    if not parts:
        return None
    ids, rows = zip(*parts, strict=True)
    return Sparse(x.shape, ops.concatenate(ids, 0), ops.concatenate(rows, 0))
