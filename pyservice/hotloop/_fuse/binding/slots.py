"""A slot is a location where new tensors are stored: `.grad`, `.data`, or `self.state`.

It holds other tensors at every call, so it can't be guarded by identity. It is guarded by its
structure and shapes, and the tensors in it that the step reads are bound anew, like arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.outputs import Description, Output, describe
from hotloop._fuse.host.snapshots import Location, layout_of


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """Its leaves go by their index: in `spec` before the step, and in `new_spec` after it."""

    location: Location
    spec: tree.Spec
    described: list[Description]
    values: Mapping[int, object]  # numbers that the program has as constants
    pinned: Mapping[int, torch.Tensor]  # tensors that must keep their memory
    ports: Mapping[int, str]  # leaves that are bound at each call
    written: frozenset[int]  # those among them that the step changes in place
    new_spec: tree.Spec | None  # `None` if the step stores nothing here
    outputs: tuple[Output, ...]
    carried: frozenset[int]  # leaves that the program passes from each step to the next

    @property
    def key(self) -> Hashable:
        return self.location.key

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def is_stored(self) -> bool:
        return self.new_spec is not None

    @property
    def is_steady(self) -> bool:
        """Whether a step leaves it as the same program needs it for the next."""
        if not self.is_stored:
            return True
        same = self.new_spec == self.spec and [x.describe() for x in self.outputs] == self.described
        return same and not self.pinned and not self.values and self.carried >= self.ports.keys()

    def read(self) -> list[tree.Leaf] | None:
        """Return its current leaves, or `None` if they no longer fit the program."""
        leaves: list[tree.Leaf] = []
        fits = (
            tree.flatten(self.location.get(), leaves) == self.spec
            and list(map(describe, leaves)) == self.described
            and all(tree.same(leaves[index], x) for index, x in self.values.items())
            and all(_is_same_memory(leaves[index], x) for index, x in self.pinned.items())
        )
        return leaves if fits else None


def _is_same_memory(leaf: tree.Leaf, tensor: torch.Tensor) -> bool:
    return isinstance(leaf, torch.Tensor) and layout_of(leaf) == layout_of(tensor)
