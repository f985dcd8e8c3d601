"""The variants of one function: finds the one that fits a call, or records it."""

from __future__ import annotations

import dataclasses
import re
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from hotloop import _backend
from hotloop._each import Each
from hotloop._errors import InputError, InputTypeError
from hotloop._fuse import audit, pipeline, tree
from hotloop._fuse.allowance import require_room
from hotloop._fuse.binding import BoundStep
from hotloop._fuse.bucket import Bucket, Entry, may_return
from hotloop._fuse.capture.attempt import Request
from hotloop._fuse.capture.discovery import Evidence, for_surprise, marked_functions, with_objects
from hotloop._fuse.capture.hints import Hints, HostHints
from hotloop._fuse.capture.interrupts import Interrupts
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.guards import Modes
from hotloop._fuse.host.script import Tape
from hotloop._fuse.host.snapshots import Location
from hotloop._fuse.loops.search import HasLoop, find_loop
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.runtime.matching import CacheMiss, Match
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.source import first_line, warn
from hotloop._fuse.stacking import require_no_arrays

MAX_SIGNATURES = 32
MAX_VARIANTS = 16  # of one signature
# The user is warned after three recordings in a row for one reason, from the fifth recording on.
PATIENCE, WARMING_UP = 3, 5


class Options(NamedTuple):
    """The arguments of `hotloop.fuse`."""

    backend: str
    verify: bool
    threads: int | None
    fallback: bool
    host: tuple[Callable[..., object], ...]


class Lookup(NamedTuple):
    """A call for which a variant is wanted."""

    arguments: tree.Flat
    is_stacked: bool  # whether its tensors have a first axis of steps
    modes: Modes
    pending: PendingState  # gains the optimiser state that a recording creates
    tape: Tape
    columns: frozenset[int] = frozenset()  # the leaves that `hotloop.each` gives

    def first_step(self) -> tree.Flat:
        with torch_function_off():
            return self.arguments.with_tensors(lambda x: x[0] if self.is_stacked else x)

    def signature(self) -> Hashable:
        spec, leaves = self.arguments
        described: list[object] = [
            (type(x), x.shape[self.is_stacked :], x.dtype, x.device, x.layout)
            if isinstance(x, torch.Tensor)
            else type(x)
            for x in leaves
        ]
        return spec, tuple(described), self.columns


class VariantCache:
    """`on_change` is called whenever a variant may be dropped."""

    def __init__(
        self, function: Callable[..., object], options: Options, on_change: Callable[[], None]
    ) -> None:
        self.function, self.options, self._on_change = function, options, on_change
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.recordings = self.audits = 0
        self.programs: set[int] = set()
        self.history: deque[str] = deque(maxlen=20)
        self.latest: Variant | None = None
        self.repeats = 0  # calls in a row that have recorded for the last `_cause`
        self._cause, self._has_warned = "", False
        self._buckets: dict[Hashable, Bucket] = {}
        self.host = marked_functions(options.host)  # what all signatures leave to the host
        self._is_body = False  # of a loop

    def find(self, call: Lookup) -> tuple[Entry, Match]:
        """Return a variant that fits the call, recorded now if need be, and audited if due."""
        # Starting a back end changes what a step can reach, such as the environment, so a new
        # variant may miss once.
        for _ in range(2):
            with torch_function_off():
                signature = call.signature()
                found = self._search(signature, call)
            if not isinstance(found, list) and (found[0].clock.left > 0 or call.tape.rejected):
                return found
            with pipeline.lock:  # the guards would see what another thread's recording patches
                if isinstance(found, list):
                    entry = self._record(signature, call, found)
                elif (audited := self._audit(self._buckets[signature], call, *found)) is None:
                    return found
                else:
                    entry = audited
                with torch_function_off():
                    match = entry.variant.matcher.match(call.arguments.leaves, call.modes)
            if isinstance(match, Match):
                return entry, match
            reason = match.reason
        raise RefusalError(
            f"depends on state that changed while it was recorded: {reason}",
            "Pass such values as arguments.",
            first_line(self.function),
        )

    def holds(self, entry: Entry) -> bool:
        """Whether a variant is still among those that may be used."""
        return any(x is entry for bucket in self._buckets.values() for x in bucket.entries)

    def serve_loop(self, name: str) -> None:
        """Note that the function is the body of a loop in `name`, which may refill arrays."""
        self.name, self._is_body = name, True
        self.host = dataclasses.replace(self.host, takes_arrays=True)

    def hand_to_host(self, location: Location) -> None:
        """Leave the object at `location` to the host, from the next recording on."""
        objects = {**self.host.objects, location.identity: location}
        self.host = dataclasses.replace(self.host, objects=objects)

    def learn(self, variant: Variant) -> None:
        """Drop a variant whose host calls changed what it reads, and expect that from now on."""
        self._on_change()
        for call, changes in variant.replay.surprises:
            self.host = for_surprise(call.key, changes, self.host, variant.preconditions.walk)
        for bucket in self._buckets.values():
            bucket.entries = [x for x in bucket.entries if x.variant is not variant]

    def _search(self, signature: Hashable, call: Lookup) -> tuple[Entry, Match] | list[CacheMiss]:
        """Return the variant that fits, or else why each one doesn't."""
        entries = bucket.entries if (bucket := self._buckets.get(signature)) else []
        leaves, tape = call.arguments.leaves, call.tape
        for index, entry in enumerate(entries):
            variant = entry.variant
            if tape.rejected and not tape.allows(variant, variant.outcomes):
                continue
            if entries[1:] and not variant.matcher.may_match(leaves):
                continue
            if isinstance(match := variant.matcher.match(leaves, call.modes), Match):
                if index:
                    entries.insert(0, entries.pop(index))
                self.latest = variant
                self.repeats *= variant.is_tentative  # it may yet turn out not to fit
                return entry, match
        matches = (x.variant.matcher.match(leaves, call.modes) for x in entries)
        return [x if isinstance(x, CacheMiss) else CacheMiss(tape.reason) for x in matches]

    def _record(self, signature: Hashable, call: Lookup, misses: list[CacheMiss]) -> Entry:
        require_no_arrays(call.arguments.spec)
        if Each in map(type, tree.objects(call.arguments.spec)):
            raise InputTypeError("hotloop.each is for run(). Pass a single call its own value.")
        self._on_change()
        bucket = self._buckets.get(signature) or Bucket(self._first_hints(call))
        host, changing = self.host, []
        if call.tape.rejected:
            misses = [CacheMiss(call.tape.reason, is_branch=True)]
            reason = call.tape.reason
        elif misses:
            reason = misses[0].reason
            bucket.learn(misses[0])
            if changing := bucket.changing_containers(misses[0]):
                host = (
                    with_objects(host, bucket.entries[0].variant.preconditions.walk, changing)
                    or host
                )
            pairs = zip(bucket.entries, misses, strict=True)
            bucket.entries = [x for x, miss in pairs if all(map(may_return, miss.changes))]
        elif signature in self._buckets:
            reason = "the optimiser now has its state, or an audit dropped the program"
        elif self._buckets and (opaque := self._new_objects(call.arguments.spec)):
            reason = f"an argument is another {opaque}, and such objects are compared by identity"
        elif self._buckets:
            reason = "the arguments have a new form, shape or dtype"
        else:
            reason = "first call"
        try:
            step, seconds = self._record_with(bucket, call, host, changing)
        except RefusalError as refusal:
            refusal.allows_fallback = not (refusal.fails_eagerly or refusal.lost_items)
            raise
        bucket.hints, self.host = step.hints, step.hints.host
        if step.report.loses_history:
            warn(
                f"{self.name}() runs no backward(), and its results lose their gradient history "
                f"({first_line(self.function)}). To train, fuse the whole step, with backward() "
                "and the optimiser. Otherwise call it under torch.no_grad()."
            )
        entry = Entry(self._compile(step), audit.AuditClock(seconds))
        if call.pending.items:  # it holds for the optimiser's first step alone
            entry.variant.is_steady = False
        else:
            bucket.entries = [entry, *bucket.entries[: MAX_VARIANTS - 1]]
        self._buckets.pop(signature, None)
        self._buckets[signature] = bucket
        if len(self._buckets) > MAX_SIGNATURES:
            del self._buckets[next(iter(self._buckets))]
        self._count(reason, hash(step.interface.structure))
        if not call.pending.items:
            self._warn_if_stuck(
                reason, MAX_VARIANTS if misses and misses[0].is_branch else PATIENCE
            )
        return entry

    def _first_hints(self, call: Lookup) -> Hints:
        if not self._is_body:
            return Hints(arguments=call.columns, columns=call.columns)
        # A loop's numbers are likely to vary, and its state is the same whatever their types.
        numbers = (i for i, x in enumerate(call.arguments.leaves) if type(x) in tree.NUMBERS)
        last = self.latest.hints if self.latest else Hints()
        return Hints(
            frozenset(numbers),
            last.numbers,
            counters=last.counters,
            conversions=last.conversions,
            seeks_loop=False,
        )

    def _record_with(
        self, bucket: Bucket, call: Lookup, host: HostHints, changing: list[object]
    ) -> pipeline.Recorded:
        """`host` may take over some `changing` containers. If that fails, they are guarded."""
        request = self._request(call, call.tape)
        try:
            return pipeline.record(request, dataclasses.replace(bucket.hints, host=host))
        except RefusalError:
            if host is self.host or (call.tape.calls and self._has_host_calls()):
                raise
        call.tape.calls.clear()
        constant = bucket.hints.constant | set(map(id, changing))
        return pipeline.record(
            request, dataclasses.replace(bucket.hints, host=self.host, constant=constant)
        )

    def _has_host_calls(self) -> bool:
        return self.latest is not None and bool(self.latest.interface.script)

    def _request(self, call: Lookup, tape: Tape) -> Request:
        def consider_loops(seen: Evidence, is_tail: bool) -> None:
            is_free = not self._is_body and tape.is_live and not tape.calls
            if is_free and (found := find_loop(seen.callers, seen.walk, is_tail)) is not None:
                raise HasLoop(found)

        arguments, verify = call.first_step(), self.options.verify
        return Request(
            self.function, arguments, call.pending, verify, Interrupts(), tape, consider_loops
        )

    def _new_objects(self, spec: tree.Spec) -> str:
        """Name the classes of the opaque arguments that the last recording didn't have."""
        last: Any = next(reversed(self._buckets))
        known = set(map(id, tree.objects(last[0])))
        new = (x for x in tree.objects(spec) if id(x) not in known and not isinstance(x, type))
        return " or ".join(dict.fromkeys(type(x).__name__ for x in new))

    def _audit(self, bucket: Bucket, call: Lookup, entry: Entry, match: Match) -> Entry | None:
        """Record the step again, and if nothing differs, let that replace the bucket's first entry.

        Returns `None` if the step fails on this batch, which the program will report better.
        """
        start, place = time.perf_counter(), first_line(self.function)
        tape = Tape(is_live=False)  # the recording is told what the first one was
        tape.calls, tape.branches = (
            [*entry.variant.interface.script.samples],
            entry.variant.outcomes,
        )
        self._on_change()
        try:
            step = pipeline.record(self._request(call, tape), entry.variant.hints).step
        except RefusalError as refusal:
            if refusal.fails_eagerly:
                entry.clock.left = audit.AuditClock(time.perf_counter() - start).left
                return None
            del bucket.entries[0]
            raise audit.stale(f"it {refusal.what}", refusal.place) from None
        self.audits += 1
        if (difference := audit.difference(entry.variant, step, match.numbers)) is not None:
            del bucket.entries[0]
            raise audit.stale(difference, place)
        # Recording changes dictionaries' version numbers, on which the old guards' speed rests.
        variant = self._compile(step)
        clock = audit.AuditClock(time.perf_counter() - start, entry.clock)
        bucket.entries[0] = Entry(variant, clock)
        return bucket.entries[0]

    def _compile(self, step: BoundStep) -> Variant:
        require_room(hash(step.interface.structure), self.programs)
        gpus, backend = step.interface.gpus, self.options.backend
        if len(gpus) > 1 or (gpus and backend == "native"):
            raise InputError(
                f"{self.name}() uses tensors on {' and '.join(gpus)}. Keep them on the "
                "CPU for backend='native', or on one GPU for 'xla' or 'auto'."
            )
        with torch_function_off():
            self.latest = Variant(step, _backend.select(backend, *gpus), self.options.threads)
        return self.latest

    def _count(self, reason: str, structure: int) -> None:
        self.recordings += 1
        outcome = "same program" if structure in self.programs else "compiled"
        self.programs.add(structure)
        self.history.append(f"{self.recordings}. {reason}: {outcome}")

    def _warn_if_stuck(self, reason: str, patience: int) -> None:
        cause = re.sub(r" (from|is now) .*", "", reason)  # without the values
        self.repeats = self.repeats + 1 if cause == self._cause else 1
        self._cause = cause
        if self.repeats >= patience and self.recordings >= WARMING_UP and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.name}() was recorded anew on each of its last {self.repeats} calls, which "
                f"is slow. The reason: {reason}. Its explain() tells more."
            )
