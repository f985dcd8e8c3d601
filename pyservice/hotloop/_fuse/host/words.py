"""Tells that Python objects are unchanged by comparing words of their memory, all in one pass.

That costs about a nanosecond a word, where reading an attribute costs tens. Nothing here trusts a
layout: each field is found by changing it in a probe object. Where one is not found, the caller
checks in the ordinary way.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hotloop._fuse.host.codegen import Function
from hotloop._fuse.host.dict_versions import is_versioned, version_reader

WORD = 8
# An object must start with its reference count and its type, unlike in a free-threaded build.
IS_SUPPORTED = (
    sys.implementation.name == "cpython"
    and ctypes.sizeof(ctypes.c_void_p) == WORD
    and object.__basicsize__ == 2 * WORD
)
_MANAGED_DICT, _MANAGED_DICT_AT = 1 << 4, -3  # such a dict's pointer comes before the object
_TYPE_AT = 1
_MEMBERS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class _AddressSpace:
    """All memory as an array. It starts at the second word, since NumPy refuses a null pointer."""

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "data": (WORD, True), "shape": (1 << 57,), "typestr": "=u8"}


@functools.cache
def _gather() -> Callable[[Any], Any]:
    # Only the method is kept, since a debugger that printed the array would crash.
    return np.asarray(_AddressSpace()).__getitem__


def word(address: int, index: int = 0) -> int:
    """Read a word of memory that is known to be there."""
    return ctypes.c_uint64.from_address(address + WORD * index).value


def probed_word(address: int, index: int = 0) -> int:
    """Like `word`, for an address that is a guess. Raises `LookupError` if nothing is there."""
    return probed_words(address + WORD * index, 1)[0]


def probed_words(address: int, count: int) -> list[int]:
    """Read a few words through a pipe, so that the system reports what would else be a crash."""
    ends: tuple[int, ...] = ()
    try:
        ends = os.pipe()
        os.set_blocking(ends[1], False)
        size = WORD * count
        if os.write(ends[1], (ctypes.c_char * size).from_address(address)) != size:
            raise LookupError
        return memoryview(os.read(ends[0], size)).cast("Q").tolist()
    except (OSError, OverflowError) as error:
        raise LookupError from error
    finally:
        deque(map(os.close, ends), 0)


class Words:
    """Some words of memory, with the values that they must keep.

    Those of level 0 are in objects that this keeps alive. Those of a later level are reached
    through a pointer of the level before, and are read only if that is unchanged.
    """

    def __init__(self) -> None:
        self._levels: list[dict[int, int | None]] = [{}, {}, {}]
        self._alive: list[object] = []

    def keep(self, *objects: object) -> None:
        """Keep objects alive, so that no other gets the address of one."""
        self._alive += objects

    def watch(self, address: int, indices: Iterable[int], level: int = 0) -> None:
        """Watch words, for the values that they have when `require` is called."""
        self._levels[level] |= dict.fromkeys(address // WORD - 1 + i for i in indices)

    def expect(self, address: int, index: int, value: int, level: int = 0) -> None:
        self._levels[level][address // WORD - 1 + index] = value

    def require(self, code: Function) -> None:
        """Add the comparisons to a function."""
        code(self._alive)
        for level in filter(None, self._levels):
            indices = np.array(sorted(level), np.intp)
            values = _gather()(indices)
            for at, index in enumerate(indices.tolist()):
                if (value := level[index]) is not None:
                    values[at] = value
            read = f"{code(_gather())}({code(indices)})"
            code.require(f"{read}.tobytes() == {code(values.tobytes())}")

    def check(self) -> Callable[[], object]:
        """Return a function that tells whether the words are as they are now."""
        self.require(code := Function())
        code.add("return True")
        check: Callable[[], object] = code.finish()
        return check

    def add_version(self, mapping: dict[Any, Any]) -> bool:
        """Watch a dict that `is_versioned`. Like the next two, it returns whether it could."""
        return self._add(mapping, _version_at())

    def add_length(self, container: object) -> bool:
        return self._add(container, _lengths_at().get(type(container)))

    def add_attribute(self, owner: object, name: str, value: object) -> bool:
        """Watch an attribute that is in no dict, and now holds `value`."""
        kind = type(owner)
        member = next((vars(x)[name] for x in kind.__mro__ if name in vars(x)), None)
        if not IS_SUPPORTED or type(member) not in _MEMBERS:
            return False
        self.keep(owner, value, kind)
        if (at := _fields_at().get(member)) is not None:
            held = word(id(owner), at)
            places = [at] if held == id(value) or (value is None and not held) else []
        elif name == "__dict__":
            at = dict_at(kind)
            places = [at] if at is not None and word(id(owner), at) == id(value) else []
        elif "__slots__" in vars(member.__objclass__) and not kind.__itemsize__:  # type: ignore[union-attr]
            # The slot is one of the words that point to the value.
            places = [i for i in _body(owner) if word(id(owner), i) == id(value)]
        else:
            return False
        # Another class could keep the attribute elsewhere, or compute it.
        self.watch(id(owner), [_TYPE_AT, *places] if places else [])
        return bool(places)

    def _add(self, owner: object, at: int | None) -> bool:
        if at is not None:
            self.keep(owner)
            self.watch(id(owner), [at])
        return at is not None


def version_word(mapping: object) -> memoryview | None:
    """Return a live view of a dict's version, if it has one. The caller keeps the dict alive."""
    if not is_versioned(mapping) or (at := _version_at()) is None:
        return None
    return (
        memoryview((ctypes.c_char * WORD).from_address(id(mapping) + WORD * at)).cast("B").cast("Q")
    )


def unversioned_fields() -> list[int]:
    """The indices of a dict's words, but for its type and its version."""
    return [at for at in _body({}) if at not in (_TYPE_AT, _version_at())]


def _body(owner: object) -> range:
    """The indices of an object's words, after its reference count."""
    return range(1, type(owner).__basicsize__ // WORD if IS_SUPPORTED else 0)


def find_field(owner: object, changes: Iterable[int]) -> int | None:
    """Return the one word of `owner` that holds each value at the time that `changes` yields it."""
    found = list(_body(owner))
    for value in changes:
        found = [i for i in found if word(id(owner), i) == value]
    return found[0] if len(found) == 1 else None


def find_attribute(owner: object, name: str, values: Iterable[object]) -> int | None:
    """Return the word of `owner` that points to each value once it is assigned to `name`."""
    return find_field(owner, (setattr(owner, name, x) or id(x) for x in values))  # type: ignore[func-returns-value]


@functools.cache
def _version_at() -> int | None:
    probe: dict[int, int] = {}
    if not is_versioned(probe):
        return None
    return find_field(probe, (probe.update({0: i}) or version_reader()(probe) for i in range(3)))


@functools.cache
def _lengths_at() -> dict[type, int | None]:
    def lengths(probe: Any) -> Iterable[int]:
        fill = getattr(probe, "extend", None) or probe.update
        for size in (3, 11):
            fill(dict.fromkeys(range(size)))
            yield len(probe)
        # A deque's last index would follow its length, if it only changed at that end.
        next(getattr(probe, x) for x in ("popleft", "popitem", "pop") if hasattr(probe, x))()
        yield len(probe)

    probes: list[object] = [[], {}, OrderedDict(), set(), deque()]
    return {type(x): find_field(x, lengths(x)) for x in probes}


@functools.cache
def _fields_at() -> dict[object, int | None]:
    """Where built-in attributes are kept, by their descriptors."""
    first, second = (type("Probe", (), {}) for _ in range(2))
    function, other = (lambda: 0), (lambda: 1)
    probes: list[tuple[type, object, str, list[object]]] = [
        (object, first(), "__class__", [second, first]),
        (types.CellType, types.CellType(), "cell_contents", [first, second]),
        (types.FunctionType, function, "__code__", [other.__code__, function.__code__]),
        (types.FunctionType, function, "__defaults__", [(1,), (2,)]),
        (types.FunctionType, function, "__kwdefaults__", [{}, {}]),
    ]
    return {vars(kind)[name]: find_attribute(x, name, values) for kind, x, name, values in probes}


def dict_at(kind: type) -> int | None:
    """Return the word that points to the `__dict__` of an instance of `kind`."""
    if kind.__flags__ & _MANAGED_DICT:
        return _MANAGED_DICT_AT if _finds_managed_dicts() else None
    return kind.__dictoffset__ // WORD if kind.__dictoffset__ > 0 else None


@functools.cache
def _finds_managed_dicts() -> bool:
    probe = type("Probe", (), {})()
    tables: list[dict[str, object]] = [{}, {}]
    for table in tables:
        probe.__dict__ = table
        try:
            if probed_word(id(probe), _MANAGED_DICT_AT) != id(table):
                return False
        except LookupError:
            return False
    return bool(type(probe).__flags__ & _MANAGED_DICT)
