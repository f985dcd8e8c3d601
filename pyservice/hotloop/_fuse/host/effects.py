"""Sorts what a step changed in Python into what a call can repeat, and what must be refused.

A call can repeat two kinds of change. An assignment sets a location to a bool, to `None`, or to
numbers that Python can work out. A slot is a location where the step stores new tensors.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.host.bytecode import tests_for_none
from hotloop._fuse.host.instructions import instructions
from hotloop._fuse.host.native_calls import ITERATOR, RANDOM
from hotloop._fuse.host.native_state import CACHE
from hotloop._fuse.host.numbers import Item, Symbol
from hotloop._fuse.host.snapshots import (
    HOOKS,
    MISSING,
    WHOLE,
    Change,
    ContentSnapshot,
    DictSnapshot,
    NewKeys,
    Snapshot,
    TensorSnapshot,
    layout_of,
)
from hotloop._fuse.host.tracer import HostTrace
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place

COUNT_OUTSIDE = (
    "Change it outside the fused function, or keep it in a tensor that the step updates in place."
)
_LOG = "Return the value, and store it outside the fused function."


class ChangeError(RefusalError):
    """Refuses a change. Snapshots don't tell which line made it, so the caller must find that."""

    def __init__(self, change: Change, what: str, remedy: str) -> None:
        super().__init__(what, remedy)
        self.change = change


class Effects(NamedTuple):
    assignments: list[Change]
    slots: list[Change]


def holds_numbers(value: object) -> bool:
    """Whether it is a number or a symbol, or a tuple or list of nothing else."""
    items = value if type(value) is tuple or type(value) is list else [value]
    return bool(items) and all(type(x) in tree.NUMBERS or type(x) is Symbol for x in items)


def line_that_names(trace: HostTrace, path: str) -> Place | None:
    """Return a line of the step that names the end of `path`, as a guess at who changed it."""
    for name in reversed(re.findall(r"\w+", path)):
        for code in trace.user_codes:
            for each in instructions(code):
                if each.argval == name and each.line:
                    return Place(code.co_filename, each.line)
    return None


def new_objects(trace: HostTrace, spec: tree.Spec) -> Iterator[object]:
    """Yield the opaque objects in `spec` that the step made. A call couldn't make them again."""
    for value in tree.objects(spec):
        is_known = id(value) in trace.walk.seen or isinstance(value, type) or value is MISSING
        if not is_known:
            yield value


def classify(trace: HostTrace) -> Effects:
    """Sort the step's changes, and raise a `ChangeError` for one that is of neither kind."""
    effects = Effects([], [])
    for change in trace.changes:
        # An import, and the note that `copy` leaves on a class, happen once in eager code too.
        if type(change.new) is ModuleType or change.path.endswith(".__slotnames__"):
            continue
        if isinstance(change.snapshot, ContentSnapshot) and type(change.snapshot.owner) is CACHE:
            continue  # a full cache drops an item for each that it gains
        (effects.slots if _is_slot(trace, change) else effects.assignments).append(change)
    return effects


def refusals(trace: HostTrace) -> list[ChangeError]:
    """Return an error for every change that `classify` would refuse."""
    found = []
    for change in trace.changes:
        try:
            classify(dataclasses.replace(trace, changes=(change,)))
        except ChangeError as error:
            found.append(error)
    return found


def without_scratch(changes: list[Change]) -> tuple[Change, ...]:
    """Leave out a dict that the step finds empty, and replaces with another empty one.

    Call it once the changes are undone. What such a dict held meanwhile is of no later use.
    """
    dicts = (
        x for x in changes if type(x.old) is type(x.new) and type(x.new) in (dict, defaultdict)
    )
    scratch = {id(x.old) for x in dicts if not x.old and not x.new and id(x.new) != id(x.old)}
    return tuple(x for x in changes if not scratch & {id(x.old), id(x.snapshot.owner)})


def new_keys(changes: Iterable[Change]) -> NewKeys:
    added: dict[Snapshot, list[Hashable]] = defaultdict(list)
    for snapshot, key, old, _ in changes:
        if (
            old is MISSING
            and isinstance(snapshot, DictSnapshot)
            and not isinstance(snapshot.holder, type)
        ):
            added[snapshot].append(key)
    return tuple((x.owner, tuple(keys)) for x, keys in added.items() if keys[1:])


def makes_state(trace: HostTrace) -> bool:
    """Whether the step builds a part of the model where there was none.

    That is a layer, an optimiser, a parameter, or a cache of views of the parameters.
    """
    new = [x.new for x in trace.changes if x.old is None or x.old is MISSING]
    made = list(map(type, new))
    if any(_caches_views(x, trace) for x in new):
        return True
    if any(issubclass(x, torch.nn.Module | torch.optim.Optimizer) for x in made):
        return True
    is_tested = any(tests_for_none(x) or "hasattr" in x.co_names for x in trace.user_codes)
    return is_tested and torch.nn.Parameter in made


def _caches_views(value: object, trace: HostTrace) -> bool:
    if not list(new_objects(trace, tree.flat(value).spec)):
        return False
    tensors = [x for x in tree.flat(value, lambda x: True).leaves if isinstance(x, torch.Tensor)]
    state = {x.layout[0] for x in trace.walk.tensors.values()}
    return bool(tensors) and all(layout_of(_unwrapped(x))[0] in state for x in tensors)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _is_slot(trace: HostTrace, change: Change) -> bool:
    snapshot, key, old, new = change

    def refuse(what: str, remedy: str) -> ChangeError:
        return ChangeError(change, what.format(f"`{change.path}`"), remedy)

    if isinstance(snapshot, ContentSnapshot):
        if snapshot.generator:
            raise refuse("draws from Python's or NumPy's random generator {}", RANDOM)
        if snapshot.write is None:
            raise refuse("takes an item from the iterator {}", ITERATOR)
        raise refuse("changes {}", "Make it a tensor, and update that in place.")
    if key is WHOLE:
        raise refuse("changes {}, which later steps would not repeat", _LOG)
    if isinstance(snapshot, TensorSnapshot):
        if key in HOOKS:
            raise refuse("adds a hook with {} on every step", "Register it once, outside.")
        if key == "grad_fn":
            raise refuse("leaves a gradient history in {}", "Write to it under torch.no_grad().")
        if key == "data" and (new.shape, new.dtype) != (old.shape, old.dtype):
            raise refuse("changes the shape or dtype of {}", "Do that outside the fused function.")
        if key != "requires_grad":
            return True
    had_tensors = any(map(_is_computed, tree.flat(old).leaves))
    if new is None or new is MISSING or type(new) is bool:
        return had_tensors
    spec, after = tree.flat(new)
    if (
        holds_numbers(new)
        and not had_tensors
        and (type(new) is not list or id(new) not in trace.walk.seen)
    ):
        return False
    is_reset = had_tensors and type(new) in tree.NUMBERS  # as a running total is
    if not (is_reset or any(map(_is_computed, after))) or any(type(x) is Symbol for x in after):
        raise refuse("changes {}, which later steps would not repeat", COUNT_OUTSIDE)
    if id(new) in trace.walk.seen:
        raise refuse("points {} at an object that existed before", "Use copy_(), or clone() it.")
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) != len(new):
        raise refuse("changes the length of {}", _LOG)
    for value in new_objects(trace, spec):
        raise refuse(f"stores a new {type(value).__name__} in {{}}", "Keep it in a local variable.")
    return True


def _is_computed(leaf: tree.Leaf) -> bool:
    return isinstance(leaf, torch.Tensor) or type(leaf) is Item
