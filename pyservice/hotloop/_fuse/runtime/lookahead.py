"""Does Python's arithmetic for many steps ahead, so that the engine can take them in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hotloop._fuse import tree
from hotloop._fuse.runtime.variant import Variant

MOST_STEPS = 4096  # whose numbers are held at once


class Columns(NamedTuple):
    """The leaves that have a number for each step, from `hotloop.each`, and the current step."""

    values: Mapping[int, Sequence[float]]
    start: int = 0

    def fill(self, leaves: list[Any], ahead: int = 0) -> list[Any]:
        for index, column in self.values.items():
            leaves[index] = column[self.start + ahead]
        return leaves


def numbers_ahead(
    variant: Variant, first: list[Any], columns: Columns, steps: int
) -> list[list[Any]]:
    """Return the numbers of as many of the next `steps` steps as the variant holds for."""
    counters, inputs = variant.interface.counters, variant.preconditions.arithmetic.inputs
    # Ports that the program reads once for all steps must keep their values.
    once = [x.formula.read for x in variant.interface.numbers.values() if x.formula.sources]
    once = [] if variant.hints.numbers_per_step else once
    rows = [first]
    for ahead in range(1, min(steps, MOST_STEPS)):
        numbers = columns.fill(counters.advance(rows[-1], inputs), ahead)
        if variant.matcher.check_numbers(numbers) is not None:
            break
        if not all(tree.same(read(numbers), read(first)) for read in once):
            break
        rows.append(numbers)
    return rows
