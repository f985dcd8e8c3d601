"""A record of what a check looked at, which tells cheaply whether the check must run again.

Inspecting a model takes milliseconds, and an update far less. So an inspection notes everything
that it read, and later calls only compare those notes with the present, in loops that run in C.
Notes that are compared often become words of memory, as `fuse`'s guards do.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence, Sized
from operator import getitem, is_
from types import MappingProxyType
from typing import Any, TypeVar

from hotloop._fuse.host.codegen import Function
from hotloop._fuse.host.dict_versions import is_versioned, version_reader
from hotloop._fuse.host.words import Words

_T = TypeVar("_T")
_PATIENCE = 32  # comparisons before it is worth generating code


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
        self._generated: Callable[[], object] = bool
        self._versions: dict[int, int] = {}  # of the dicts, when their entries were noted
        self._checks = 0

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
            if is_versioned(inner := _inner(table)):
                self._versions.setdefault(id(inner), version_reader()(inner))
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
        if self._generated():
            return True
        if not self._compare():
            return False
        self._checks += 1
        if self._checks % _PATIENCE == 0:
            generated = self._generate()
            if self._compare():  # another thread may have changed something
                self._generated = generated
        return True

    def _generate(self) -> Callable[[], object]:
        """A dict that has been written to since it was noted is likely to be written to again."""
        code, words, tests = Function(), Words(), []
        for container, size in zip(self._sized, self._sizes, strict=True):
            if not words.add_length(_inner(container)):
                tests.append(f"len({code(container)}) == {size}")
        for table, key, value in zip(self._tables, self._keys, self._entries, strict=True):
            version = self._versions.get(id(inner := _inner(table)))
            if (
                version is None
                or version != version_reader()(inner)
                or not words.add_version(inner)
            ):
                tests.append(f"{code(table)}[{code(key)}] is {code(value)}")
        for owner, name, value in zip(self._owners, self._names, self._attributes, strict=True):
            if not words.add_attribute(owner, name, value):
                tests.append(f"getattr({code(owner)}, {code(name)}) is {code(value)}")
        words.require(code)
        code.enter("try:")
        code.require(*tests)
        code.add("return True")
        code.leave()
        code.add("except (LookupError, AttributeError): return None")
        return code.finish()

    def _compare(self) -> bool:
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
        self._generated = bool
        return is_new


def _inner(table: object) -> Any:
    """The dict behind a class's `vars`, or else `table` itself."""
    return gc.get_referents(table)[0] if type(table) is MappingProxyType else table
