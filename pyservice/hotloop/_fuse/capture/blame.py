"""Runs a refused step again, to find the line at fault and what else would be refused."""

from __future__ import annotations

import contextlib
from types import FrameType

import torch

from hotloop._fuse.capture.attempt import LineTracer, Request, capture
from hotloop._fuse.capture.discovery import is_container
from hotloop._fuse.capture.hints import Hints, RetryError
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.effects import line_that_names, refusals
from hotloop._fuse.host.snapshots import Change, TensorSnapshot
from hotloop._fuse.refusal import EffectError, RefusalError
from hotloop._fuse.source import Place, here, origin


def line_of(change: Change, request: Request, hints: Hints) -> Place | None:
    """Run the step again, and look for the change after each of the user's lines."""
    lines: list[Place] = []
    found: list[Place] = []

    def has_happened() -> bool:
        with torch_function_off(), torch._C._DisableTorchDispatch():
            named = isinstance(change.snapshot, TensorSnapshot) or type(change.key) is str
            return any(not named or x.key == change.key for x in change.snapshot.changes())

    def trace(frame: FrameType, event: str, argument: object) -> LineTracer | None:
        if origin(frame.f_code.co_filename) != "user":
            return None
        if lines and not found and has_happened():
            found.append(lines[-1])
        lines.append(here(frame.f_back if event == "return" else frame))
        return trace

    if has_happened():  # it couldn't be undone, as with an iterator
        return None
    with contextlib.suppress(RefusalError, RetryError):
        capture(request, hints, trace)
    return found[0] if found else None


def other_blockers(first: RefusalError, request: Request, hints: Hints) -> list[RefusalError]:
    """Run a refused step again, past each blocker, and return those on other lines."""
    found: list[RefusalError] = []
    with contextlib.suppress(RefusalError, RetryError):
        host = capture(request, hints, blockers=found).host
        for error in refusals(host):
            # Most changes could be left to the host, once the step had got that far.
            if not is_container(error.change):
                error.place = line_that_names(host, error.change.path) or first.place
                found.append(error)
    seen, others = {first.place, (first.what, first.remedy)}, []
    for each in found:
        keys = each.place, (each.what, each.remedy)
        if seen.isdisjoint(keys) and not _may_be_hosted(each):
            others.append(each)
            seen.update(keys)
    return others


def _may_be_hosted(error: RefusalError) -> bool:
    return isinstance(error, EffectError) and (
        error.culprit is not None
        or any(origin(x.f_code.co_filename) == "library" for x in error.frames)
    )
