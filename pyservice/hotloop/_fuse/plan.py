"""Closes a trial's graph: which memory is state, what is put out, and what must be guarded."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch

from hotloop._fuse import effects, sharing, tree
from hotloop._fuse.effects import ChangeError
from hotloop._fuse.entries import Change, Digest
from hotloop._fuse.graph import ops
from hotloop._fuse.memory import Block, memory_shape, storage_id
from hotloop._fuse.numbers import Logged
from hotloop._fuse.slots import Output, Slot, output
from hotloop._fuse.source import RefusalError
from hotloop._fuse.trial import Trial, first_line

_IN_PLACE = "Update it in place, under torch.no_grad()."


class AgainError(Exception):
    """The trial has shown something that the next must know from its start."""


class Plan:
    def __init__(self, trial: Trial, with_draws: bool) -> None:
        self.trial = trial
        self.memory, self.graph = trial.recorder.memory, trial.recorder.graph
        self.flags, changes = effects.sort(trial)
        passed_on = [*trial.results, *_leaves([change.new for change in changes])]
        for leaf in (x._tensor if type(x) is Logged else x for x in passed_on):
            if _is_dense(leaf):  # handing a tensor on is a use, though no operation saw it
                self.memory.read(leaf)
                self.memory.used.add(id(leaf))
        changes = self._with_unchanged(changes)
        lifted = [entry.identity(key) for entry, key, _, _ in trial.lifted]
        skipped = {x.entry.identity(x.key) for x in changes}
        skipped |= {(key, "grad") for key in trial.reach.tensors}
        self.reach = trial.reach.again([*skipped, *lifted])
        self._static = {
            storage_id(entry.owner)
            for entry in self.reach.tensors.values()
            if "data" not in entry.skipped and entry.owner.layout == torch.strided
        }
        if any(
            self.memory.blocks[x].kind != "outside"
            for x in self._static & self.memory.blocks.keys()
        ):
            raise AgainError  # a cache has kept a tensor that the step made

        self.slots: list[Slot] = []
        self.dynamic: dict[Block, tuple[Slot, int]] = {}
        self._finals: dict[tuple[int, int], list[Any]] = {}
        self._claim(changes)
        self.arguments = self._arguments()
        self.results = [self._put_out(x, f"out.{i}") for i, x in enumerate(trial.results)]
        for value in effects.foreign(trial, trial.result_form):
            raise RefusalError(
                f"returns a new {type(value).__name__}",
                "Return tensors and numbers, in tuples, lists, dicts or dataclasses.",
                first_line(trial.function),
            )
        self.draws = trial.recorder.draws if with_draws else []
        for index, value in enumerate(self.draws):
            self.graph.output(f"draw.{index}", value)
        self._close(changes)
        self._require_known()
        self.shared = self._shared(changes)

    def _with_unchanged(self, changes: list[Change]) -> list[Change]:
        """Add the places that are bound at each call, though this step doesn't replace them."""
        trial, hints = self.trial, self.trial.hints
        places = {x.entry.identity(x.key): x for x in trial.logged}
        places = {key: x for key, x in places.items() if key[0] in trial.reach.owners}
        for identity, (entry, key) in hints.tensors.items():
            value = entry.get(key)
            if identity[0] in trial.reach.owners and _is_plain_tensor(value):
                places[identity] = Change(entry, key, value, value)
        for entry in trial.reach.tensors.values():
            grad = entry.grad
            if grad is not None and not grad.is_sparse and self.memory.knows(grad):
                places[entry.identity("grad")] = Change(entry, "grad", grad, grad)
        for change in changes:
            identity = change.entry.identity(change.key)
            places[identity] = change
            has_numbers = not all(map(torch.is_tensor, _leaves(change.old)))
            logs = has_numbers and Logged in map(type, _leaves(change.new))
            if logs and identity not in hints.logged:
                hints.logged[identity] = change.entry, change.key
                raise AgainError
        return list(places.values())

    def _claim(self, changes: list[Change]) -> None:
        """Decide, for each tensor found in a slot, whether another may take its place."""
        found = [Slot.of(change) for change in changes]
        tensors = [[x._tensor if type(x) is Logged else x for x in leaves] for _, leaves in found]
        counts = Counter(storage_id(x) for row in tensors for x in row if _is_dense(x))
        static, news = set(self._static), _leaves([change.new for change in changes])
        kept = Counter(storage_id(x) for x in news if _is_dense(x))
        for change, (slot, _), leaves in zip(changes, found, tensors, strict=True):
            for index, leaf in enumerate(leaves):
                if not isinstance(leaf, torch.Tensor):
                    slot.values[index] = leaf
                elif _is_dense(leaf) and self.memory.knows(leaf):
                    key = storage_id(leaf)
                    if (
                        memory_shape(leaf) is not None
                        and counts[key] == 1
                        and key not in self._static
                    ):
                        self.dynamic[self.memory.block(leaf)] = slot, index
                    elif id(leaf) in self.memory.used or slot.key in ("data", "grad"):
                        slot.pinned[index] = leaf.data
                        self._static.add(key)
                    is_own = leaf.is_leaf and key in static  # a parameter that is there anyway
                    learns = leaf.requires_grad and slot.changed and not is_own
                    if learns and id(leaf) in self.memory.used:
                        raise _with_history(self.trial, change)
            if slot.changed:
                after: list[Any] = []
                slot.new_form = tree.flatten(change.new, after)
                self._require_separate(change, leaves, after, kept)
                for index, leaf in enumerate(after):
                    port = f"slot.{len(self.slots)}.{index}"
                    made, self._finals[id(slot), index] = output(self.memory, leaf, port, True)
                    slot.outputs.append(made)
            self.slots.append(slot)

    def _require_separate(
        self, change: Change, before: list[Any], after: list[Any], kept: Counter[int]
    ) -> None:
        """A slot gets plain copies, so it must not matter what its tensors are or share."""
        known = [x for x in before if _is_dense(x) and self.memory.knows(x)]
        used = [x for x in known if id(x) in self.memory.used or change.key in ("data", "grad")]
        in_place = any(self.memory.block(x).written for x in used)
        for leaf in filter(_is_dense, after):
            is_made = self.memory.knows(leaf) and self.memory.block(leaf).kind != "outside"
            if is_made and leaf.is_leaf and leaf.requires_grad:
                what = f"replaces `{change.path}` with a new tensor that takes gradients"
                raise ChangeError(self.trial, change, what, _IN_PLACE)
            if is_made and self.memory.block(leaf).original is not None:
                what = f"keeps in `{change.path}` a view x[i], for an i that changes"
                raise ChangeError(self.trial, change, what, "Store a clone().")
            is_given = is_made and self.memory.block(leaf).kind == "argument"
            is_shared = kept[storage_id(leaf)] > 1 or storage_id(leaf) in self._static
            if in_place and (is_given or is_shared):
                what = f"changes `{change.path}` in place, and makes it share another's memory"
                raise ChangeError(self.trial, change, what, "Store a clone().")

    def _put_out(self, leaf: Any, port: str, final: bool = False) -> Output:
        made, values = output(self.memory, leaf, port, False)
        for name, value in zip(made.ports, values, strict=True):
            self.graph.output(name, value, final)
        return made

    def _arguments(self) -> dict[int, tuple[str, Output | None, bool, Output | None]]:
        """By leaf: its port, its new values, whether it now takes gradients, and its gradient."""
        arguments = {}
        for index, (given, leaf) in enumerate(
            zip(self.trial.leaves, self.trial.stand_ins, strict=True)
        ):
            if not isinstance(leaf, torch.Tensor):
                continue
            block = self.memory.block(leaf)
            if block.kind != "argument" or leaf.shape != given.shape or not leaf.is_contiguous():
                raise RefusalError(
                    "reshapes or replaces an argument in place",
                    "Write `x = x.unsqueeze(0)` in place of `x.unsqueeze_(0)`, and so on.",
                    first_line(self.trial.function),
                )
            after = self._put_out(leaf, f"argument.{index}") if block.written else None
            takes = leaf.requires_grad and leaf.is_leaf
            grad = leaf.grad if takes else None
            made = None if grad is None else self._put_out(grad, f"grad.{index}", final=True)
            arguments[index] = str(block.port), after, takes, made
        return arguments

    def _close(self, changes: list[Change]) -> None:
        graph, updated = self.graph, set()
        for block in self.memory.blocks.values():
            replaced = block in self.dynamic and self.dynamic[block][0].changed
            if block.kind == "outside" and block.written and not replaced:
                graph.update(str(block.port), block.value)
                updated.add(str(block.port))
        self.live = graph.reads(itertools.chain.from_iterable(self._finals.values()))
        self.live |= updated
        by_slot = dict(zip(map(id, self.slots), changes, strict=True))
        for block, (slot, index) in self.dynamic.items():
            if block.written:
                slot.written.add(index)
            if block.port not in self.live:
                continue
            slot.ports[index] = str(block.port)
            if slot.changed:
                self._carry(by_slot[id(slot)], slot, index, block)
        for slot in self.slots:
            for index, made in enumerate(slot.outputs):
                if index not in slot.carried:
                    for port, value in zip(made.ports, self._finals[id(slot), index], strict=True):
                        graph.output(port, value, final=True)

    def _carry(self, change: Change, slot: Slot, index: int, block: Block) -> None:
        """A tensor that the step reads and then replaces is state, kept in a fresh copy."""
        if slot.new_form != slot.form:
            return
        leaf, made = _leaves(change.new)[index], slot.outputs[index]
        if isinstance(leaf, torch.Tensor) and not leaf.is_sparse:
            source = self.memory.block(leaf)
            if leaf.requires_grad and slot.key != "grad":
                raise _with_history(self.trial, change)
            if source.kind == "outside" and source.written and source not in self.dynamic:
                what = f"keeps in `{slot.path}` a view of a tensor that it also changes"
                raise ChangeError(self.trial, change, what, "Store a clone().")
            if (
                leaf.dim() == len(slot.described[index][0])
                and leaf.shape != slot.described[index][0]
            ):
                what = f"changes the shape of `{slot.path}`, so each step would be a new program"
                raise ChangeError(self.trial, change, what, "Write into a tensor of fixed size.")
        if made.ports and made.describe() == slot.described[index]:
            slot.carried.add(index)
            (value,) = self._finals[id(slot), index]
            self.graph.update(str(block.port), ops.reshape(value, block.shape or ()))

    def _shared(self, changes: list[Change]) -> sharing.Pairs:
        held = [(sharing.Holder(None, i), x) for i, x in enumerate(self.trial.stand_ins)]
        for slot, change in zip(self.slots, changes, strict=True):
            if slot.changed and slot.key not in ("grad", "data"):
                held += [(sharing.Holder(slot, i), x) for i, x in enumerate(_leaves(change.new))]
        held = [(holder, x) for holder, x in held if _is_dense(x) and x.numel()]
        views = [
            (holder, sharing.Holder(None, 0, x.detach()))
            for holder, x in held
            if storage_id(x) in self._static
        ]
        return sharing.pairs_among(held) + views

    def _require_known(self) -> None:
        """Every tensor must be found by the guards, and written memory must have one name."""
        spans = []
        for key, block in self.memory.blocks.items():
            if block.kind != "outside" or block.port not in self.live or not block.nbytes:
                continue
            if key not in self._static and block not in self.dynamic:
                raise RefusalError(
                    "uses a tensor that can't be watched for replacement",
                    "Keep it in an attribute or a variable, or pass it as an argument.",
                    block.place,
                )
            spans.append((block.storage.data_ptr(), block.nbytes, block.written, block.place))
        for entry in self.reach.entries:
            if (
                isinstance(entry, Digest)
                and isinstance(entry.owner, np.ndarray)
                and entry.owner.size
            ):
                low, high = np.lib.array_utils.byte_bounds(entry.owner)
                spans.append((low, high - low, False, None))
        for start, size, written, place in spans:
            if written and sum(x < start + size and start < x + n for x, n, _, _ in spans) > 1:
                raise RefusalError(
                    "changes memory that it also reaches through a NumPy array or another storage",
                    "Use one tensor, and views of it, for that memory.",
                    place,
                )


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    tree.flatten(value, leaves)
    return leaves


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.requires_grad and _is_dense(value)


def _with_history(trial: Trial, change: Change) -> ChangeError:
    return ChangeError(
        trial,
        change,
        f"hands `{change.path}` to the next step with its gradient history",
        f"Store it with .detach(), or compute it where it is used. If it is learnt: {_IN_PLACE}",
    )
