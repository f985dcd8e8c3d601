"""Watches a dict's entries in memory, where its version is no help.

`model.train()` and `model.eval()` give each layer's attributes a new version, though a step always
finds the same ones. As in `words`, no layout is trusted: a table is used only if it shows exactly
the dict's own objects.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from hotloop._fuse.host.dict_versions import is_versioned
from hotloop._fuse.host.words import WORD, Words, probed_words, unversioned_fields, word

_MOST_ENTRIES = 64
_HEADER = 4  # the words of a table of keys that give its size


class Place(NamedTuple):
    """The arguments of `Words.expect`."""

    address: int
    at: int
    value: int
    level: int


def places_of(mapping: dict[Any, Any]) -> list[Place] | None:
    """Return the words that tell which object each key has. They don't tell the keys' order."""
    if not (type(mapping) is dict and is_versioned(mapping) and 0 < len(mapping) <= _MOST_ENTRIES):
        return None
    if len(fields := unversioned_fields()) != 3:
        return None
    body = [Place(id(mapping), at, word(id(mapping), at), 0) for at in fields]
    length, keys, values = (x.value for x in body)
    try:
        entries = _apart(mapping, values) if values else _with_keys(mapping, keys)
    except (LookupError, RuntimeError):  # another thread is changing it
        return None
    return body + entries if entries and length == len(mapping) else None


def _apart(mapping: dict[Any, Any], address: int) -> list[Place] | None:
    """The instances of a class share their keys, and each has an array of values, with gaps."""
    found: list[int] = []
    while (missing := len(mapping) - sum(map(bool, found))) > 0 and len(found) < _MOST_ENTRIES:
        found += probed_words(address + WORD * len(found), missing)
    if sorted(filter(None, found)) != sorted(map(id, mapping.values())):
        return None
    return [Place(address, at, value, 1) for at, value in enumerate(found)]


def _with_keys(mapping: dict[Any, Any], address: int) -> list[Place] | None:
    """A new table may get the address of an old one, so its size is compared first."""
    found = probed_words(address, (mapping.__sizeof__() - dict.__basicsize__) // WORD)
    pairs = {pair: at for at, pair in enumerate(pairwise(found))}
    starts = [pairs[id(key), id(value)] for key, value in mapping.items()]
    held = {*map(id, mapping), *map(id, mapping.values())}
    if min(starts) < _HEADER:
        return None
    header = [Place(address, at, found[at], 1) for at in range(_HEADER)]
    return header + [Place(address, at, x, 2) for at, x in enumerate(found) if x in held]


class EntryWatch:
    """Watches some dicts, but not one that has changed though a step couldn't tell.

    The caller must keep alive the values that matter, so that no other object gets their address.
    """

    def __init__(self) -> None:
        self._restless: set[int] = set()
        self.watch([])

    def watch(self, mappings: list[dict[Any, Any]]) -> set[int]:
        """Watch as many of `mappings` as possible from now on, and return the ids of those."""
        found = [(x, places_of(x)) for x in mappings if id(x) not in self._restless]
        self._watched = [(x, places) for x, places in found if places is not None]
        words = Words()
        for mapping, places in self._watched:
            words.keep(mapping, *mapping)
            for place in places:
                words.expect(*place)
        self.is_same = words.check()
        return {id(x) for x, _ in self._watched}

    def give_up_changed(self) -> None:
        """Call this when no change matters. The next `watch` leaves out the dicts that have one."""
        if self._watched and not self.is_same():
            self._restless |= {id(x) for x, places in self._watched if places_of(x) != places}
            self._watched = []
