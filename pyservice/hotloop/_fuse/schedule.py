"""Cuts a `run` into stretches of steps whose arguments have one spec.

Only `hotloop.each` can make specs differ: a bool or a string is part of the spec, and a number is a
leaf, whose values over a stretch form a column.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hotloop._each import Each
from hotloop._errors import InputTypeError
from hotloop._fuse import tree
from hotloop._fuse.runtime.lookahead import Columns


class Stretch(NamedTuple):
    """The arguments of `steps` steps. Their tensors have a first axis of that length."""

    arguments: tree.Flat
    steps: int
    columns: Columns

    def after(self, done: int) -> Stretch:
        """Return what is left once `done` steps are taken, with the next step's numbers in it."""
        spec, leaves = self.arguments.with_tensors(lambda x: x[done:])
        columns = Columns(self.columns.values, self.columns.start + done)
        return Stretch(tree.Flat(spec, columns.fill(leaves)), self.steps - done, columns)

    def first(self) -> tree.Flat:
        """Return the first step's arguments."""
        return self.arguments.with_tensors(lambda x: x[0])


def stretches(arguments: tree.Flat, steps: int) -> Iterator[Stretch]:
    given = [x for x in tree.objects(arguments.spec) if type(x) is Each]
    if not given:
        yield Stretch(arguments, steps, Columns({}))
        return
    # All values are checked before the first step is taken.
    rows = [list(map(_take_apart, row)) for row in zip(*(x.values for x in given), strict=True)]
    start = 0
    for _, group in itertools.groupby(rows, _form):
        alike = list(group)
        yield _stretch(arguments, slice(start, start + len(alike)), alike)
        start += len(alike)


def _take_apart(value: object) -> tree.Flat:
    if type(value) in tree.NUMBERS:
        number: Any = value
        return tree.Flat(tree.LEAF, [number])
    flat = tree.flat(value)
    if any(isinstance(x, torch.Tensor) for x in flat.leaves):
        raise InputTypeError("each takes Python values. Pass tensors to run() with torch.stack.")
    return flat


def _form(row: list[tree.Flat]) -> object:
    return [(x.spec, list(map(type, x.leaves))) for x in row]


def _stretch(arguments: tree.Flat, part: slice, rows: list[list[tree.Flat]]) -> Stretch:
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
    return Stretch(tree.Flat(spec, leaves), len(rows), Columns(columns))
