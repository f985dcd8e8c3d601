"""Finds the line at which a step changes a piece of Python state, for the error that refuses it."""

from __future__ import annotations

import contextlib
from types import FrameType

import torch

from hotloop._fuse.capture.attempt import LineTracer, Request, capture
from hotloop._fuse.capture.hints import Hints, RetryError
from hotloop._fuse.host.snapshots import Change, TensorSnapshot
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place, here, origin


def line_of(change: Change, request: Request, hints: Hints) -> Place | None:
    """Run the step again, and look for the change after each of the user's lines."""
    lines: list[Place] = []
    found: list[Place] = []

    def has_happened() -> bool:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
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
