"""Finds the numbers that a step sets in Python: counters, and what schedulers work out from them.

A location that holds a number which the step replaces must hold a symbol while it is recorded. The
new value is then a formula of the old one, and a call can set it without running the step's Python.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hotloop._fuse import tree
from hotloop._fuse.capture import Capture
from hotloop._fuse.capture.hints import RetryError, by_identity
from hotloop._fuse.host.arithmetic import HOST, Formula, Line
from hotloop._fuse.host.effects import COUNT_OUTSIDE, ChangeError, holds_numbers
from hotloop._fuse.host.numbers import formula_of
from hotloop._fuse.host.snapshots import Change, Identity, Location
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place

# A value that a program takes as a constant may differ this often in this many steps.
_MOST_VALUES, _STEPS_AHEAD = 16, 64


class Assignment(NamedTuple):
    """A step sets a location to `None`, a bool, or numbers that Python can work out."""

    location: Location
    spec: tree.Spec
    formulas: tuple[Formula, ...]

    def apply(self, numbers: Sequence[object]) -> None:
        self.location.put(tree.build(self.spec, (x.read(numbers) for x in self.formulas)))


@dataclasses.dataclass(frozen=True)
class Counters:
    assignments: tuple[Assignment, ...]
    # The next step's value of each input of the arithmetic that the step sets.
    updates: Mapping[int, Formula]
    # Whether `updates` are all that the assignments change, so that the guards needn't run again.
    is_steady: bool

    def advance(self, numbers: list[Any], inputs: int) -> list[Any]:
        """Return the next step's `inputs`, given all of this step's numbers."""
        following = numbers[:inputs]
        for index, formula in self.updates.items():
            following[index] = formula.read(numbers)
        return following


class CounterError(RefusalError):
    """The step would need a new program for each value of some counters, which it `changes`."""

    changes: Sequence[Change] = ()


def find_counters(capture: Capture, changes: Sequence[Change]) -> Counters:
    """`changes` are those that store no tensor."""
    _require_symbols(capture, changes)
    positions = _positions(capture)
    symbolic = {x.location.identity: x for x in capture.numbers.symbolic}
    assignments, is_steady = [], True
    updates: dict[int, Formula] = {}
    for change in changes:
        identity, (spec, leaves) = change.location.identity, tree.flat(change.new)
        assignments.append(Assignment(change.location, spec, tuple(map(formula_of, leaves))))
        before = symbolic.get(identity)
        needs_host = any(HOST in x.sources for x in assignments[-1].formulas)
        kinds = [x.__class__ for x in leaves]
        if before and (before.spec, before.kinds) == (spec, kinds) and not needs_host:
            updates |= dict(zip(positions[identity], assignments[-1].formulas, strict=True))
        else:
            is_steady = False
    counters = Counters(tuple(assignments), updates, is_steady)
    changing = {*updates, *capture.hints.columns}
    feeds_program = any(x.formula.sources & changing for x in capture.numbers.inputs.values())
    if feeds_program and not capture.hints.numbers_per_step:
        raise RetryError(dataclasses.replace(capture.hints, numbers_per_step=True))
    if updates:
        _require_few_programs(capture, counters, changes)
    return counters


def require_guarded(changes: Sequence[Change], walk: StateWalk) -> None:
    """A call sets a counter in the object that was recorded, so a guard must keep that in place."""
    for change in changes:
        owner = id(change.snapshot.owner)
        if holds_numbers(change.old) and owner not in walk.owners and owner not in walk.seen:
            what = f"changes `{change.path}`, in an object that it also replaces"
            raise ChangeError(change, what, COUNT_OUTSIDE)


def held_branch(capture: Capture) -> Place | None:
    """Return a branch on numbers that the caller has been changing, and that `run` holds fixed."""
    positions = _positions(capture)
    changing = {i for x in capture.hints.counters for i in positions.get(x, ())}
    changing |= capture.hints.columns
    branches = (x for x in capture.numbers.arithmetic.lines if x.reliance == "branch")
    return next((x.place for x in branches if not x.sources & changing), None)


def _positions(capture: Capture) -> dict[Identity, range]:
    """Say where each symbolic location's numbers are among the arithmetic's inputs."""
    positions, start = {}, len(capture.arguments.leaves)
    for location, _, kinds in capture.numbers.symbolic:
        positions[location.identity] = range(start, start + len(kinds))
        start += len(kinds)
    return positions


def _require_symbols(capture: Capture, changes: Sequence[Change]) -> None:
    hints, counters = capture.hints, [x for x in changes if holds_numbers(x.old)]
    for change in counters:
        if change.location.identity in hints.constant:
            what = f"changes `{change.path}`, and uses it in a way that can't be followed"
            raise ChangeError(change, what, COUNT_OUTSIDE)
    locations = by_identity(x.location for x in counters)
    known = dataclasses.replace(
        hints, numbers={**hints.numbers, **locations}, counters=hints.counters | set(locations)
    )
    if known.counters != hints.counters:
        raise RetryError(known)


def _require_few_programs(capture: Capture, counters: Counters, changes: Sequence[Change]) -> None:
    """Count ahead, and refuse a guard that would fail on nearly every step."""
    arithmetic, numbers = capture.numbers.arithmetic, list(capture.arguments.leaves)
    for symbolic in capture.numbers.symbolic:
        tree.flatten(symbolic.location.get(), numbers)
    seen: dict[int, set[str]] = defaultdict(set)
    for _ in range(_STEPS_AHEAD):
        for index, line in enumerate(arithmetic.lines):
            numbers.append(value := _result(line, numbers))
            if value is None or (isinstance(value, bool) and value != line.recorded):
                return  # the step would go another way, of which nothing is known
            if line.reliance is not None:
                seen[index].add(repr(value))
            if len(seen[index]) > _MOST_VALUES:
                error = CounterError(
                    "uses a number that it keeps changing where a program needs a constant (a "
                    "size, a key, text, or a function's option), so nearly every step would have "
                    "to be recorded",
                    COUNT_OUTSIDE,
                    line.place,
                )
                at = _positions(capture)
                error.changes = [
                    x for x in changes if line.sources.intersection(at.get(x.location.identity, ()))
                ]
                raise error
        numbers = counters.advance(numbers, arithmetic.inputs)


def _result(line: Line, numbers: list[Any]) -> Any:
    """Return `None` for an error, or for an integer so large that going on could take for ever."""
    try:
        value = line.function(*[read(numbers) for read in line.operands])
    except (ArithmeticError, ValueError):
        return None
    return None if type(value) is int and value.bit_length() > 64 else value
