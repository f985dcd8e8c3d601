"""Finishes a step's host calls: what each is shown, and which of the program's values they take."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding import late_writes
from hotloop._fuse.capture import Capture
from hotloop._fuse.capture.hints import RetryError
from hotloop._fuse.capture.interception import can_hold_proxy
from hotloop._fuse.capture.result import DraftCall, ScriptTrace
from hotloop._fuse.host.arithmetic import LATE, Formula, constant
from hotloop._fuse.host.script import Call, Check, Read, Script, register
from hotloop._fuse.host.snapshots import Change, Identity, Location, TensorSnapshot
from hotloop._fuse.host.templates import Unavailable
from hotloop._fuse.refusal import RefusalError


def calls_before(trace: ScriptTrace) -> tuple[Call | Check, ...]:
    """Return the steps that run before the program. Python is then as at the step's start."""
    return tuple(_early(trace, x) if isinstance(x, DraftCall) else x for x in trace.before)


def host_objects(capture: Capture) -> dict[Identity, Location]:
    """Return the locations in which the step found a proxy for an object of the host's."""
    return {key: x for key, x in capture.hints.host.objects.items() if can_hold_proxy(x.get())}


def finish_script(
    capture: Capture, changes: Sequence[Change]
) -> tuple[Script, dict[int, tree.Leaf]]:
    """Return the script, and the values that the program must put in its registers.

    `changes` are all that the step has made by its end, which is how later calls find Python.
    """
    trace, every = capture.script, changes
    changes = [x for x in every if not isinstance(x.snapshot, TensorSnapshot)]
    outputs, indices = dict(trace.outputs), itertools.count(-1, -1)
    saved: dict[Identity, Location] = {}

    def computed(value: Any) -> Formula:
        outputs[index := next(indices)] = value
        return register(index, is_late=True)

    def visible(draft: DraftCall) -> Iterator[tuple[Location, Read]]:
        then = {x.location.identity: x for x in draft.assigned}
        for change in changes:
            if (identity := change.location.identity) not in then:
                saved[identity] = change.location
                yield change.location, register(identity).read
            elif then[identity].new is change.new:
                del then[identity]
        for change in then.values():
            yield change.location, trace.templates.formula(change.new, computed).read

    after = tuple(
        dataclasses.replace(
            x.call,
            visible=tuple(visible(x)) if x.call.is_opaque else (),
            may_use_state=x.is_marked and x.writes == trace.writes,
        )
        for x in trace.after
    )
    after = tuple(late_writes.checked(x, capture, every) if x.is_opaque else x for x in after)
    before, last_read = calls_before(trace), capture.host.last_read
    # Text that no host call takes is the step's own to use, and so must be the real thing.
    if trace.templates.unused_texts:
        raise RetryError(capture.hints.with_host(takes_text=False))
    return Script(before, after, tuple(saved.values()), last_read, trace.samples), outputs


def _early(trace: ScriptTrace, draft: DraftCall) -> Call:
    visible = []
    for change in draft.assigned:
        formula = trace.templates.formula(change.new, _not_yet)
        if LATE in formula.sources:
            refuse: Callable[[], Exception] = functools.partial(_too_early, draft.call, change.path)
            formula = constant(Unavailable(refuse))
        visible.append((change.location, formula.read))
    may_use_state = draft.is_marked and not draft.writes
    return dataclasses.replace(draft.call, visible=tuple(visible), may_use_state=may_use_state)


def _not_yet(value: torch.Tensor) -> Formula:
    return register(None, is_late=True)


def _too_early(call: Call, path: str) -> RefusalError:
    refusal = RefusalError(
        f"needs the result of {call.name}(), which reads `{path}`, which the step computes",
        "The call was stopped there. Fuse the parts before and after it separately.",
        call.place,
    )
    refusal.lost_items = True
    return refusal
