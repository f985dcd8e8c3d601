"""Takes a function's steps: looks each call up in the cache, and runs the variant that fits."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

import torch

from hotloop._bridge import Failure
from hotloop._errors import InputError
from hotloop._fuse import stacking, tree
from hotloop._fuse.audit import AuditClock
from hotloop._fuse.cache import Entry, Lookup, Options, VariantCache
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.host.guards import modes
from hotloop._fuse.refusal import RefusalError, step_failed
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.fast_path import FastPath
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.variant import Variant
from hotloop._lock import to_completion
from hotloop._memory import require_memory


class Executor:
    def __init__(self, function: Callable[..., object], options: Options) -> None:
        self._fast_paths: dict[tree.Spec, tuple[FastPath, AuditClock]] = {}
        self.cache = VariantCache(function, options, self._fast_paths.clear)

    def step(self, spec: tree.Spec, leaves: list[tree.Leaf]) -> object:
        """Take one step, and return its result."""
        cache, known = self.cache, self._fast_paths.get(spec)
        if known is not None and known[1].left > 0:
            start, (path, clock), now = perf_counter(), known, modes()
            variant = path.variant
            with torch._C.DisableTorchFunction():
                if (
                    path.accepts(*leaves)
                    and type(match := variant.matcher.match(leaves, now)) is Match
                ):
                    cache.latest, cache.misses_in_a_row = variant, 0
                    alias_checks.require_harmless(variant, match)
                    results = path.take(leaves, match.numbers)
                    if isinstance(results, Failure):
                        raise step_failed(cache.name, results.message)
                    if results is not None:
                        clock.left -= perf_counter() - start
                        return tree.build(variant.interface.result_spec, iter(results))
        recordings = cache.recordings
        result, _, entry = self._take(tree.Flat(spec, leaves), None, 0)
        if spec not in self._fast_paths and cache.recordings == recordings:
            with torch._C.DisableTorchFunction():
                if new := FastPath.of(entry.variant, leaves):
                    self._fast_paths[spec] = new, entry.clock
        return result.build()

    def run(self, arguments: tree.Flat, steps: int) -> object:
        """Take a step for each index of the tensors' first axis, and stack the results.

        That may need several variants. A first step, for one, makes gradients and optimiser state.
        """
        done, parts = 0, []
        while done < steps:
            try:
                part, taken, _ = self._take(
                    _rows(arguments, slice(done, steps)), steps - done, done
                )
            except RefusalError as refusal:
                if done:
                    refusal.remedy += f" This showed at step {done}; the steps before it stand."
                raise
            parts.append(part)
            done += taken
        return stacking.join(parts, steps)

    def _take(
        self, arguments: tree.Flat, steps: int | None, done: int
    ) -> tuple[tree.Flat, int, Entry]:
        """Take a single step, or as many of `steps` as one variant holds for, and say how many."""
        pending, runner = PendingState(), None
        try:
            entry, match = self.cache.find(Lookup(arguments, steps is not None, modes(), pending))
            start, variant = perf_counter(), entry.variant
            with torch._C.DisableTorchFunction():
                alias_checks.require_harmless(variant, match)
                if steps is not None:
                    _require_room(variant, steps)
                    steps = steps if variant.is_steady else 1
                    arguments = _rows(arguments, slice(steps))
                invocation = Invocation(variant, arguments.leaves, match, steps)
                runner = variant.runner
                if (failure := invocation.run()) is not None:
                    raise _failed(self.cache.name, failure, None if steps is None else done)
                if aliases := variant.interface.aliases:
                    last = arguments if steps is None else _rows(arguments, -1)
                    alias_checks.remember(aliases, last.leaves)
                entry.clock.left -= perf_counter() - start
                return invocation.result(), steps or 1, entry
        finally:
            if pending.items and (runner is None or not runner.done):
                to_completion(pending.remove)


def _rows(arguments: tree.Flat, index: int | slice) -> tree.Flat:
    return arguments.with_tensors(lambda x: x[index])


def _failed(name: str, failure: Failure, done: int | None) -> InputError:
    return step_failed(name, failure.message, None if done is None else done + failure.step)


def _require_room(variant: Variant, steps: int) -> None:
    ports = (x for x in variant.program.ports.values() if x.role in ("data", "output"))
    size = steps * sum(math.prod(x.shape) * x.dtype.itemsize for x in ports)
    require_memory(size, f"The batches and results of {steps:,} steps", "Take fewer in one call.")
