"""The report that `Fused.explain` gives."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Iterator

from hotloop._fuse.cache import VariantCache
from hotloop._fuse.host.script import Call, Check
from hotloop._fuse.host.snapshots import AttributeSnapshot, ContentSnapshot, DictSnapshot
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.source import is_library

MAX_NAMES = 40


def explain(cache: VariantCache) -> str:
    variant = cache.latest
    if variant is None:
        return " ".join([f"{cache.name}() has not been recorded yet.", *cache.history])
    report, interface, backend = variant.report, variant.interface, variant.backend
    operations, paths = report.operations, report.paths.items()
    sections = {
        f"Operations ({operations.total()})": (f"{x} ×{n}" for x, n in operations.most_common()),
        "Optimiser steps": report.optimiser_steps,
        "Updated in place": (path for port, path in paths if port in variant.states),
        "Only read": (path for port, path in paths if port not in variant.states),
        "Set after each call": [
            *(slot.path for slot in interface.slots if slot.is_stored),
            *(x.location.path for x in interface.counters.assignments),
        ],
        "Host calls before the program": _calls(interface.script.before),
        "Host calls after it": _calls(interface.script.after),
        "Checked on every step": variant.program.checks,
        "Numbers that are inputs": (x.location.path for x in variant.preconditions.symbolic),
        "Guarded values": _values(variant),
    }
    lines = [
        f"{cache.name}(): recordings: {cache.recordings}, programs: {len(cache.programs)}, "
        f"back end: {backend.name} on {backend.device}."
    ]
    lines += [_section(title, items) for title, items in sections.items()]
    lines.append(
        f"Also guarded: {len(variant.matcher.guards.snapshots)} objects and tensors, by identity "
        "and layout; the arguments' shapes; torch's modes."
    )
    lines.append(f"Audits, which record the step again and compare: {cache.audits}.")
    lines += ["Why it was recorded:", *(f"  {line}" for line in cache.history)]
    return "\n".join(filter(None, lines))


def _calls(steps: Iterable[Call | Check]) -> Iterator[str]:
    calls = (x for x in steps if isinstance(x, Call))
    return (f"{x.name} ({os.path.basename(x.place.file)}:{x.place.line})" for x in calls)


def _section(title: str, items: Iterable[str]) -> str:
    names = list(dict.fromkeys(items))
    if len(names) > MAX_NAMES:
        names[MAX_NAMES:] = [f"and {len(names) - MAX_NAMES} more"]
    text = f"{title}: {', '.join(names)}" if names else ""
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False)


def _is_librarys(table: DictSnapshot) -> bool:
    if isinstance(table.holder, type):
        return is_library(table.holder.__module__)
    return table.path.endswith(".defaults")  # an optimiser's, which its groups repeat


def _values(variant: Variant) -> Iterator[str]:
    """Yield the guarded numbers, flags and arrays, but not those of libraries."""
    for snapshot in variant.matcher.guards.snapshots:
        pairs = []
        if isinstance(snapshot, DictSnapshot) and not _is_librarys(snapshot):
            pairs = [(key, x) for key, x in snapshot.saved.items() if snapshot.watches(key)]
        elif isinstance(snapshot, AttributeSnapshot):
            pairs = [(snapshot.name, snapshot.saved)]
        elif isinstance(snapshot, ContentSnapshot):
            yield f"the contents of {snapshot.path}"
        for key, value in pairs:
            is_plain = type(value) in (bool, int, float) and not str(key).startswith("_")
            if is_plain and (value or "param_groups" not in snapshot.path):
                yield f"{snapshot.path_of(key)} = {value!r}"
