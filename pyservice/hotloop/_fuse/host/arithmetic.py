"""Python's arithmetic on numbers that change between steps, as a straight-line program.

It works on one list of numbers. That starts with the inputs, which are the call's leaves and then
the numbers at each symbolic location, and each line appends its result. A line on whose value the
step relied, as a branch does, is also a guard.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from hotloop._fuse.source import Place, here
from hotloop._fuse.tree import same

# How the step relied on a value: its own code branched on it, or anything else needed it as it is.
Reliance: TypeAlias = Literal["branch", "value"] | None


class Formula(NamedTuple):
    """Reads a value from the list. `sources` are the inputs on which that value depends."""

    read: Callable[[Sequence[Any]], Any]
    sources: frozenset[int]


def constant(value: object) -> Formula:
    return Formula(lambda numbers: value, frozenset())


def input_at(index: int) -> Formula:
    return Formula(operator.itemgetter(index), frozenset([index]))


class Line(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Callable[[Sequence[Any]], Any], ...]
    recorded: object  # the result in the recording, whose type it must keep
    reliance: Reliance  # unless `None`, it must keep that value too
    sources: frozenset[int]
    place: Place


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    inputs: int
    lines: tuple[Line, ...]

    def run(self, numbers: list[Any]) -> Line | None:
        """Append each line's result to the inputs in `numbers`. Return the first guard to fail."""
        for line in self.lines:
            try:
                value = line.function(*[read(numbers) for read in line.operands])
            except (ArithmeticError, ValueError):  # recording again will raise it for the user
                return line
            if type(value) is not type(line.recorded):
                return line
            if line.reliance is not None and not same(value, line.recorded):
                return line
            numbers.append(value)
        return None


class ArithmeticRecorder:
    """`inputs` must be set before the first line is added."""

    def __init__(self) -> None:
        self.inputs = 0
        self._lines: list[Line] = []

    def add(
        self,
        function: Callable[..., Any],
        operands: Sequence[Formula],
        result: object,
        reliance: Reliance = None,
    ) -> Formula:
        sources = frozenset[int]().union(*(x.sources for x in operands))
        reads = tuple(x.read for x in operands)
        self._lines.append(Line(function, reads, result, reliance, sources, here()))
        return Formula(operator.itemgetter(self.inputs + len(self._lines) - 1), sources)

    def finish(self) -> Arithmetic:
        return Arithmetic(self.inputs, tuple(self._lines))
