"""Sorts what a step changed in Python into what a call can repeat, and what must be refused."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from hotloop._fuse import tree
from hotloop._fuse.entries import HOOKS, MISSING, WHOLE, Change, Digest, TensorEntry
from hotloop._fuse.numbers import Logged, Symbol
from hotloop._fuse.opaque import CACHE
from hotloop._fuse.source import Place, RefusalError, instructions
from hotloop._fuse.trial import Trial, first_line
from hotloop._fuse.watch import ITERATOR, RANDOM

_COUNT = (
    "Change it outside the fused function, or keep it in a tensor that the step updates in place."
)
_LOG = "Return the value, and store it outside the fused function."


class ChangeError(RefusalError):
    """A refusal whose line is yet to be found."""

    def __init__(self, trial: Trial, change: Change, what: str, remedy: str) -> None:
        super().__init__(what, remedy, _mention(trial, change.path))
        self.change = change


def _mention(trial: Trial, path: str) -> Place:
    """A line that names the end of `path`."""
    for name in reversed(re.findall(r"\w+", path)):
        for code in trial.recorder.watch.user_codes:
            for each in instructions(code):
                if each.argval == name and each.positions and each.positions.lineno:
                    return Place(code.co_filename, each.positions.lineno)
    return first_line(trial.function)


def foreign(trial: Trial, form: tree.Form) -> Iterator[Any]:
    """The objects in `form` that the step made, and that a call could not make again."""
    for value in tree.objects(form):
        if (
            id(value) not in trial.reach.seen
            and not isinstance(value, type)
            and value is not MISSING
        ):
            yield value


def sort(trial: Trial) -> tuple[list[Change], list[Change]]:
    """Flags that the step sets, and places where it leaves tensors."""
    flags, slots = list[Change](), list[Change]()
    for change in trial.changes:
        # An import, and copy's note on a class, happen once in eager code too.
        if type(change.new) is type(sys) or change.path.endswith(".__slotnames__"):
            continue
        if isinstance(change.entry, Digest) and type(change.entry.owner) is CACHE:
            continue  # a full cache drops an item for each that it gains
        (slots if _is_slot(trial, change) else flags).append(change)
    return flags, slots


def _is_slot(trial: Trial, change: Change) -> bool:
    entry, key, old, new = change

    def refuse(what: str, remedy: str) -> ChangeError:
        return ChangeError(trial, change, what.format(f"`{change.path}`"), remedy)

    if isinstance(entry, Digest):
        if entry.generator:
            raise refuse("draws from Python's or NumPy's random generator {}", RANDOM)
        if entry.write is None:
            raise refuse("takes an item from the iterator {}", ITERATOR)
        raise refuse("changes {}", "Make it a tensor, and update that in place.")
    if key is WHOLE:
        raise refuse("changes {}, which later steps would not repeat", _LOG)
    if isinstance(entry, TensorEntry):
        if key in HOOKS:
            raise refuse("adds a hook with {} on every step", "Register it once, outside.")
        if key == "grad_fn":
            raise refuse("leaves a gradient history in {}", "Write to it under torch.no_grad().")
        if key == "data" and (new.shape, new.dtype) != (old.shape, old.dtype):
            raise refuse("changes the shape or dtype of {}", "Do that outside the fused function.")
        if key == "data" and trial.recorder.memory.block(new).kind == "outside":
            raise refuse("points {} at another tensor's memory", "Use copy_().")
        if key != "requires_grad":
            return True
    before: list[Any] = []
    after: list[Any] = []
    tree.flatten(old, before)
    if new is None or new is MISSING or type(new) is bool:
        return any(isinstance(x, torch.Tensor) or type(x) is Logged for x in before)
    form = tree.flatten(new, after)
    computed = any(isinstance(x, torch.Tensor) or type(x) is Logged for x in after)
    if not computed or any(type(x) is Symbol for x in after):
        if _is_scheduling(trial):
            remedy = "Call scheduler.step() between calls: a new learning rate compiles nothing."
            raise refuse("changes {}, which later steps would not repeat", remedy)
        raise refuse("changes {}, which later steps would not repeat", _COUNT)
    if id(new) in trial.reach.seen:
        raise refuse("points {} at an object that existed before", "Use copy_(), or clone() it.")
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) != len(new):
        raise refuse("changes the length of {}", _LOG)
    for value in foreign(trial, form):
        raise refuse(f"stores a new {type(value).__name__} in {{}}", "Keep it in a local variable.")
    return True


def _is_scheduling(trial: Trial) -> bool:
    holders = (getattr(change.entry, "holder", None) for change in trial.changes)
    return any(isinstance(x, torch.optim.lr_scheduler.LRScheduler) for x in holders)
