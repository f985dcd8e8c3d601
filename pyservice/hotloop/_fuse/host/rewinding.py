"""Puts the host's own objects back as they were, so that `verify` can take a step a second time."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch

from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.native_calls import is_numeric
from hotloop._fuse.host.snapshots import Location
from hotloop._fuse.host.walk import StateWalk

_DATA = (list, tuple, dict, set, frozenset, deque, np.ndarray, np.generic, torch.Tensor, type)
_DRAWING = ("random", "numpy.random")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Bookmark:
    """The contents of some logs, arrays and generators, as they are now."""

    def __init__(self, values: Iterable[tuple[object, str]]) -> None:
        self.values, self._walk = list(values), StateWalk()
        for value, path in self.values:
            self._walk.add(value, path)

    @classmethod
    def at(cls, locations: Iterable[Location]) -> Bookmark:
        return cls((x.get(), x.path) for x in locations)

    def restore(self) -> None:
        with torch_function_off():
            self._walk.undo(list(self._walk.changes()))

    def lasting(self) -> str | None:
        """Return the path of an object whose use can't be undone, such as a file or an iterator."""
        return next((path for x, path in self._walk.seen.values() if not _is_undoable(x)), None)


def _is_undoable(value: object) -> bool:
    owner = getattr(value, "__self__", value) if callable(value) else value
    if isinstance(owner, _GENERATORS):
        return not isinstance(owner, random.SystemRandom)
    is_clock = owner is time and value is not time.sleep
    is_method = callable(value) and str(getattr(value, "__module__", "")).startswith(_DRAWING)
    return isinstance(owner, _DATA) or is_numeric(value) or is_clock or is_method
