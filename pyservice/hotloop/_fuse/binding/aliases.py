"""Finds the tensors that eager torch would leave as aliases, where a call leaves copies.

After `self.previous = x`, eager's `self.previous` is `x` itself, but a program stores a copy.
`runtime.alias_checks` uses these pairs to refuse a later step that could tell the difference.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple, TypeAlias

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.outputs import is_dense
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.capture.memory import storage_id


class Holder(NamedTuple):
    """Leaf number `at` of a slot or of the arguments, or else a `view` of memory that stays put."""

    slot: Slot | None
    at: int
    view: torch.Tensor | None = None

    @property
    def name(self) -> str:
        if self.slot is not None:
            return f"`{self.slot.path}`"
        return "an argument" if self.view is None else "another tensor"

    def tensor(self, arguments: list[tree.Leaf]) -> torch.Tensor:
        """Return the tensor that it holds after a step with these `arguments`."""
        if self.view is not None:
            return self.view
        leaves = arguments if self.slot is None else tree.flat(self.slot.location.get()).leaves
        leaf = leaves[self.at]
        assert isinstance(leaf, torch.Tensor)
        return leaf


AliasPairs: TypeAlias = tuple[tuple[Holder, Holder], ...]  # each a copy, and its original


def find_aliases(
    arguments: list[tree.Leaf], stores: Iterable[tuple[Slot, object]], static: Set[int]
) -> AliasPairs:
    """`stores` pairs each slot with what the step left in it. `static` has ids of storages."""
    leaves = [(Holder(None, i), x) for i, x in enumerate(arguments)]
    for slot, value in stores:
        if slot.is_stored and slot.key not in ("grad", "data"):
            leaves += [(Holder(slot, i), x) for i, x in enumerate(tree.flat(value).leaves)]
    held = [(holder, x) for holder, x in leaves if is_dense(x) and x.numel()]
    groups = defaultdict(list)
    for holder, tensor in held:
        groups[storage_id(tensor)].append(holder)
    pairs = (pair for group in groups.values() for pair in itertools.permutations(group, 2))
    return (
        *((copy, original) for copy, original in pairs if copy.slot is not None),
        *((holder, Holder(None, 0, x.detach())) for holder, x in held if storage_id(x) in static),
    )
