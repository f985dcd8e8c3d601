"""Builds a program from primitive operations on symbolic, row-major arrays."""

from ._graph import Graph
from ._sparse import Sparse
from ._value import DTYPES, Shape, Unsupported, Value

__all__ = ["DTYPES", "Graph", "Shape", "Sparse", "Unsupported", "Value"]
