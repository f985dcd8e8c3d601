"""Decides whether a recording's preconditions hold for a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.result import Preconditions
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.capture.memory import memory_shape
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.codegen import Function
from hotloop._fuse.host.forms import Recogniser
from hotloop._fuse.host.guards import Guards, Modes, changed_mode, require_modes
from hotloop._fuse.host.snapshots import Change
from hotloop._fuse.runtime.addresses import AddressRanges

_item = np.ndarray.item


class Match(NamedTuple):
    """What was read while a call was found to fit."""

    numbers: list[tree.Leaf]  # the inputs and results of the step's arithmetic
    held: list[tuple[Slot, list[Any]]]  # the slots that were checked, with their leaves


class CacheMiss(NamedTuple):
    """Why a recording doesn't fit a call."""

    reason: str
    changes: Sequence[Change] = ()
    arguments: Sequence[int] = ()  # the leaves that are numbers, and have changed
    is_branch: bool = False  # a test went the other way, which can only happen so often


class Matcher:
    """`static` is the memory whose addresses the program keeps between calls."""

    def __init__(self, needs: Preconditions, slots: Sequence[Slot], static: AddressRanges) -> None:
        self._needs, self._static = needs, static
        self.guards = Guards(needs.walk)
        self._counts = [[x.numpy() for x in group] for group in needs.equal_counts]
        # A gradient that the step doesn't read matters only by being there.
        self.slots = [x for x in slots if x.key != "grad" or x.ports or x.pinned]
        self.binds_slots = any(x.ports for x in self.slots)

    def may_match(self, leaves: list[tree.Leaf]) -> bool:
        """Check only the numbers, which is quick, and tells apart the variants of a branch."""
        return isinstance(self._numbers(leaves), list)

    def match(self, leaves: list[tree.Leaf], modes: Modes) -> Match | CacheMiss:
        needs = self._needs
        if modes != needs.modes:
            return CacheMiss(f"{changed_mode(needs.modes, modes)} changed")
        if changes := self.guards.broken():
            return CacheMiss(_summary(changes), changes)
        if not self.guards.same_have_grads():
            leaf = next(x for x in self.guards.leaves if (x.owner.grad is None) != (x.grad is None))
            was = leaf.grad is None
            return CacheMiss(f"{leaf.path}.grad {'is no longer' if was else 'is now'} None")
        for location, kind in needs.host_objects:
            if type(location.get()) is not kind:
                return CacheMiss(f"{location.path} changed its type")
        if isinstance(numbers := self._numbers(leaves), CacheMiss):
            return numbers
        for counts in self._counts:
            if len(set(map(_item, counts))) > 1:
                return CacheMiss("the step counts of an optimiser's parameters now differ")
        return self.match_slots(numbers) if self.slots else Match(numbers, [])

    def write(self, code: Function, leaves: int) -> None:
        """End a function of so many `leaves` with all that `match` checks.

        It returns the numbers, or `None` if the call needs a closer look. If the program
        `binds_slots`, `match_slots` must follow.
        """
        needs = self._needs
        require_modes(code, needs.modes)
        code.add("numbers = [*leaves]")
        for (snapshot, key), spec, kinds in needs.symbolic:
            value = f"{code(snapshot.get)}({code(key)})"
            if spec == tree.LEAF:
                code.add(f"numbers.append({value})")
            else:
                code.require(f"{code(tree.flatten)}({value}, numbers) == {code(spec)}")
            code.require(*(f"type(numbers[{i}]) is {code(x)}" for i, x in enumerate(kinds, leaves)))
            leaves += len(kinds)
        self.write_numbers(code)
        kinds = [type(x.owner) for x in needs.walk.tensors.values()]
        slots = [] if self.binds_slots else self.slots
        if needs.modes[5] or slots or not {torch.Tensor, torch.nn.Parameter}.issuperset(kinds):
            code.enter(f"with {code(torch_function_off)}():")
        guards = code(self.guards)
        code.require(f"{guards}.generated() or {guards}.hold() and {guards}.same_have_grads()")
        code.require(*(f"type({code(x.get)}()) is {code(kind)}" for x, kind in needs.host_objects))
        for counts in (x for x in self._counts if x[1:]):
            code.require(" == ".join(f"{code(x.reshape(1).data)}[0]" for x in counts))
        for slot in slots:
            recogniser, (snapshot, key) = Recogniser(), slot.location
            quick = f"{code(recogniser)}.parts({code(snapshot.get)}({code(key)}))"
            code.require(f"{quick} or {code(_fits)}({code(slot)}, {code(recogniser)})")
        code.add("return numbers")

    def write_numbers(self, code: Function) -> None:
        """Add what `check_numbers` does to a function, which returns `None` for a miss."""
        for index, value in self._needs.constant_arguments:
            code.require(f"{code(tree.same)}(numbers[{index}], {code(value)})")
        self._needs.arithmetic.write(code)

    def _numbers(self, leaves: list[tree.Leaf]) -> list[tree.Leaf] | CacheMiss:
        numbers = leaves[:]
        for location, spec, kinds in self._needs.symbolic:
            start = len(numbers)
            found = tree.flatten(location.get(), numbers)
            if found != spec or [*map(type, numbers[start:])] != kinds:
                return CacheMiss(f"{location.path} changed its type")
        return self.check_numbers(numbers) or numbers

    def check_numbers(self, numbers: list[tree.Leaf]) -> CacheMiss | None:
        """Check a step's inputs of the arithmetic, and append its results to them."""
        needs = self._needs
        if needs.constant_arguments and (
            wrong := [i for i, x in needs.constant_arguments if not tree.same(numbers[i], x)]
        ):
            return CacheMiss(f"a number among the arguments is now {numbers[wrong[0]]}", (), wrong)
        if (line := needs.arithmetic.run(numbers)) is not None:
            what = f"a number changed that Python branches on or uses ({line.place})"
            return CacheMiss(what, is_branch=isinstance(line.recorded, bool))
        return None

    def match_slots(self, numbers: list[tree.Leaf]) -> Match | CacheMiss:
        held, addresses = [], set()
        for slot in self.slots:
            if (leaves := slot.read()) is None:
                return CacheMiss(f"{slot.path} changed its form")
            for index in slot.ports:
                if isinstance(tensor := leaves[index], torch.Tensor):
                    address = tensor.data_ptr()
                    is_shared = self._static.overlap(tensor) or address in addresses
                    if is_shared or memory_shape(tensor) is None:
                        return CacheMiss(f"{slot.path} now shares its memory")
                    addresses.add(address)
            held.append((slot, leaves))
        return Match(numbers, held)


def _fits(slot: Slot, recogniser: Recogniser) -> bool:
    leaves = slot.read()
    if leaves is not None and not (slot.values or slot.pinned):
        recogniser.learn(slot.spec, leaves)
    return leaves is not None


def _summary(changes: list[Change]) -> str:
    first = changes[0]
    text = f"{first.path} changed"
    if isinstance(first.old, tree.ATOMS) and isinstance(first.new, tree.ATOMS):
        text += f" from {first.old!r:.40} to {first.new!r:.40}"
    return text + (f", and {len(changes) - 1} more" if changes[1:] else "")
