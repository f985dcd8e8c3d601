"""Splits a step that touches a few rows of large tables, so that only those rows need be moved.

One program works out which rows the step touches. The caller copies them to a *page*, and the
second program takes the step with that page in place of the table. If the step writes to the table,
the caller then copies the page back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from . import ops
from ._encode import Encoded, Port, reachable
from ._graph import Graph
from ._value import Value

Gather = Callable[[Value, Value], Value]
_SCATTERS = ("scatter", "scatter_add")
_SPARSITY = 8  # a table is paged if it has this many elements for each that a step touches


class Table(NamedTuple):
    """A port whose memory is taken as rows of `width` elements, of which a step touches `rows`."""

    port: str
    width: int
    rows: int
    is_written: bool

    @property
    def ids(self) -> str:
        """The port of the rows' numbers: an output of the first program, and data of the second."""
        return f"{self.port}.ids"

    @property
    def page(self) -> str:
        return f"{self.port}.page"

    @property
    def new_page(self) -> str:
        return f"{self.port}.new_page"


class Split(NamedTuple):
    finder: Encoded
    step: Encoded
    tables: tuple[Table, ...]
    decided: tuple[str, ...]
    """The ports of other integers that the first program puts out, and the second takes."""
    looks_ahead: bool
    """Whether the pages of many steps can be read before any is taken."""


class _Uses(NamedTuple):
    versions: set[Value]
    """The table, its reshapes, and what scatters make of those."""
    accesses: list[Value]
    """The gathers from those, and the scatters."""


def split(graph: Graph, candidates: Collection[str], gather: Gather) -> Split | None:
    """Page those of the ports `candidates` that can be, or return `None` if none can.

    `gather` reads rows of a view, such as some columns of a table, from the table itself.
    """
    new = dict[Value, Value]()
    for value in _needed(graph.ports, graph.checks):
        args = tuple(new[x] for x in value.args)
        new[value] = gather(*args) if value.op == "gather" else value.with_args(args)
    ports, checks = _replaced(graph.ports, graph.checks, new)
    values = _needed(ports, checks)
    found = {name: _uses(ports, values, name) for name in candidates}
    paged = {name: uses for name, uses in found.items() if uses is not None}
    # A table that decides which rows are touched must be there before any page is.
    needed = _inputs(x.args[1] for uses in paged.values() for x in uses.accesses)
    paged = {name: uses for name, uses in paged.items() if name not in needed}
    if not paged:
        return None

    tables, finder, step = [], dict[str, Port](), dict[str, Port]()
    pages = _Pages()
    for name, uses in paged.items():
        width = math.gcd(*(x.shape[1] for x in uses.accesses))
        ids = [_narrow_ids(x, width) for x in uses.accesses]
        table = Table(name, width, sum(x.size for x in ids), ports[name].is_written)
        joined = ops.concatenate(ids, 0)
        finder[table.ids] = Port("output", joined, joined)
        step |= pages.add(table, ports[name].value, uses)
        tables.append(table)
    read = _inputs(x.value for x in finder.values())
    for name, (role, value, _) in ports.items():
        if name in read:
            finder[name] = Port("data" if role == "data" else "hyper", value, value)

    decided = {
        f"decided.{i}": value for i, value in enumerate(_inexact(x.value for x in finder.values()))
    }
    step |= {name: pages.given(value) for name, value in decided.items()}
    new = pages.rebuilt(values)
    new_ports, new_checks = _replaced(ports, checks, new)
    step |= {name: port for name, port in new_ports.items() if name not in paged}
    for table in (x for x in tables if x.is_written):
        rows = pages.rows_of(table, new[ports[table.port].update])
        step[table.new_page] = Port("output", rows, rows)
    changes = any(ports[name].is_written for name in (*read, *paged))
    encoded = graph.encoded(step, new_checks)
    used = {name: x for name, x in decided.items() if name in encoded.structure.names}
    finder |= {name: Port("output", x, x) for name, x in used.items()}
    return Split(graph.encoded(finder, {}), encoded, tuple(tables), tuple(used), not changes)


def _inexact(ids: Iterable[Value]) -> list[Value]:
    """The integers behind `ids` that come from floats.

    Two programs may round differently, so they would not always agree on these.
    """
    rounded = set[Value]()
    values = reachable(ids)
    for value in values:
        if value.args and (value.is_float or not rounded.isdisjoint(value.args)):
            rounded.add(value)
    integers = (torch.int32, torch.int64)
    return [x for x in values if x in rounded and type(x) is Value and x.dtype in integers]


def _needed(ports: Mapping[str, Port], checks: Mapping[Value, str]) -> list[Value]:
    return reachable([*checks, *(x.update for x in ports.values() if x.is_written)])


def _replaced(
    ports: Mapping[str, Port], checks: Mapping[Value, str], new: Mapping[Value, Value]
) -> tuple[dict[str, Port], dict[Value, str]]:
    new_ports = {name: Port(x.role, *(new.get(y, y) for y in x[1:])) for name, x in ports.items()}
    return new_ports, {new[flag]: message for flag, message in checks.items()}


def _inputs(roots: Iterable[Value]) -> set[str]:
    return {value.attrs[0] for value in reachable(roots) if value.op == "input"}


def _uses(ports: Mapping[str, Port], values: list[Value], name: str) -> _Uses | None:
    """How a step uses a table, if only by gathers and scatters of a few rows."""
    table = ports[name]
    versions, accesses = {table.value}, []
    for value in values:
        if versions.isdisjoint(value.args):
            continue
        if value.op not in ("reshape", "gather", *_SCATTERS) or versions & {*value.args[1:]}:
            return None
        versions |= {value} if value.op != "gather" else set()
        accesses += [value] if value.op != "reshape" else []
    others = (x.update for key, x in ports.items() if key != name and x.is_written)
    if not accesses or table.update not in versions or not versions.isdisjoint(others):
        return None
    if not table.is_written and any(x.op in _SCATTERS for x in accesses):  # on a clone
        return None
    if not _inputs(x.args[1] for x in accesses) <= ports.keys():  # they vary within a loop
        return None
    touched = sum(x.args[1].size * x.shape[1] for x in accesses)
    return _Uses(versions, accesses) if _SPARSITY * touched <= table.value.size else None


def _is_valid(access: Value) -> Value:
    ids = access.args[1]
    return (ids >= 0) & (ids < access.args[0].shape[0])


def _narrow_ids(access: Value, width: int) -> Value:
    """The rows of `width` elements that make up those which `access` names, or the nearest."""
    ids, parts = access.args[1], access.shape[1] // width
    last = access.args[0].shape[0] - 1
    nearest = ops.where(ids < 0, 0, ops.where(ids < last, ids, last))
    return ops.flatten(ops.unsqueeze(nearest, 1) * parts + ids.graph.iota(parts))


class _Pages:
    """Builds a step again, with each table's page in its place."""

    def __init__(self) -> None:
        self._new: dict[Value, Value] = {}
        self._versions: set[Value] = set()
        self._spans: dict[Value, tuple[Table, int, int]] = {}  # each access's rows in its page
        self._places: dict[Table, Value] = {}

    def add(self, table: Table, whole: Value, uses: _Uses) -> dict[str, Port]:
        """Return the ports that take the table's place."""
        graph, start = whole.graph, 0
        page = graph.placeholder((table.rows, table.width), whole.dtype)
        self._new[whole] = page
        self._versions |= uses.versions
        for access in uses.accesses:
            count = access.args[1].size * access.shape[1] // table.width
            self._spans[access], start = (table, start, count), start + count
        ports = {table.page: Port("data", page, page)}
        if table.is_written:
            # A row may be in the page many times. All reads and writes go to the first.
            ids = graph.placeholder((table.rows,), torch.int64)
            self._places[table], ports[table.ids] = ops.first_position(ids), Port("data", ids, ids)
        return ports

    def given(self, value: Value) -> Port:
        """Return a port that takes the place of `value`."""
        self._new[value] = given = value.graph.placeholder(value.shape, value.dtype)
        return Port("data", given, given)

    def rebuilt(self, values: list[Value]) -> dict[Value, Value]:
        new = self._new
        for value in (x for x in values if x not in new):
            args = tuple(new[x] for x in value.args)
            if value in self._spans:
                new[value] = self._access(value, *args)
            else:
                new[value] = args[0] if value in self._versions else value.with_args(args)
        return new

    def _access(self, access: Value, page: Value, _: Value, rows: Value | None = None) -> Value:
        table, start, count = self._spans[access]
        if not table.is_written:
            return ops.reshape(ops.narrow(page, 0, start, count), access.shape)
        places = ops.narrow(self._places[table], 0, start, count)
        if rows is None:
            return ops.reshape(ops.gather(page, places), access.shape)
        places = ops.reshape(places, (rows.shape[0], count // rows.shape[0]))
        places = ops.flatten(ops.where(ops.unsqueeze(_is_valid(access), 1), places, -1))
        rows = ops.reshape(rows, (count, table.width))
        return ops.scatter(page, places, rows, add=access.op == "scatter_add")

    def rows_of(self, table: Table, page: Value) -> Value:
        """The page to copy back, in which all copies of a row are equal again."""
        return ops.gather(page, self._places[table])
