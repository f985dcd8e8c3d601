"""Does Python's arithmetic for many steps ahead, so that the engine can take them in one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hotloop._fuse import tree
from hotloop._fuse.host.arithmetic import expression
from hotloop._fuse.host.codegen import Function
from hotloop._fuse.runtime.variant import Variant

MOST_STEPS = 4096  # whose numbers are held at once
_advancers: WeakKeyDictionary[Variant, Callable[..., list[Any] | None]] = WeakKeyDictionary()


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
    advance = _advancers.get(variant) or _advancers.setdefault(variant, _write_advance(variant))
    rows = [first]
    for ahead in range(1, min(steps, MOST_STEPS)):
        if (numbers := advance(rows[-1], first, columns, ahead)) is None:
            break
        rows.append(numbers)
    return rows


def _write_advance(variant: Variant) -> Callable[..., list[Any] | None]:
    """Generate a function from a step's numbers to the next's, or `None` if they don't fit."""
    code = Function("numbers, first, columns, ahead")
    code.add(f"following = numbers[:{variant.preconditions.arithmetic.inputs}]")
    for index, formula in variant.interface.counters.updates.items():
        code.add(f"following[{index}] = {expression(code, formula.read)}")
    code.add("numbers = columns.fill(following, ahead) if columns.values else following")
    variant.matcher.write_numbers(code)
    # Ports that the program reads once for all steps must keep their values.
    for number in () if variant.hints.numbers_per_step else variant.interface.numbers.values():
        if number.formula.sources:
            read = code(number.formula.read)
            code.require(f"{code(tree.same)}({read}(numbers), {read}(first))")
    code.add("return numbers")
    return code.finish()
