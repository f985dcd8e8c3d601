"""Takes a step through the stages, capture and binding, until one attempt gets through both."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding import BoundStep, bind
from hotloop._fuse.binding.counters import CounterError
from hotloop._fuse.capture import Capture, Hints, capture
from hotloop._fuse.capture.attempt import Request
from hotloop._fuse.capture.blame import line_of
from hotloop._fuse.capture.hints import RetryError
from hotloop._fuse.capture.interrupts import Interrupts
from hotloop._fuse.capture.optimisers import PendingState, advise
from hotloop._fuse.graph import Unsupported
from hotloop._fuse.host.effects import ChangeError, line_that_names
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import first_line

MAX_ATTEMPTS = 32
# A recording changes what the whole process shares, such as builtins and torch's global hooks.
lock = threading.RLock()
_recording_threads: set[int] = set()


class Recorded(NamedTuple):
    step: BoundStep
    seconds: float  # that the last attempt took, which is what recording it again would cost


def is_recording() -> bool:
    """Whether this thread is inside a step that is being recorded."""
    return bool(_recording_threads) and threading.get_ident() in _recording_threads


def record(
    function: Callable[..., object],
    arguments: tree.Flat,
    hints: Hints,
    pending: PendingState,
    draws_are_inputs: bool,
) -> Recorded:
    """Record a step. Nothing changes, except that `pending` gains new optimiser state."""
    request = Request(function, arguments, pending, draws_are_inputs, Interrupts())
    with lock:
        for _ in range(MAX_ATTEMPTS):
            start = time.perf_counter()
            outcome = request.interrupts.hold(functools.partial(_attempt, request, hints))
            if isinstance(outcome, BoundStep):
                return Recorded(outcome, time.perf_counter() - start)
            hints = outcome
    raise RefusalError(
        "keeps new tensors in a cache each time it runs",
        "Call it without the cache.",
        first_line(function),
    )


def _attempt(request: Request, hints: Hints) -> BoundStep | Hints:
    """Return the step, or the hints with which to try again."""
    _recording_threads.add(threading.get_ident())
    try:
        return _bind(capture(request, hints), request)
    except RetryError as retry:
        return retry.hints
    except Unsupported as error:
        raise RefusalError("can't be compiled", str(error), first_line(request.function)) from None
    except RefusalError as refusal:
        # A symbol may be at fault. A real number can't be, and is guarded by its value.
        if hints.has_symbols and not isinstance(refusal, CounterError) and not refusal.lost_items:
            return hints.with_fewer_symbols()
        raise
    finally:
        _recording_threads.discard(threading.get_ident())


def _bind(captured: Capture, request: Request) -> BoundStep:
    try:
        with torch._C.DisableTorchFunction():
            return bind(captured)
    except RefusalError as refusal:
        if isinstance(refusal, ChangeError) and (
            captured.host.lost_items or not captured.hints.has_symbols
        ):
            refusal.place = (
                line_of(refusal.change, request, captured.hints)
                or line_that_names(captured.host, refusal.change.path)
                or captured.definition
            )
        refusal.lost_items |= captured.host.lost_items
        advise(refusal, captured.optimisers)
        raise
