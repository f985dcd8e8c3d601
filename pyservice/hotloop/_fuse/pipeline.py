"""Takes a step through the stages, capture and binding, until one attempt gets through both.

Each attempt that doesn't teaches the next something: a number that needs a proxy, a call that
belongs to the host, or what such a call returns.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding import BoundStep, bind
from hotloop._fuse.binding.counters import CounterError
from hotloop._fuse.binding.script import calls_before, host_objects
from hotloop._fuse.capture import Capture, Hints, capture, discovery
from hotloop._fuse.capture.attempt import Request
from hotloop._fuse.capture.blame import line_of, other_blockers
from hotloop._fuse.capture.change_watch import ChangeWatch
from hotloop._fuse.capture.hints import RetryError
from hotloop._fuse.capture.optimisers import advise
from hotloop._fuse.capture.result import DraftCall
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.graph import Unsupported
from hotloop._fuse.host.effects import ChangeError, line_that_names, makes_state, refusals
from hotloop._fuse.host.guards import Guards
from hotloop._fuse.host.replay import Replay
from hotloop._fuse.host.rewinding import Bookmark
from hotloop._fuse.host.script import Script
from hotloop._fuse.host.snapshots import Change
from hotloop._fuse.refusal import LoopError, OrderError, RefusalError
from hotloop._fuse.runtime.addresses import AddressRanges
from hotloop._fuse.source import first_line
from hotloop._lock import reentrant_lock

MAX_ATTEMPTS = 48
MAX_STOPS = 128  # for results of host calls that can't be guessed
# A recording changes what the whole process shares, such as builtins and torch's global hooks.
lock = reentrant_lock()
_recording_threads: set[int] = set()


class Recorded(NamedTuple):
    step: BoundStep
    seconds: float  # that the last attempt took, which is what recording it again would cost


def is_recording() -> bool:
    """Whether this thread is inside a step that is being recorded."""
    return bool(_recording_threads) and threading.get_ident() in _recording_threads


def record(request: Request, hints: Hints) -> Recorded:
    """Record a step.

    Nothing changes, except that the request's `pending` gains new optimiser state, and that its
    `tape` gains any host calls that had to be made for their results.
    """
    with lock:
        return _Recording(request).run(hints)


class _Recording:
    def __init__(self, request: Request) -> None:
        self._request = request
        # Host calls that an attempt has run as part of the step, and undone, can be undone again.
        self._rehearsed: set[Hashable] = set()
        self._changes: list[Change] = []
        self._can_undo = not request.tape.calls

    def run(self, hints: Hints) -> Recorded:
        request, attempts, stops = self._request, 0, 0
        try:
            while attempts < MAX_ATTEMPTS and stops < MAX_STOPS:
                start = time.perf_counter()
                outcome = request.interrupts.hold(functools.partial(self._attempt, hints))
                if isinstance(outcome, BoundStep):
                    return Recorded(outcome, time.perf_counter() - start)
                if isinstance(outcome, Hints):
                    if outcome.host is not hints.host:  # its calls may no longer be those made
                        self._undo_calls()
                    hints, attempts = outcome, attempts + 1
                else:
                    hints, stops = self._make_calls(outcome), stops + 1
            raise _endless(request, stops == MAX_STOPS)
        except RefusalError as refusal:
            refusal.lost_items |= not self._undo_calls()
            if isinstance(refusal, OrderError) and refusal.evidence and not refusal.lost_items:
                request.consider_loops(refusal.evidence, True)
            raise

    def _attempt(self, hints: Hints) -> BoundStep | Hints | Capture:
        """Return the step, the hints with which to try again, or a capture that needs a result."""
        request = self._request
        _recording_threads.add(threading.get_ident())
        try:
            return self._finish(capture(request, hints))
        except RetryError as retry:
            return retry.hints
        except Unsupported as error:
            raise RefusalError(
                "can't be compiled", str(error), first_line(request.function)
            ) from None
        except RefusalError as refusal:
            # A symbol may be at fault. A real number can't be, and is guarded by its value.
            is_final = isinstance(refusal, CounterError | LoopError) or refusal.lost_items
            if hints.has_symbols and not is_final:
                return hints.with_fewer_symbols()
            if not (refusal.fails_eagerly or refusal.lost_items or refusal.is_set_up):
                survey = request._replace(consider_loops=lambda *_: None)
                refusal.others = other_blockers(refusal, survey, hints)
            raise
        finally:
            _recording_threads.discard(threading.get_ident())

    def _finish(self, captured: Capture) -> BoundStep | Capture:
        try:
            with torch_function_off():
                changes = [x.change for x in refusals(captured.host)]
            self._find_host_calls(captured, changes)
            hints, script = captured.hints, captured.script
            has_host = script.before or script.after or hints.host.takes_arrays
            if has_host and (wider := discovery.with_large_arrays(hints.host, captured.host.walk)):
                raise RetryError(dataclasses.replace(hints, host=wider))
            if not changes and script.templates.has_texts and not self._text_is_whole(captured):
                raise RetryError(hints.with_host(takes_text=False))
            if captured.is_partial and not changes:
                return captured
            with torch_function_off():
                return bind(captured)
        except RefusalError as refusal:
            if isinstance(refusal, CounterError):
                self._find_host_calls(captured, refusal.changes)
            if (
                isinstance(refusal, ChangeError)
                and refusal.change.location.identity in captured.hints.constant
            ):
                self._find_host_calls(captured, [refusal.change])
            if isinstance(refusal, ChangeError) and (
                captured.host.lost_items or not captured.hints.has_symbols
            ):
                refusal.place = (
                    line_of(refusal.change, self._request, captured.hints)
                    or line_that_names(captured.host, refusal.change.path)
                    or captured.definition
                )
            refusal.lost_items |= captured.host.lost_items
            refusal.is_set_up |= isinstance(refusal, ChangeError) and makes_state(captured.host)
            advise(refusal, captured.optimisers)
            raise

    def _text_is_whole(self, captured: Capture) -> bool:
        """Whether the step only joins up the text that the host fills in; see `host.templates`."""
        try:
            again = capture(self._request, captured.hints.with_host(long_markers=True))
        except (RefusalError, RetryError):
            return False
        facts = [(x.script.templates.literals, x.operations) for x in (captured, again)]
        return facts[0] == facts[1]

    def _find_host_calls(self, captured: Capture, changes: Sequence[Change]) -> None:
        """Start again with wider hints, if host calls could make `changes` that a program can't."""
        if not changes or captured.host.lost_items or makes_state(captured.host):
            return
        hints, watch = captured.hints, ChangeWatch(captured.host.changes)
        self._request.consider_loops(captured.evidence, False)
        again = capture(self._request, hints, watch=watch)
        if wider := discovery.for_changes(changes, watch.calls, hints.host, again.evidence):
            self._changes += captured.host.changes
            found = (x for key, x in wider.functions.items() if key not in hints.host.functions)
            self._rehearsed |= {x.__code__ for x in found}
            self._rehearsed |= {None} if wider.objects is not hints.host.objects else set()
            raise RetryError(dataclasses.replace(hints, host=wider))

    def _make_calls(self, captured: Capture) -> Hints:
        """Really make the host calls up to the one at which the capture stopped."""
        tape, hints, symbolic = self._request.tape, captured.hints, captured.numbers.symbolic
        if not tape.is_live:
            raise RefusalError("makes other host calls", "Call it once first.", captured.definition)
        for draft in captured.script.before:
            if isinstance(draft, DraftCall):
                is_inline = draft.call.key == draft.call.site and not draft.advances
                self._can_undo &= (None if is_inline else draft.call.key) in self._rehearsed
        numbers, locations = list(captured.arguments.leaves), [x.location for x in symbolic]
        with torch_function_off():
            for location in locations:
                tree.flatten(location.get(), numbers)
            captured.numbers.arithmetic.run(numbers)
            walk = captured.host.walk.again(
                [*host_objects(captured), *(x.identity for x in locations)]
            )
            blocks = captured.memory.blocks.values()
            written = AddressRanges(x.tensor() for x in blocks if x.written and x.kind == "outside")
            guards = Guards(walk)

        def is_state(tensor: torch.Tensor) -> bool:
            return isinstance(tensor, torch.nn.Parameter) or written.overlap(tensor)

        if self._request.draws_are_inputs:
            tape.bookmarks.append(Bookmark.at(hints.host.objects.values()))
        replay = Replay(Script(calls_before(captured.script)), guards, locations, (), is_state)
        try:
            replay.before(numbers, tape, is_whole=False)
        finally:
            tape.undo()
        host = hints.host
        for call, changes in replay.surprises:
            host = discovery.for_surprise(call.key, changes, host, walk)
        return dataclasses.replace(hints, host=host)

    def _undo_calls(self) -> bool:
        """Put back what the host calls that were made have changed. Return whether that is all."""
        tape = self._request.tape
        if tape.is_live and tape.calls and self._can_undo:
            tape.calls.clear()
            tape.bookmarks.clear()
            for change in reversed(self._changes):
                change.location.put(change.old)
        return not (tape.is_live and tape.calls)


def _endless(request: Request, by_stops: bool) -> RefusalError:
    if by_stops:
        what = f"branches on, or loops over, the results of over {MAX_STOPS} host calls"
        remedy = "Mark the function that holds them with hotloop.host."
    else:
        what, remedy = (
            "keeps new tensors in a cache each time it runs",
            "Call it without the cache.",
        )
    return RefusalError(what, remedy, first_line(request.function))
