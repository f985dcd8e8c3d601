"""Decides how the program treats each tensor in a slot.

A tensor found in a slot is *dynamic* if it alone owns its storage: then any tensor like it can be
bound in its place. Otherwise it is *pinned*, and must stay where it is. If the step reads a dynamic
tensor and stores a new one of the same shape, the value is *carried*: it is state of the program,
so that `run` needs no Python between steps.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.outputs import Output, describe, is_dense, output, tensor_of
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.capture.memory import Block, Memory, memory_shape, storage_id
from hotloop._fuse.graph import Value, ops
from hotloop._fuse.host.effects import ChangeError
from hotloop._fuse.host.snapshots import Change

_IN_PLACE = "Update it in place, under torch.no_grad()."
_CLONE = "Store a clone()."


@dataclasses.dataclass(eq=False)
class _Draft:
    """A slot that is being worked out. `new` is `None` if the step stores nothing in it."""

    change: Change
    old: tree.Flat
    new: tree.Flat | None
    values: dict[int, object] = dataclasses.field(default_factory=dict)
    pinned: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    dynamic: dict[int, Block] = dataclasses.field(default_factory=dict)
    outputs: list[tuple[Output, list[Value]]] = dataclasses.field(default_factory=list)


class SlotBinder:
    """Works in two phases, since what is carried depends on what the finished graph reads.

    `static` holds the ids of the storages that the guards keep in place. Pinned ones are added.
    """

    def __init__(self, memory: Memory, changes: list[Change], static: set[int]) -> None:
        self._memory, self._static = memory, static
        self._drafts = [
            _Draft(x, tree.flat(x.old), None if x.old is x.new else tree.flat(x.new))
            for x in changes
        ]
        self._guarded = frozenset(static)
        self._found = _count_storages([tensor_of(x) for d in self._drafts for x in d.old.leaves])
        self._kept = _count_storages(tree.flat([x.new for x in changes]).leaves)
        self.dynamic: set[Block] = set()
        self.replaced: set[Block] = set()  # the dynamic ones in a slot that the step stores to
        for number, draft in enumerate(self._drafts):
            self._classify(draft)
            if draft.new is not None:
                self._require_separate(draft, draft.new)
                for index, leaf in enumerate(draft.new.leaves):
                    draft.outputs.append(output(memory, leaf, f"slot.{number}.{index}", True))

    def stored_values(self) -> Iterator[Value]:
        return (x for draft in self._drafts for _, values in draft.outputs for x in values)

    def finish(self, live: set[str]) -> tuple[Slot, ...]:
        """Add the slots' updates and outputs to the graph. `live` names the inputs in use."""
        return tuple(self._finish(draft, live) for draft in self._drafts)

    def _classify(self, draft: _Draft) -> None:
        memory = self._memory
        for index, leaf in enumerate(map(tensor_of, draft.old.leaves)):
            if not isinstance(leaf, torch.Tensor):
                draft.values[index] = leaf
                continue
            if not is_dense(leaf) or not memory.knows(leaf):
                continue
            key, is_used = storage_id(leaf), id(leaf) in memory.used
            is_whole = memory_shape(leaf) is not None and not memory.block(leaf).is_packed
            if is_whole and self._found[key] == 1 and key not in self._static:
                block = draft.dynamic[index] = memory.block(leaf)
                self.dynamic.add(block)
                if draft.new is not None:
                    self.replaced.add(block)
            elif is_used or draft.change.key in ("data", "grad"):
                draft.pinned[index] = leaf.data
                self._static.add(key)
            is_parameter = leaf.is_leaf and key in self._guarded
            if leaf.requires_grad and draft.new is not None and is_used and not is_parameter:
                raise _with_history(draft.change)

    def _require_separate(self, draft: _Draft, new: tree.Flat) -> None:
        """A slot gets plain copies, so it must not matter what its tensors are, or alias."""
        memory, change = self._memory, draft.change
        known = [x for x in map(tensor_of, draft.old.leaves) if is_dense(x) and memory.knows(x)]
        used = [x for x in known if id(x) in memory.used or change.key in ("data", "grad")]
        in_place = any(memory.block(x).written for x in used)
        for leaf in filter(is_dense, new.leaves):
            is_made = memory.knows(leaf) and memory.block(leaf).kind != "outside"
            if change.key == "data" and not is_made:
                what = f"points `{change.path}` at another tensor's memory"
                raise ChangeError(change, what, "Use copy_().")
            if is_made and leaf.is_leaf and leaf.requires_grad:
                what = f"replaces `{change.path}` with a new tensor that takes gradients"
                raise ChangeError(change, what, _IN_PLACE)
            if is_made and memory.block(leaf).copy_of is not None:
                what = f"keeps in `{change.path}` a view x[i], for an i that changes"
                raise ChangeError(change, what, _CLONE)
            is_given = is_made and memory.block(leaf).kind == "argument"
            is_shared = self._kept[storage_id(leaf)] > 1 or storage_id(leaf) in self._static
            if in_place and (is_given or is_shared):
                what = f"changes `{change.path}` in place, and makes it share another's memory"
                raise ChangeError(change, what, _CLONE)

    def _finish(self, draft: _Draft, live: set[str]) -> Slot:
        ports = {i: block.port for i, block in draft.dynamic.items() if block.port in live}
        carried = frozenset(index for index in ports if self._carry(draft, index))
        for index, (made, values) in enumerate(draft.outputs):
            if index not in carried:
                for port, value in zip(made.ports, values, strict=True):
                    self._memory.graph.output(port, value, final=True)
        return Slot(
            location=draft.change.location,
            spec=draft.old.spec,
            described=list(map(describe, draft.old.leaves)),
            values=draft.values,
            pinned=draft.pinned,
            ports=ports,
            written=frozenset(index for index, block in draft.dynamic.items() if block.written),
            new_spec=None if draft.new is None else draft.new.spec,
            outputs=tuple(made for made, _ in draft.outputs),
            carried=carried,
        )

    def _carry(self, draft: _Draft, index: int) -> bool:
        """Make a leaf state of the program, if the step replaces it with one like it."""
        if draft.new is None or draft.new.spec != draft.old.spec:
            return False
        change, old, new = draft.change, draft.old.leaves[index], draft.new.leaves[index]
        if is_dense(new):
            source = self._memory.block(new)
            if new.requires_grad and change.key != "grad":
                raise _with_history(change)
            if source.kind == "outside" and source.written and source not in self.dynamic:
                what = f"keeps in `{change.path}` a view of a tensor that it also changes"
                raise ChangeError(change, what, _CLONE)
            if is_dense(old) and new.dim() == old.dim() and new.shape != old.shape:
                what = f"changes the shape of `{change.path}`, so each step would be a new program"
                raise ChangeError(change, what, "Write into a tensor of fixed size.")
        made, values = draft.outputs[index]
        if not made.ports or made.describe() != describe(old):
            return False
        block = draft.dynamic[index]
        self._memory.graph.update(str(block.port), ops.reshape(values[0], block.shape or ()))
        return True


def _count_storages(leaves: list[tree.Leaf]) -> Counter[int]:
    return Counter(storage_id(x) for x in leaves if is_dense(x))


def _with_history(change: Change) -> ChangeError:
    return ChangeError(
        change,
        f"hands `{change.path}` to the next step with its gradient history",
        f"Store it with .detach(), or compute it where it is used. If it is learnt: {_IN_PLACE}",
    )
