"""The report that `Fused.explain` gives."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from hotloop._fuse import tree
from hotloop._fuse.entries import Attribute, Digest, Table
from hotloop._fuse.library import Library
from hotloop._fuse.recording import Recording

MAX_NAMES = 40


def explain(library: Library) -> str:
    recording = library.latest
    if recording is None:
        return f"{library.name}() has not been recorded yet."
    ports, operations = recording.program.ports, recording.operations
    paths = recording.paths.items()
    sections = {
        f"Operations ({operations.total()})": (f"{x} ×{n}" for x, n in operations.most_common()),
        "Optimiser steps": recording.optimisers,
        "Updated in place": (path for port, path in paths if ports[port].role == "state"),
        "Only read": (path for port, path in paths if ports[port].role != "state"),
        "Set after each call": [
            *(slot.path for slot in recording.slots if slot.changed),
            *(change.path for change in recording.flags),
        ],
        "Checked on every step": dict.fromkeys(recording.program.checks),
        "Numbers that are inputs": (entry.path_of(key) for entry, key, _, _ in recording.lifted),
        "Guarded values": _values(recording),
    }
    lines = [
        f"{library.name}(): recordings: {library.recordings}, programs: {len(library.programs)}, "
        f"back end: {recording.backend}."
    ]
    lines += [_section(title, items) for title, items in sections.items()]
    lines.append(
        f"Also guarded: {len(recording.guards.entries)} objects and tensors, by identity and "
        "layout; the arguments' shapes; torch's modes."
    )
    lines += ["Why it was recorded:", *(f"  {line}" for line in library.history)]
    return "\n".join(filter(None, lines))


def _section(title: str, items: Iterable[str]) -> str:
    names = list(items)
    if len(names) > MAX_NAMES:
        names[MAX_NAMES:] = [f"and {len(names) - MAX_NAMES} more"]
    text = f"{title}: {', '.join(names)}" if names else ""
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False)


def _values(recording: Recording) -> Iterator[str]:
    """The numbers, flags and arrays, leaving out those of libraries' modules and classes."""
    for entry in recording.guards.entries:
        pairs = []
        if isinstance(entry, Table) and not isinstance(entry.holder, type):
            pairs = [(key, x) for key, x in entry.saved.items() if entry.watches(key)]
        elif isinstance(entry, Attribute):
            pairs = [(entry.name, entry.saved)]
        elif isinstance(entry, Digest):
            yield f"the contents of {entry.path}"
        for key, value in pairs:
            private = isinstance(key, str) and key.startswith("_")
            if isinstance(value, int | float) and isinstance(value, tree.ATOMS) and not private:
                yield f"{entry.path_of(key)} = {value!r}"
