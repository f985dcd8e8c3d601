"""Takes a function's steps: looks each call up in the cache, and runs the variant that fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch

from hotloop._bridge import Failure
from hotloop._errors import InputError
from hotloop._fuse import tree
from hotloop._fuse.audit import AuditClock
from hotloop._fuse.bucket import Entry
from hotloop._fuse.cache import Lookup, Options, VariantCache
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.host.arithmetic import HOST
from hotloop._fuse.host.guards import modes
from hotloop._fuse.host.script import Tape
from hotloop._fuse.refusal import RefusalError, step_failed
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.fast_path import FastPath
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.lookahead import numbers_ahead
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.tentative import log_steps, take_tentative
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.schedule import Stretch
from hotloop._fuse.source import warn
from hotloop._fuse.stacking import as_one_step
from hotloop._lock import to_completion
from hotloop._memory import require_memory

_MOST_TRIES = 256


class _Work(NamedTuple):
    """A single step, or with a `stretch`, the steps of a run that follow the first `done`."""

    arguments: tree.Flat
    containers: Sequence[object]
    stretch: Stretch | None = None
    done: int = 0
    sources: Sequence[object] = ()


class Executor:
    def __init__(self, function: Callable[..., object], options: Options) -> None:
        self._fast_paths: dict[tree.Spec, tuple[FastPath, AuditClock]] = {}
        self.cache = VariantCache(function, options, self._fast_paths.clear)
        self._has_warned = False

    def step(self, arguments: tree.Flat, containers: Sequence[object]) -> object:
        """Take one step, and return its result. `containers` are those among the arguments."""
        spec, leaves = arguments
        cache, known = self.cache, self._fast_paths.get(spec)
        if known is not None and known[1].left > 0:
            start, (path, clock), now = perf_counter(), known, modes()
            variant = path.variant
            with torch._C.DisableTorchFunction():
                if (
                    path.accepts(*leaves)
                    and type(match := variant.matcher.match(leaves, now)) is Match
                ):
                    cache.latest, cache.repeats = variant, 0
                    alias_checks.require_harmless(variant, match)
                    alias_checks.require_unchanged(variant, containers)
                    results = path.take(leaves, match.numbers)
                    if isinstance(results, Failure):
                        raise step_failed(cache.name, results.message)
                    if results is not None:
                        clock.left -= perf_counter() - start
                        return tree.build(variant.interface.result_spec, iter(results))
        recordings = cache.recordings
        result, _, entry = self._take(_Work(arguments, containers))
        if spec not in self._fast_paths and cache.recordings == recordings:
            with torch._C.DisableTorchFunction():
                if new := FastPath.of(entry.variant, leaves):
                    self._fast_paths[spec] = new, entry.clock
        return result.build()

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
        return self._take(_Work(stretch.arguments, stretch.containers, stretch, done, sources))[:2]

    def _take(self, work: _Work, tape: Tape | None = None) -> tuple[tree.Flat, int, Entry]:
        """Try variants until one fits, since host calls and branches may show that one doesn't."""
        tape = tape or Tape()
        try:
            while (taken := self._try(work, tape)) is None:
                if len(tape.rejected) == _MOST_TRIES:
                    raise RefusalError(
                        f"fits none of {_MOST_TRIES} recordings in one step: {tape.reason}",
                        "Mark the function that holds those calls with hotloop.host.",
                    )
                tape.undo()
        except BaseException as error:
            tape.redo()
            for outcome in tape.calls:  # the step doesn't catch what a host call raised
                if outcome.error is not None and error.__cause__ is outcome.error:
                    raise outcome.error from outcome.error.__cause__
            if isinstance(error, RefusalError) and tape.calls:
                error.lost_items, error.allows_fallback = True, False
            raise
        return taken

    def _try(self, work: _Work, tape: Tape) -> tuple[tree.Flat, int, Entry] | None:
        arguments, containers, stretch, done, sources = work
        pending, runner, steps, rows = PendingState(), None, None, None
        columns = frozenset(stretch.columns.values if stretch else ())
        try:
            recordings = self.cache.recordings
            call = Lookup(arguments, bool(stretch), modes(), pending, tape, columns)
            entry, match = self.cache.find(call)
            start, variant = perf_counter(), entry.variant
            with torch._C.DisableTorchFunction():
                alias_checks.require_harmless(variant, match)
                alias_checks.require_unchanged(variant, containers)
            if variant.is_tentative and not (stretch and _can_defer_logs(variant, tape)):
                (runner := variant.runner).reset()
                result = self._tentative(variant, call, match, done, () if stretch else containers)
                entry.clock.left -= perf_counter() - start
                if result is None:
                    return None
                self.cache.repeats *= self.cache.recordings > recordings
                return as_one_step(result.build()) if stretch else result, 1, entry
            with torch._C.DisableTorchFunction():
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
            try:
                with torch._C.DisableTorchFunction():
                    failure = invocation.run()
            finally:
                if variant.is_tentative:
                    log_steps(variant, invocation, runner.done)
            if failure is not None:
                raise _failed(self.cache.name, failure, None if steps is None else done)
            with torch._C.DisableTorchFunction():
                if aliases := variant.interface.aliases:
                    last = arguments if steps is None else _rows(arguments, -1)
                    alias_checks.remember(aliases, last.leaves)
                entry.clock.left -= perf_counter() - start
                return invocation.result(), steps or 1, entry
        finally:
            if pending.items and (runner is None or not runner.done):
                to_completion(pending.remove)

    def _tentative(
        self, variant: Variant, call: Lookup, match: Match, done: int, containers: Sequence[object]
    ) -> tree.Flat | None:
        try:
            outcome = take_tentative(
                variant, call.first_step().leaves, match, call.tape, containers
            )
        finally:
            if variant.replay.surprises:
                self.cache.learn(variant)
        if isinstance(outcome, Failure):
            raise _failed(self.cache.name, outcome, done if call.is_stacked else None)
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
