"""A record of what a check looked at, which tells cheaply whether the check must run again.

Inspecting a model takes milliseconds, and an update far less. So an inspection notes everything
that it read, and later calls only compare those notes with the present, in loops that run in C.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from operator import getitem, is_
from typing import Any, TypeVar

_T = TypeVar("_T")


class Snapshot:
    """The sizes of some containers, and the identities of some entries and attributes."""

    def __init__(self) -> None:
        self._noted: set[tuple[object, ...]] = set()
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._tables: list[Any] = []
        self._keys: list[object] = []
        self._entries: list[object] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []

    def size(self, container: Sized) -> int:
        """Return `len(container)`, and note it."""
        if self._is_new("size", id(container)):
            self._sized.append(container)
            self._sizes.append(len(container))
        return len(container)

    def entry(self, table: Mapping[str, _T] | Sequence[_T], key: str | int) -> _T:
        """Return `table[key]`, and note which object it is."""
        value: _T = table[key]  # type: ignore[index]
        if self._is_new("entry", id(table), key):
            self._tables.append(table)
            self._keys.append(key)
            self._entries.append(value)
        return value

    def items(self, values: Sequence[_T]) -> list[_T]:
        """Return a list's items, and note its length and each of them."""
        return [self.entry(values, index) for index in range(self.size(values))]

    def attribute(self, owner: object, name: str) -> Any:
        """Return `getattr(owner, name)`, and note which object it is."""
        value = getattr(owner, name)
        if self._is_new("attribute", id(owner), name):
            self._owners.append(owner)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def is_current(self) -> bool:
        """Whether everything that was noted is still as it was."""
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(is_, map(getitem, self._tables, self._keys), self._entries))
                and all(map(is_, map(getattr, self._owners, self._names), self._attributes))
            )
        except (LookupError, AttributeError):
            return False

    def _is_new(self, *note: object) -> bool:
        is_new = note not in self._noted
        self._noted.add(note)
        return is_new
