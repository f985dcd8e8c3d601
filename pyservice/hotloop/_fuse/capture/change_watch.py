"""Tells which of a step's calls make each of some changes, while the step runs again."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from types import FrameType

from hotloop._fuse.host.bytecode import use_of_result
from hotloop._fuse.host.snapshots import (
    WHOLE,
    Change,
    ContentSnapshot,
    SequenceSnapshot,
    TensorSnapshot,
)
from hotloop._fuse.source import is_installed, runs_for_user


def can_be_host_call(frame: FrameType) -> bool:
    """Of torch's code only a scheduler's can be, and of a library's only what the user calls."""
    return runs_for_user(frame) or "lr_scheduler" in frame.f_code.co_filename


@dataclasses.dataclass(eq=False)
class ChangingCall:
    frame: FrameType
    parent: ChangingCall | None
    model_uses: int  # of the whole step, when it began
    # Whether it goes from the user's own code into a package, for no result, and has returned
    # without using the model. A logger is such, even if it computes with what it is given.
    is_sink: bool = False
    was_stopped: bool = False  # before its end, so that its work may be unknown
    # The locations that it changed with its callees, and those that its own code changed.
    changed: dict[Hashable, Change] = dataclasses.field(default_factory=dict)
    own: set[Hashable] = dataclasses.field(default_factory=set)


class ChangeWatch:
    """Call it as each frame starts and ends."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._changes = [x for x in changes if not isinstance(x.snapshot, TensorSnapshot)]
        self._states: list[object] = []
        self._open: list[ChangingCall] = []
        self.calls: list[ChangingCall] = []

    def __call__(self, frame: FrameType, event: str, is_stopped: bool, model_uses: int) -> None:
        if not can_be_host_call(frame):
            return
        before, self._states = self._states, list(map(_state, self._changes))
        for change, old, new in zip(self._changes, before, self._states, strict=False):
            if self._open and not _is_same(change, old, new):
                self._open[-1].own.add(identity := change.location.identity)
                for call in self._open:
                    call.changed[identity] = change
        if event == "call":
            self._open.append(
                ChangingCall(frame, self._open[-1] if self._open else None, model_uses)
            )
            self.calls.append(self._open[-1])
        elif self._open and self._open[-1].frame is frame:
            call = self._open.pop()
            call.was_stopped = is_stopped
            if call.parent and not is_stopped and call.model_uses == model_uses:
                call.is_sink = _only_enters_package(call.parent.frame, frame)


def _only_enters_package(caller: FrameType, callee: FrameType) -> bool:
    outer, inner = (is_installed(x.f_code.co_filename) for x in (caller, callee))
    return inner and not outer and use_of_result(caller) == "discarded"


def _state(change: Change) -> object:
    snapshot = change.snapshot
    if isinstance(snapshot, ContentSnapshot):
        return snapshot.read()
    if isinstance(snapshot, SequenceSnapshot):
        return list(map(id, snapshot.base.__iter__(snapshot.owner)))
    if change.key is WHOLE:
        return list(map(id, dict.keys(snapshot.owner)))
    return change.location.get()


def _is_same(change: Change, old: object, new: object) -> bool:
    if isinstance(change.snapshot, ContentSnapshot):
        return change.snapshot.equal(new, old)
    return old == new if change.key is WHOLE else old is new
