"""Runs a step once under the recorder, and then undoes all that it did."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypeAlias

import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.function_mode import FunctionMode
from hotloop._fuse.capture.hints import Hints, RetryError, by_identity
from hotloop._fuse.capture.inputs import substitute
from hotloop._fuse.capture.interrupts import Abandoned, Interrupts
from hotloop._fuse.capture.optimisers import OptimiserRecorder, PendingState, advise
from hotloop._fuse.capture.result import Capture, NumberTrace
from hotloop._fuse.host.guards import Modes, changed_mode, modes
from hotloop._fuse.host.snapshots import Change
from hotloop._fuse.host.tracer import HostTrace, PythonTracer
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError, located
from hotloop._fuse.source import first_line

LineTracer: TypeAlias = Callable[[FrameType, str, object], "LineTracer | None"]
_HOOK_HOLDERS = (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])


class Request(NamedTuple):
    """What to record. It stays the same over all the attempts at one recording."""

    function: Callable[..., object]
    arguments: tree.Flat
    pending: PendingState  # gains the optimiser state that a first step needs
    draws_are_inputs: bool  # for `verify`, which gives the program eager torch's random numbers
    interrupts: Interrupts


def capture(request: Request, hints: Hints, line_tracer: LineTracer | None = None) -> Capture:
    """Make one attempt at recording the step. Signals must be held meanwhile.

    Raises:
        RetryError: The step needs proxies that `hints` lacks, or imported a module.
        RefusalError: The step failed, or did something that a program can't repeat.
    """
    function, arguments = request.function, request.arguments
    walk = StateWalk()
    tracer = PythonTracer(walk, request.interrupts.poll)
    recorder = Recorder(
        tracer, request.interrupts.poll, request.draws_are_inputs, hints.numbers_per_step
    )
    optimisers = OptimiserRecorder(recorder, request.pending)
    result, loses_history = tree.flat(None), False

    with contextlib.ExitStack() as undo:
        _configure_torch(undo)
        with torch._C.DisableTorchFunction():
            inputs = substitute(recorder, arguments.leaves, hints, undo)
        given = tree.Flat(arguments.spec, inputs.leaves)
        args, kwargs = given.build()
        _add_roots(walk, function, arguments)
        undo.enter_context(optimisers.hooked())
        before = modes()
        try:
            returned = _call(request, recorder, lambda: function(*args, **kwargs), line_tracer)
            with torch._C.DisableTorchFunction():
                result = tree.flat(returned, lambda x: id(x) not in walk.seen)
                recorder.memory.used.update(map(id, result.leaves))
                has_history = any(getattr(x, "grad_fn", None) for x in result.leaves)
                loses_history = has_history and not recorder.ran_backward
                result = result.with_tensors(torch.Tensor.detach)
            _require_same_modes(before)
            _require_same_arguments(function, (args, kwargs), given)
        except Exception as error:
            tracer.refusal = tracer.refusal or located(error)
        finally:
            host = tracer.finish(_undo(recorder, optimisers, before))

    if request.interrupts.abandoned:  # the step may have caught it
        raise Abandoned
    _require_enough_hints(hints, recorder, optimisers, host)
    if (refusal := tracer.refusal or _identity_refusal(recorder, host)) is not None:
        refusal.lost_items |= host.lost_items
        raise advise(refusal, optimisers.finish())
    if host.imported:
        raise RetryError(hints)
    numbers = NumberTrace(
        inputs=recorder.number_inputs,
        arithmetic=recorder.arithmetic.finish(),
        symbolic=tuple(inputs.symbolic),
        items=tuple(inputs.items),
    )
    return Capture(
        definition=first_line(function),
        hints=hints,
        modes=before,
        arguments=arguments,
        inputs=inputs.leaves,
        result=result,
        graph=recorder.graph,
        memory=recorder.memory,
        host=host,
        numbers=numbers,
        optimisers=optimisers.finish(),
        operations=recorder.operations,
        draw_inputs=recorder.draw_inputs,
        generator=next(iter(recorder.generators), None),
        loses_history=loses_history,
    )


def _configure_torch(undo: contextlib.ExitStack) -> None:
    if gc.isenabled():  # a finalizer would be taken for part of the step
        undo.callback(gc.enable)
        gc.disable()
    undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    # oneDNN dispatches one opaque operation for a whole layer.
    undo.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    torch._C._set_mkldnn_enabled(False)


def _add_roots(walk: StateWalk, function: object, arguments: tree.Flat) -> None:
    walk.add(function, getattr(function, "__name__", "self"))
    for value in tree.objects(arguments.spec):
        walk.add(value, f"<{type(value).__name__} argument>")
    for kind in dict.fromkeys(map(type, arguments.leaves)):
        walk.add(kind, "")
    for module in _HOOK_HOLDERS:
        for name, hooks in vars(module).items():
            if name.startswith("_global_") and name.endswith("_hooks"):
                walk.add(hooks, f"{module.__name__}.{name}")


def _call(
    request: Request, recorder: Recorder, step: Callable[[], object], line_tracer: LineTracer | None
) -> object:
    previous = sys.gettrace()
    with FunctionMode(recorder).everywhere(), recorder, recorder.tracer.tracing():
        try:
            if line_tracer is not None:
                sys.settrace(line_tracer)
            request.interrupts.in_step = True
            return step()
        finally:
            request.interrupts.in_step = False
            if line_tracer is not None:
                sys.settrace(previous)


def _undo(recorder: Recorder, optimisers: OptimiserRecorder, before: Modes) -> tuple[Change, ...]:
    """Put back tensors, Python's state and torch's modes. Return what had changed in Python."""
    with torch._C.DisableTorchFunction():
        optimisers.release()
        changes = tuple(recorder.walk.changes())
        recorder.memory.restore()
        recorder.walk.undo(changes)
    torch.set_grad_enabled(before[0])
    torch.set_default_dtype(before[4])
    return changes


def _require_same_modes(before: Modes) -> None:
    if (after := modes()) != before:
        what = f"leaves {changed_mode(before, after)} changed"
        raise RefusalError(what, "Set it in a `with` block.")


def _require_same_arguments(function: object, arguments: object, given: tree.Flat) -> None:
    """The step got copies of the caller's containers, so a change to one would be lost."""
    opaque = set(map(id, tree.objects(given.spec)))
    with torch._C.DisableTorchFunction():
        # Both are taken apart as results, since the step may have made a batch take gradients.
        (spec, leaves), expected = (
            tree.flat(each, lambda x: id(x) not in opaque) for each in (arguments, given.build())
        )
    if spec != expected.spec or not all(map(tree.same, leaves, expected.leaves)):
        raise RefusalError(
            "changes a list, dict or object that it was given as an argument",
            "Work on a copy, such as `batch = dict(batch)`, and return what you want to keep.",
            first_line(function),
        )


def _require_enough_hints(
    hints: Hints, recorder: Recorder, optimisers: OptimiserRecorder, host: HostTrace
) -> None:
    """Start again if the step needs replacements that must be there before it runs."""
    conversions = {(id(scope), name): scope for scope, name in recorder.conversions}
    if recorder.item_kinds or hints.user_symbols:
        conversions |= {(key, "type"): scope for key, scope in host.type_callers.items()}
    items = by_identity(optimisers.counters)
    if conversions.keys() - hints.conversions.keys() or items.keys() - hints.items.keys():
        conversions, items = {**hints.conversions, **conversions}, {**hints.items, **items}
        raise RetryError(dataclasses.replace(hints, conversions=conversions, items=items))


def _identity_refusal(recorder: Recorder, host: HostTrace) -> RefusalError | None:
    if bool not in recorder.item_kinds or host.identity_test is None:
        return None
    return RefusalError(
        "has a bool from .item(), and an `is True` or `is False` that may be testing it",
        "Keep the bool a tensor, or write the test without `is`.",
        host.identity_test,
    )
