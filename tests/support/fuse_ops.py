"""Lowers what eager torch dispatches, with none of `hotloop.fuse`'s guards, and runs the result."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hotloop import _backend
from hotloop._fuse.graph import Graph, Sparse
from hotloop._fuse.lowering import lower, read_strided, write_strided

aten = torch.ops.aten


class Shadow(TorchDispatchMode):
    """Keeps a symbolic value for each storage. Tensors that it hasn't seen made are constants."""

    def __init__(self):
        super().__init__()
        self.graph, self.storages, self.alive = Graph(), {}, []
        self.expected = {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def storage(self, tensor):
        key = tensor.untyped_storage()._cdata
        if key not in self.storages:
            self.alive.append(tensor)
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((count,), (1,), 0)
            self.storages[key] = self.graph.constant(whole)
        return key

    def read(self, tensor):
        if tensor._is_zerotensor():
            return self.graph.full(tensor.shape, 0, tensor.dtype)
        whole = self.storages[self.storage(tensor)]
        return read_strided(whole, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def write(self, tensor, value, fresh):
        key = tensor.untyped_storage()._cdata
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        if fresh or self.storages[key].size != count:
            self.alive.append(tensor)
            self.storages[key] = self.graph.full((count,), 0, tensor.dtype)
        place = tensor.stride(), tensor.storage_offset()
        self.storages[key] = write_strided(self.storages[key], value, *place)

    def expect(self, case, tensor, value=None):
        """Compare a value, by default the tensor's own, with the tensor as it is now."""
        pairs = self.expected.setdefault(case, {})
        name = f"{case} {len(pairs)}"
        self.graph.output(name, self.read(tensor) if value is None else value)
        pairs[name] = tensor.detach().clone()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        values, options = tree_map_only(torch.Tensor, self.read, (args, kwargs))
        result = op(*args, **kwargs)
        if op is aten.as_strided.default:
            return result
        lowered, writes = lower(self.graph, op, values, options)
        named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        for name, index, value in writes:
            self.write(named[name] if index is None else named[name][index], value, fresh=False)
        pairs = zip(tree_leaves(result), tree_leaves(lowered), strict=True)
        for position, (tensor, value) in enumerate(pairs):
            if value is None or tensor is None:
                continue
            if "embedding_bag" in op.__name__ and position and tensor.shape != value.shape:
                continue
            assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype), f"{op}: {value}"
            if op.is_view or "unsafe_split" in op.__name__:
                self.expect(self.graph.place, tensor, value)
            elif not op._schema.is_mutable:
                self.write(tensor, value, fresh=True)
        return result


def run(graph, arrays=None, steps=1, seed=0, backend="native"):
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
