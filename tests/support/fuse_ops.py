"""Builds and runs small graphs directly, for the tests of the graph and of single rules."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hotloop import _backend
from hotloop._fuse.graph import Sparse
from hotloop._fuse.lowering import lower

aten = torch.ops.aten


def run(graph, arrays=None, steps=1, seed=0, backend="auto"):
    """The failure, if any, and every port's array after a run."""
    program, arrays = graph.compile(), {**graph.numbers(), **(arrays or {})}
    arrays["rng"] = np.stack([np.full(steps, seed), np.arange(steps) * graph.draws], 1)
    for name, (role, dtype, shape) in program.ports.items():
        if role in ("output", "final"):
            arrays[name] = np.zeros((steps, *shape) if role == "output" else shape, dtype)
    return _backend.select(backend).load(program).bind(arrays).run(steps), arrays


def call(graph, op, *args, **kwargs):
    """An operation's symbolic result, with tensors as constants."""
    args, kwargs = tree_map_only(torch.Tensor, graph.constant, (args, kwargs))
    return lower(graph, op, args, kwargs)[0]


def evaluate(graph, values, **options):
    """Symbolic values as tensors, with a leading axis of steps."""
    for name, value in values.items():
        graph.output(name, value.dense() if isinstance(value, Sparse) else value)
    failure, arrays = run(graph, **options)
    assert failure is None, failure
    return {name: torch.from_numpy(arrays[name]) for name in values}
