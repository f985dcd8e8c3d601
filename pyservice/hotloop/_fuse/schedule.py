"""Cuts a `run` into stretches of steps whose arguments have one spec.

Only `hotloop.each` can make specs differ: a bool or a string is part of the spec, and a number is a
leaf, whose values over a stretch form a column.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hotloop._each import Each
from hotloop._fuse import tree
from hotloop._fuse.runtime.lookahead import Columns


class Stretch(NamedTuple):
    """The arguments of `steps` steps. Their tensors have a first axis of that length."""

    arguments: tree.Flat
    steps: int
    columns: Columns
    containers: Sequence[object]  # the caller's, from which the arguments were taken

    def after(self, done: int) -> Stretch:
        """Return what is left once `done` steps are taken, with the next step's numbers in it."""
        spec, leaves = self.arguments.with_tensors(lambda x: x[done:])
        columns = Columns(self.columns.values, self.columns.start + done)
        arguments = tree.Flat(spec, columns.fill(leaves))
        return Stretch(arguments, self.steps - done, columns, self.containers)

    def first(self) -> tree.Flat:
        """Return the first step's arguments."""
        return self.arguments.with_tensors(lambda x: x[0])


def stretches(arguments: tree.Flat, steps: int, containers: Sequence[object]) -> Iterator[Stretch]:
    given = [x for x in tree.objects(arguments.spec) if type(x) is Each]
    if not given:
        yield Stretch(arguments, steps, Columns({}), containers)
        return
    rows = [list(map(tree.flat, row)) for row in zip(*(x.values for x in given), strict=True)]
    start = 0
    for _, group in itertools.groupby(rows, _form):
        alike = list(group)
        filled, columns = _fill_in(arguments, slice(start, start + len(alike)), alike)
        yield Stretch(filled, len(alike), columns, containers)
        start += len(alike)


def _form(row: list[tree.Flat]) -> object:
    return [(x.spec, list(map(type, x.leaves))) for x in row]


def _fill_in(
    arguments: tree.Flat, part: slice, rows: list[list[tree.Flat]]
) -> tuple[tree.Flat, Columns]:
    """Put the values of the steps in `part` in place of each `Each`."""
    others = iter(arguments.with_tensors(lambda x: x[part]).leaves)
    given = zip(*rows, strict=True)  # for each `Each` in turn, its value on every step
    leaves: list[tree.Leaf] = []
    columns: dict[int, Any] = {}

    def fill(node: tree.Spec) -> tree.Spec | None:
        if node == tree.LEAF:
            leaves.append(next(others))
        elif type(node) is tree.Opaque and type(node.value) is Each:
            values: tuple[tree.Flat, ...] = next(given)
            for column in zip(*(x.leaves for x in values), strict=True):
                columns[len(leaves)] = column
                leaves.append(column[0])
            return values[0].spec
        return None

    spec = tree.replace(arguments.spec, fill)
    return tree.Flat(spec, leaves), Columns(columns)
