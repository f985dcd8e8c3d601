"""Describes the tensors and numbers that a program makes for Python."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias, TypeGuard

import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.memory import Memory, held_as, memory_shape
from hotloop._fuse.graph import Value
from hotloop._fuse.host.arithmetic import Formula
from hotloop._fuse.host.numbers import Item, dtype_for, formula_of

Description: TypeAlias = tuple[object, ...]


def is_dense(leaf: object) -> TypeGuard[torch.Tensor]:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def tensor_of(leaf: tree.Leaf) -> tree.Leaf:
    """Return the tensor behind an `Item`, and any other leaf as it is."""
    return leaf._tensor if type(leaf) is Item else leaf


def describe(leaf: tree.Leaf) -> Description:
    """Return all that a program may assume about a leaf."""
    if not isinstance(leaf, torch.Tensor):
        return (leaf.__class__,)
    if leaf.is_sparse:
        return leaf.layout, leaf.shape, leaf.dtype
    return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad


class Output(NamedTuple):
    """A leaf that a call makes.

    A dense tensor or an item has one port. A sparse tensor has two, for its ids and its rows. A
    number that Python can work out has none.
    """

    ports: tuple[str, ...]
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    number: type | None = None  # its Python type, unless it is a tensor
    formula: Formula | None = None  # if it has no port
    rows: int = 0  # of a sparse tensor

    def describe(self) -> Description:
        """Return what `describe` will say of the leaf."""
        if self.number is not None:
            return (self.number,)
        if len(self.ports) == 2:
            return torch.sparse_coo, self.shape, self.dtype
        return self.shape, self.strides, self.dtype, self.device, False


def output(memory: Memory, leaf: tree.Leaf, port: str, stored: bool) -> tuple[Output, list[Value]]:
    """Return how to make `leaf`, and its ports' values. A `stored` one keeps its memory order."""
    if type(leaf) is Item:
        made, (value,) = output(memory, leaf._tensor, port, False)
        dtype = dtype_for(leaf._kind) if stored else made.dtype
        return made._replace(number=leaf._kind, dtype=dtype), [value.to(held_as(dtype))]
    if not isinstance(leaf, torch.Tensor):
        dtype, cpu = dtype_for(leaf.__class__), torch.device("cpu")
        return Output((), torch.Size(), (), dtype, cpu, leaf.__class__, formula_of(leaf)), []
    read = memory.read(leaf)
    if leaf.is_sparse:
        ports = f"{port}.ids", f"{port}.rows"
        made = Output(ports, leaf.shape, (), leaf.dtype, leaf.device, rows=read.ids.size)
        return made, [read.ids, read.rows]
    strides = torch.empty(leaf.shape, device="meta").stride()
    if stored and leaf.numel() and memory_shape(leaf) is not None and not leaf._is_zerotensor():
        strides, read = leaf.stride(), memory.whole(memory.block(leaf))
    return Output((port,), leaf.shape, strides, leaf.dtype, leaf.device), [read]
