"""The variants for one signature of arguments, and what their cache misses have taught."""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from hotloop._fuse import audit, tree
from hotloop._fuse.capture.hints import SETTINGS, Hints
from hotloop._fuse.host.snapshots import WHOLE, Change, TensorSnapshot
from hotloop._fuse.runtime.matching import CacheMiss
from hotloop._fuse.runtime.variant import Variant


class Entry(NamedTuple):
    variant: Variant
    clock: audit.AuditClock


class Bucket:
    """Its `entries` have the latest used first."""

    def __init__(self, hints: Hints) -> None:
        self.entries: list[Entry] = []
        self.hints = hints
        self._misses: Counter[Hashable] = Counter()

    def changing_containers(self, miss: CacheMiss) -> list[object]:
        """Return the arrays, and lists of plain data, that have now changed a second time."""
        wholes = (x for x in miss.changes if x.key is WHOLE and _holds_data(x.snapshot.owner))
        found = [x.snapshot.owner for x in wholes if self._again(x.location.identity)]
        replaced = (x for x in miss.changes if type(x.old) is type(x.new) is np.ndarray)
        found += [x.old for x in replaced if self._again(x.location.identity)]
        return [x for x in found if id(x) not in self.hints.constant]

    def learn(self, miss: CacheMiss) -> None:
        """Make what keeps changing an input. That may cost a compile, so once is not enough."""
        hints = self.hints
        arguments = {x for x in miss.arguments if self._again(x) and x not in hints.constant}
        numbers, tensors = dict(hints.numbers), dict(hints.tensors)
        for change in miss.changes:
            snapshot, key, old, new = change
            if key is WHOLE or isinstance(snapshot, TensorSnapshot):
                continue
            identity = change.location.identity
            if _is_numeric(old) and _is_numeric(new) and identity not in hints.constant:
                if self._again(identity) or key in SETTINGS:
                    numbers[identity] = change.location
            elif type(old) is type(new) is torch.Tensor and self._again(identity):
                tensors[identity] = change.location
        self.hints = dataclasses.replace(
            hints, arguments=hints.arguments | arguments, numbers=numbers, tensors=tensors
        )

    def _again(self, what: Hashable) -> bool:
        self._misses[what] += 1
        return self._misses[what] > 1


def _is_numeric(value: object) -> bool:
    return tree.NUMBERS.issuperset(map(type, value if type(value) is tuple else [value]))


def _holds_data(value: object) -> bool:
    if type(value) is list or type(value) is deque:
        return not any(isinstance(x, torch.Tensor | torch.nn.Module) for x in islice(value, 100))
    return type(value) is np.ndarray


def may_return(change: Change) -> bool:
    """A variant is kept for a flag or a number to come back, but not for a replaced object."""
    return change.key == "requires_grad" or isinstance(change.old, tree.ATOMS)
