"""Takes a function's steps: looks each call up in the cache, and runs the variant that fits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from hotloop._bridge import Failure
from hotloop._errors import InputError
from hotloop._fuse import tree
from hotloop._fuse.bucket import Entry
from hotloop._fuse.cache import MAX_VARIANTS, Lookup, Options, VariantCache
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.arithmetic import HOST
from hotloop._fuse.host.guards import modes
from hotloop._fuse.host.script import MOST_TRIES, Tape
from hotloop._fuse.refusal import step_failed
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.fast_path import FastPath, are_plain
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.lookahead import numbers_ahead
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.tentative import run_and_log, take_tentative
from hotloop._fuse.runtime.turns import can_take_turns, stack_results, take_turns
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.schedule import Stretch
from hotloop._fuse.source import warn
from hotloop._fuse.stacking import as_one_step
from hotloop._lock import to_completion
from hotloop._memory import require_memory

MISSED = object()  # what `Executor.shortcut` returns for a call that it can't take
# A run whose variants hold for fewer steps than the first goes step by step, so many at a time.
_FEW_STEPS, _SINGLY_AT_ONCE = 8, 256


@dataclasses.dataclass(frozen=True, slots=True)
class _Hot:
    """A variant that has been used again since the last recording."""

    path: FastPath
    entry: Entry


class _Work(NamedTuple):
    """A single step, or with a `stretch`, the steps of a run that follow the first `done`."""

    arguments: tree.Flat
    containers: Sequence[object]
    stretch: Stretch | None = None
    done: int = 0
    sources: Sequence[object] = ()


class Executor:
    def __init__(self, function: Callable[..., object], options: Options) -> None:
        # By the arguments' spec, with the latest used first. `None` has the one for `shortcut`.
        self._hot: dict[tree.Spec | None, list[_Hot]] = {}
        self.cache = VariantCache(function, options, self._hot.clear)
        self._has_warned = False
        # Whether a run's last variant held only briefly, or else had to take a step by itself.
        self._alternates = self._is_tentative = False

    def shortcut(self, args: tuple[object, ...]) -> object:
        """Take a step whose arguments are just tensors, if it is like the last such step."""
        if (known := self._hot.get(None)) is None:
            return MISSED
        path, clock, start = known[0].path, known[0].entry.clock, perf_counter()
        if path.variant.may_use_copies and alias_checks.uses_copies(path.variant):
            return MISSED
        if clock.left <= 0 or (numbers := path.match(args)) is None:
            return MISSED
        if type(results := path.take(args, numbers)) is not list:  # type: ignore[misc]
            if isinstance(results, Failure):
                raise step_failed(self.cache.name, results.message)
            return MISSED
        self.cache.latest, self.cache.repeats = path.variant, 0
        clock.left -= perf_counter() - start
        spec = path.variant.interface.result_spec
        return results[0] if spec is tree.LEAF else tree.build(spec, iter(results))

    def step(self, arguments: tree.Flat, containers: Sequence[object]) -> object:
        """Take one step, and return its result. `containers` are those among the arguments."""
        spec, leaves = arguments
        cache, start = self.cache, perf_counter()
        self._hot.pop(None, None)
        latest = cache.latest
        if (found := self._find_hot(spec, leaves)) is not None:
            path, (variant, clock), match = found[0].path, found[0].entry, found[1]
            if path.take is not None and not variant.is_tentative:
                with torch_function_off():
                    alias_checks.require_harmless(variant, match)
                    alias_checks.require_unchanged(variant, containers)
                if isinstance(results := path.take(leaves, match.numbers), Failure):
                    raise step_failed(cache.name, results.message)
                if results is not None:
                    # Variants that take turns would miss the shortcut every time.
                    # A shortcut would also skip the driver, which is what verifies a step.
                    if variant is latest and not (containers or cache.options.verify):
                        self._hot[None] = [found[0]]
                    clock.left -= perf_counter() - start
                    return tree.build(variant.interface.result_spec, iter(results))
        recordings = cache.recordings
        result, _, entry = self._take(_Work(arguments, containers), found)
        if cache.recordings == recordings and (found is None or found[0].entry is not entry):
            self._make_hot(entry, arguments)
        return result.build()

    def _find_hot(self, spec: tree.Spec, leaves: Sequence[Any]) -> tuple[_Hot, Match] | None:
        known = self._hot.get(spec, [])
        for index, hot in enumerate(known):
            if hot.entry.clock.left > 0 and (numbers := hot.path.match(leaves)) is not None:
                variant = hot.path.variant
                match: object = Match(numbers, [])
                if variant.matcher.binds_slots:
                    with torch_function_off():
                        match = variant.matcher.match_slots(numbers)
                if isinstance(match, Match):
                    self.cache.latest = variant
                    self.cache.repeats *= variant.is_tentative
                    if index:  # those before it may have failed only after checking all guards
                        known[: index + 1] = [hot, *known[:index]]
                    return hot, match
        return None

    def _make_hot(self, entry: Entry, arguments: tree.Flat) -> None:
        """Put a variant that has just taken a step on `arguments` first among the hot ones."""
        known = self._hot.setdefault(arguments.spec, [])
        hot = next((x for x in known if x.entry is entry), None)
        with torch_function_off():
            if hot is None and self.cache.holds(entry) and are_plain(arguments.leaves):
                hot = _Hot(FastPath(entry.variant, arguments.leaves), entry)
        if hot is not None:
            known[:] = [hot, *(x for x in known if x is not hot)][:MAX_VARIANTS]

    def resume(self, arguments: tree.Flat, containers: Sequence[object], tape: Tape) -> object:
        """Take a step whose first host calls have been made, and are on `tape`."""
        return self._take(_Work(arguments, containers), tape=tape)[0].build()

    def steps(
        self, stretch: Stretch, done: int, sources: Sequence[object]
    ) -> tuple[tree.Flat, int]:
        """Take as many steps as one variant holds for. Return their stacked result and number.

        `done` steps came before them. If the batches were copied from `sources`, a variant that
        changes those takes only one step.
        """
        if self._alternates and done and (singly := self._singly(stretch, done, sources)):
            return singly
        recordings, found = self.cache.recordings, None
        if self._is_tentative and done:
            with torch_function_off():
                first = stretch.first()
            found = self._find_hot(*first)
        work = _Work(stretch.arguments, stretch.containers, stretch, done, sources)
        result, taken, entry = self._take(work, found)
        is_brief = taken < min(_FEW_STEPS, stretch.steps)
        self._is_tentative = is_brief and entry.variant.is_tentative
        self._alternates = is_brief and not self._is_tentative
        is_known = found is not None and found[0].entry is entry
        if is_brief and not is_known and self.cache.recordings == recordings:
            with torch_function_off():
                self._make_hot(entry, stretch.first())
        return result, taken

    def _singly(
        self, stretch: Stretch, done: int, sources: Sequence[object]
    ) -> tuple[tree.Flat, int] | None:
        """Take steps one by one on fast paths, for as long as the variants keep changing."""
        hot = self._hot.get(stretch.arguments.spec, [])
        if not hot:
            return None
        latest = hot[0].entry.variant
        hot = [x for x in hot if x.entry.clock.left > 0]  # the others are due for an audit
        paths = [x.path for x in hot if can_take_turns(x.path, latest, stretch.containers, sources)]
        start, steps = perf_counter(), min(stretch.steps, _SINGLY_AT_ONCE)
        rows, last = take_turns(paths, stretch.arguments.leaves, stretch.columns, steps, _FEW_STEPS)
        for each in hot:
            each.entry.clock.left -= (perf_counter() - start) / len(hot)
        if isinstance(last, Failure):
            raise _failed(self.cache.name, last, done + len(rows))
        self._alternates = len(rows) == steps
        if last is None:
            return None
        self.cache.latest, self.cache.repeats = last, 0
        return stack_results(last, rows), len(rows)

    def _take(
        self, work: _Work, found: tuple[_Hot, Match] | None = None, tape: Tape | None = None
    ) -> tuple[tree.Flat, int, Entry]:
        """Try variants until one fits, since host calls and branches may show that one doesn't.

        `found` is the first to try, if one is known to match.
        """
        tape = tape or Tape()
        try:
            while (taken := self._try(work, tape, found)) is None:
                found = None
                if len(tape.rejected) == MOST_TRIES:
                    raise tape.fits_none()
                tape.undo()
        except BaseException as error:
            tape.abandon(error)
            raise
        return taken

    def _try(
        self, work: _Work, tape: Tape, found: tuple[_Hot, Match] | None
    ) -> tuple[tree.Flat, int, Entry] | None:
        arguments, containers, stretch, done, sources = work
        pending, runner, steps, rows = PendingState(), None, None, None
        columns = frozenset(stretch.columns.values if stretch else ())
        try:
            recordings = self.cache.recordings
            if found is not None:
                path, entry, match = found[0].path, found[0].entry, found[1]
            else:
                call = Lookup(arguments, bool(stretch), modes(), pending, tape, columns)
                path, (entry, match) = None, self.cache.find(call)
            start, variant = perf_counter(), entry.variant
            with torch_function_off():
                alias_checks.require_harmless(variant, match)
                alias_checks.require_unchanged(variant, containers)
            if variant.is_tentative and not (stretch and _can_defer_logs(variant, tape)):
                (runner := variant.runner).reset()
                result = self._tentative(variant, work, match, tape, path)
                entry.clock.left -= perf_counter() - start
                if result is None:
                    return None
                self.cache.repeats *= self.cache.recordings > recordings
                return as_one_step(result.build()) if stretch else result, 1, entry
            with torch_function_off():
                if stretch is not None:
                    is_steady = variant.is_steady and not any(map(variant.changes, sources))
                    steps = stretch.steps if is_steady else 1
                    if steps > 1 and (
                        columns or variant.interface.counters.updates or variant.is_tentative
                    ):
                        steps = len(
                            rows := numbers_ahead(variant, match.numbers, stretch.columns, steps)
                        )
                    if steps > 1 or not done:
                        _require_room(variant, stretch.steps)
                        self._warn_of_held_branch(variant, stretch.steps)
                    arguments = _rows(arguments, slice(steps))
                invocation = Invocation(variant, arguments.leaves, match, steps, rows)
                runner = variant.runner
            if variant.is_tentative:
                failure = run_and_log(variant, invocation)
            else:
                with torch_function_off():
                    failure = invocation.run()
            if failure is not None:
                raise _failed(self.cache.name, failure, None if steps is None else done)
            with torch_function_off():
                if aliases := variant.interface.aliases:
                    last = arguments if steps is None else _rows(arguments, -1)
                    alias_checks.remember(aliases, last.leaves)
                entry.clock.left -= perf_counter() - start
                return invocation.result(), steps or 1, entry
        finally:
            if pending.items and (runner is None or not runner.done):
                to_completion(pending.remove)

    def _tentative(
        self, variant: Variant, work: _Work, match: Match, tape: Tape, path: FastPath | None
    ) -> tree.Flat | None:
        arguments, containers, stretch, done, _ = work
        if stretch is not None:
            with torch_function_off():
                arguments, containers = stretch.first(), ()
        try:
            outcome = take_tentative(variant, arguments.leaves, match, tape, containers, path)
        finally:
            if variant.replay.surprises:
                self.cache.learn(variant)
        if isinstance(outcome, Failure):
            raise _failed(self.cache.name, outcome, done if stretch else None)
        return outcome

    def _warn_of_held_branch(self, variant: Variant, steps: int) -> None:
        if steps > 1 and variant.report.held_branch is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.cache.name}() branches on a number that has been changing between calls "
                f"({variant.report.held_branch}), but it stays the same for all {steps:,} steps of "
                "this call. Count inside the step, or pass the values with hotloop.each."
            )


def _can_defer_logs(variant: Variant, tape: Tape) -> bool:
    """Whether a run may take many steps before it makes their host calls."""
    interface = variant.interface
    from_host = any(x.formula and HOST in x.formula.sources for x in interface.results)
    is_dense = all(len(x.ports) == 1 for x in interface.host_outputs.values())
    return variant.only_logs and is_dense and not (from_host or tape.calls)


def _rows(arguments: tree.Flat, index: int | slice) -> tree.Flat:
    return arguments.with_tensors(lambda x: x[index])


def _failed(name: str, failure: Failure, done: int | None) -> InputError:
    return step_failed(name, failure.message, None if done is None else done + failure.step)


def _require_room(variant: Variant, steps: int) -> None:
    ports = (x for x in variant.program.ports.values() if x.role in ("data", "output"))
    size = steps * sum(math.prod(x.shape) * x.dtype.itemsize for x in ports)
    require_memory(size, f"The batches and results of {steps:,} steps", "Take fewer in one call.")
