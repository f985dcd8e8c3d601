"""The graph that a step is lowered to: operations on symbolic, row-major arrays.

`Graph` collects a step's inputs, updates, outputs and checks. `Value` is one node, and `ops` builds
nodes and drops those that change nothing. `_encode` writes the graph as text for Julia, where
`julia/src/operations` defines each operation and the verifier checks every node.

    graph = Graph()
    x = graph.input("x", "state", (3,), torch.float32)
    graph.update("x", ops.softmax(x, 0))
    program = graph.compile()
"""

from ._attributes import Callee
from ._encode import Encoded, compiled
from ._graph import Graph
from ._sparse import Sparse
from ._value import DTYPES, Shape, Unsupported, Value

__all__ = [
    "DTYPES",
    "Callee",
    "Encoded",
    "Graph",
    "Shape",
    "Sparse",
    "Unsupported",
    "Value",
    "compiled",
]
