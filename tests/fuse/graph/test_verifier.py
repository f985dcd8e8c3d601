"""Julia verifies every graph that Python sends, before any kernel can touch memory."""

import pytest
import torch

from hotloop import HotloopError
from hotloop._fuse.graph import Graph, ops

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.narrow(x, 1, 2, 3), "`slice` reaches from 2 to 4"),
        (lambda x: ops.narrow(x, 0, 0, 2, -1), "`slice` reaches from 0 to -1"),
        (lambda x: ops.pad(x, (0, 1), (1, 2), (3, 7)), "`pad` reaches from 1 to 7"),
        (lambda x: x.graph.node("exp", (x,), (3, 5), x.dtype), "Invalid node 2"),
    ],
)
def test_a_graph_that_would_leave_its_arrays_is_refused(build, message):
    graph = Graph()
    graph.output("y", build(graph.input("x", "hyper", (3, 4), torch.float32)))
    with pytest.raises(HotloopError, match=message):
        graph.compile()
