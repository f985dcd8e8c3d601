"""Finds what a step has assigned in the batches that it was given, of which it only got copies."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.host.handed import Contents, contents
from hotloop._fuse.host.snapshots import MISSING


class Edit(NamedTuple):
    container: int  # its place in the order in which `tree.flatten` lists containers
    key: Hashable
    value: object


class GivenTree:
    """Make one before the step gets `value`."""

    def __init__(self, value: object, opens: Callable[[object], bool]) -> None:
        self._containers: list[object] = []
        tree.flatten(value, [], self._containers, opens)
        self._before = list(map(contents, self._containers))
        self._is_batch = [
            any(map(torch.is_tensor, tree.flat(x, opens).leaves)) for x in self._containers
        ]

    def edits(self) -> list[Edit] | None:
        """Return `None` if a list has changed, or anything that holds no tensor, such as a log."""
        found = []
        for index, (container, before) in enumerate(
            zip(self._containers, self._before, strict=True)
        ):
            changed = list(_changed(before, contents(container)))
            if changed and (isinstance(container, list) or not self._is_batch[index]):
                return None
            found += [Edit(index, *x) for x in changed]
        return found


def _changed(before: Contents, after: Contents) -> Iterator[tuple[Hashable, object]]:
    for key in {**before, **after}:
        if not tree.same(before.get(key, MISSING), new := after.get(key, MISSING)):
            yield key, new


def apply(containers: Sequence[Any], index: int, key: Any, value: object) -> None:
    """Repeat an edit in the real container. The steps of a `run` have none of their own."""
    if not containers:
        return
    is_mapping = isinstance(container := containers[index], MutableMapping)
    if value is MISSING:
        (operator.delitem if is_mapping else delattr)(container, key)
    else:
        (operator.setitem if is_mapping else setattr)(container, key, value)
