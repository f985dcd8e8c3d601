"""Python's arithmetic on numbers that change between steps, as a straight-line program.

It works on one list of numbers. That starts with the inputs, which are the call's leaves and then
the numbers at each symbolic location, and each line appends its result. A line on whose value the
step relied, as a branch does, is also a guard.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from hotloop._fuse.host import codegen
from hotloop._fuse.source import Place, here
from hotloop._fuse.tree import same

# How the step relied on a value: its own code branched on it, or anything else needed it as it is.
Reliance: TypeAlias = Literal["branch", "value"] | None
# Among a formula's sources: it needs the result of a host call, and one that is there only once the
# program has run.
HOST, LATE = -1, -2


class Formula(NamedTuple):
    """Reads a value from the list. `sources` are the inputs on which that value depends."""

    read: Callable[[Sequence[Any]], Any]
    sources: frozenset[int]


def constant(value: object) -> Formula:
    return Formula(functools.partial(_constant, value), frozenset())


def _constant(value: object, numbers: Sequence[Any]) -> object:
    return value


def expression(code: codegen.Function, read: Callable[[Sequence[Any]], Any]) -> str:
    """Return source that does what `read` does, for a function that has the list as `numbers`."""
    if type(read) is functools.partial and read.func is _constant:
        return code(read.args[0])
    if type(read) is operator.itemgetter:
        return f"numbers[{read(range(1 << 62))}]"
    return f"{code(read)}(numbers)"


def input_at(index: int) -> Formula:
    return Formula(operator.itemgetter(index), frozenset([index]))


def combined(function: Callable[..., Any], parts: Sequence[Formula]) -> Formula:
    reads, sources = [x.read for x in parts], frozenset[int]().union(*(x.sources for x in parts))
    return Formula(lambda numbers: function(*[read(numbers) for read in reads]), sources)


class Line(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Callable[[Sequence[Any]], Any], ...]
    recorded: object  # the result in the recording, whose type it must keep
    reliance: Reliance  # unless `None`, it must keep that value too
    sources: frozenset[int]
    place: Place

    def evaluate(self, numbers: Sequence[Any]) -> tuple[Any] | None:
        """Return its result in a tuple, or `None` if that is not what the step relied on."""
        try:
            value = self.function(*[read(numbers) for read in self.operands])
        except (ArithmeticError, ValueError):  # recording again will raise it for the user
            return None
        if type(value) is not type(self.recorded):
            return None
        return (value,) if self.reliance is None or same(value, self.recorded) else None


class Arithmetic:
    def __init__(self, inputs: int, lines: tuple[Line, ...]) -> None:
        self.inputs, self.lines = inputs, lines

    def write(self, code: codegen.Function) -> None:
        """Add what `run` does to a function, which then returns `None` if a guard fails."""
        if not self.lines:
            return
        code.enter("try:")
        for line in self.lines:
            operands = ", ".join(expression(code, x) for x in line.operands)
            code.add(f"numbers.append(value := {code(line.function)}({operands}))")
            kind, recorded = type(line.recorded), code(line.recorded)
            if line.reliance is None:
                code.require(f"type(value) is {code(kind)}")
            elif kind is bool:
                code.require(f"value is {recorded}")
            else:
                code.require(f"{code(same)}(value, {recorded})")
        code.leave()
        code.add("except (ArithmeticError, ValueError): return None")

    def run(self, numbers: list[Any]) -> Line | None:
        """Append each line's result to the inputs in `numbers`. Return the first guard to fail."""
        for line in self.lines:
            if (value := line.evaluate(numbers)) is None:
                return line
            numbers += value
        return None


class ArithmeticRecorder:
    """`inputs` must be set before the first line is added.

    A line that needs a host call's result can't run ahead of that call, so it goes to `on_host`.
    """

    def __init__(self, on_host: Callable[[Line], Formula]) -> None:
        self.inputs, self._on_host = 0, on_host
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
        line = Line(function, reads, result, reliance, sources, here())
        if HOST in sources:
            return self._on_host(line)
        self._lines.append(line)
        return Formula(operator.itemgetter(self.inputs + len(self._lines) - 1), sources)

    def finish(self) -> Arithmetic:
        return Arithmetic(self.inputs, tuple(self._lines))
