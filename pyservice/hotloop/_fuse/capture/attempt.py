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
from hotloop._fuse.capture import kernels
from hotloop._fuse.capture.change_watch import ChangeWatch
from hotloop._fuse.capture.checkpoints import close_checkpoints
from hotloop._fuse.capture.discovery import Evidence, for_effect, with_compared, without_shared
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.edits import GivenTree
from hotloop._fuse.capture.function_mode import FunctionMode
from hotloop._fuse.capture.hints import Hints, RetryError, by_identity
from hotloop._fuse.capture.host_calls import HostRecorder, NeedsResult
from hotloop._fuse.capture.inputs import substitute
from hotloop._fuse.capture.interception import can_hold_proxy, intercept
from hotloop._fuse.capture.interrupts import Abandoned, Interrupts
from hotloop._fuse.capture.optimisers import OptimiserRecorder, PendingState, advise
from hotloop._fuse.capture.result import Capture, NumberTrace
from hotloop._fuse.capture.verifiable import require_verifiable
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host import constructors
from hotloop._fuse.host.bytecode import is_in_loop
from hotloop._fuse.host.effects import new_keys, without_scratch
from hotloop._fuse.host.guards import Modes, changed_mode, modes
from hotloop._fuse.host.script import CONTAINERS, Tape
from hotloop._fuse.host.snapshots import Change, Identity
from hotloop._fuse.host.templates import has_marker
from hotloop._fuse.host.tracer import HostTrace, PythonTracer, is_patch
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import EffectError, OrderError, RefusalError, located
from hotloop._fuse.source import first_line, run_step, users_frames

LineTracer: TypeAlias = Callable[[FrameType, str, object], "LineTracer | None"]
MAX_UNROLLED = 64  # optimisers' steps, beyond which a loop is looked for
_HOOK_HOLDERS = (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])


class Request(NamedTuple):
    """What to record. It stays the same over all the attempts at one recording."""

    function: Callable[..., object]
    arguments: tree.Flat
    pending: PendingState  # gains the optimiser state that a first step needs
    draws_are_inputs: bool  # for `verify`, which gives the program eager torch's random numbers
    interrupts: Interrupts
    tape: Tape
    # Raises if a loop of the step is better kept, with only its body compiled, or if so
    # asked, the end of the step.
    consider_loops: Callable[[Evidence, bool], None]


def capture(
    request: Request,
    hints: Hints,
    line_tracer: LineTracer | None = None,
    watch: ChangeWatch | None = None,
    blockers: list[RefusalError] | None = None,
) -> Capture:
    """Make one attempt at recording the step. Signals must be held meanwhile.

    The last three arguments are for finding things out about a step that has been refused. With a
    list of `blockers`, it goes on past all that it can, and the capture is of no other use.

    Raises:
        RetryError: The step needs proxies or host calls that `hints` lacks, or imported a module.
        RefusalError: The step failed, or did something that a program can't repeat.
    """
    function, arguments, poll = request.function, request.arguments, request.interrupts.poll
    walk = StateWalk(hosted=hints.host.functions)
    tracer = PythonTracer(walk, poll)
    recorder = Recorder(
        tracer, poll, request.draws_are_inputs, hints.numbers_per_step, request.tape.branches
    )
    recorder.blockers = blockers
    optimisers = OptimiserRecorder(recorder, request.pending, _limit_of(hints, recorder))
    result, loses_history, without_loop = tree.flat(None), False, None
    stored: set[Identity] = set()

    with contextlib.ExitStack() as undo:
        _configure_torch(undo)
        calls = recorder.calls = HostRecorder(recorder, hints.host, request.tape, undo)
        if watch is not None:
            tracer.observer = lambda frame, event: watch(
                frame, event, calls.is_stopped, tracer.model_uses
            )
        with torch_function_off():
            inputs = substitute(recorder, arguments.leaves, hints, undo)
        intercept(calls, hints.host, undo)
        given = tree.Flat(arguments.spec, inputs.leaves)
        args, kwargs = given.build()
        opaque = set(map(id, tree.objects(given.spec)))
        with torch_function_off():
            copies = GivenTree((args, kwargs), lambda x: id(x) not in opaque)
        calls.given.append((CONTAINERS, copies, "it was given as an argument"))
        undo.enter_context(optimisers.hooked())
        undo.enter_context(recorder.draws.repeatable())
        before = modes()

        def step() -> object:
            returned = run_step(function, args, kwargs)
            with recorder.unrecorded():
                recorder.prefixes.fix_kept()
                calls.handovers.before_call(())
                stored.update(calls.store_values())
                calls.lacking |= calls.handovers.finish()
                calls.repeat_edits(first_line(function))
            return returned

        try:
            _add_roots(walk, function, arguments)
            returned = _call(request, recorder, step, line_tracer)
            with torch_function_off():
                result = tree.flat(returned, lambda x: id(x) not in walk.seen)
                recorder.memory.used.update(map(id, result.leaves))
                calls.keep(result.leaves)
                tensors = (x for x in result.leaves if isinstance(x, torch.Tensor))
                loses_history = any(x.grad_fn for x in tensors) and tracer.training is None
                if hints.host.takes_arrays:
                    _require_no_new_leaf(result, walk, function)
                result = result.with_tensors(torch.Tensor.detach)
            _require_same_modes(before)
        except NeedsResult:
            with torch_function_off():
                stored.update(x.location.identity for x in calls.host_stores())
        except _TooLong as stop:
            without_loop = stop.hints
        except Exception as error:
            tracer.refusal = tracer.refusal or located(error)
        finally:
            changes = _undo(recorder, optimisers, before)
            kept = (x for x in changes if x.location.identity not in stored and not calls.is_own(x))
            host = tracer.finish(without_scratch(list(kept)), new_keys(changes))

    if request.interrupts.abandoned:  # the step may have caught it
        raise Abandoned
    if blockers is not None and tracer.refusal is not None and not tracer.refusal.fails_eagerly:
        blockers.append(tracer.refusal)
    last = tracer.refusal.frames if isinstance(tracer.refusal, EffectError) else calls.stopped_in
    evidence = Evidence(
        walk, tracer.working, tracer.packages, tracer.training or users_frames(last)
    )
    is_refused = tracer.refusal is not None and not (hints.has_symbols or host.lost_items)
    has_effect = is_refused and isinstance(tracer.refusal, EffectError)
    if without_loop and without_loop.unrolls == hints.unrolls:  # only the step's own loop counts
        evidence = dataclasses.replace(evidence, callers=evidence.callers[:1])
    if without_loop or recorder.needs_host or has_effect:
        request.consider_loops(evidence, False)
    if calls.used_arrays:
        compared = with_compared(hints.host, calls.used_arrays)
        raise RetryError(dataclasses.replace(hints, host=compared))
    if narrower := without_shared(hints.host, walk):
        raise RetryError(dataclasses.replace(hints, host=narrower))
    if without_loop:
        raise RetryError(without_loop)
    if request.draws_are_inputs and calls.has_calls:
        require_verifiable(calls.finish(), hints.host)
    _require_enough_hints(hints, recorder, calls, optimisers, host)
    if (refusal := tracer.refusal or _identity_refusal(recorder, host)) is not None:
        refusal.lost_items |= host.lost_items
        if wider := for_effect(refusal, hints.host, evidence):
            raise RetryError(dataclasses.replace(hints, host=wider))
        if calls.has_guessed and refusal.fails_eagerly:  # a guess may not fit the real results
            raise RetryError(hints.with_host(guesses=False))
        if calls.has_unused_text and not refusal.lost_items:
            raise RetryError(hints.with_host(takes_text=False))
        if isinstance(refusal, OrderError) and tracer.training:
            running = [x for x in tracer.training if x in refusal.frames]
            refusal.evidence = dataclasses.replace(evidence, callers=running)
        raise advise(refusal, optimisers.finish())
    if any(map(has_marker, tree.atoms(result.spec))):
        raise RetryError(hints.with_host(takes_text=False))
    if host.imported:
        raise RetryError(hints)
    _require_host_locations(hints, [x for x in changes if x.location.identity in stored])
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
        draw_inputs=recorder.draws.inputs,
        generator=recorder.draws.source(),
        loses_history=loses_history,
        script=calls.finish(),
        branches=tuple(recorder.branches.taken),
        evidence=evidence,
        is_partial=calls.is_stopped,
    )


class _TooLong(BaseException):
    """Unwinds a step whose updates seem to be in a loop. If none is found, `hints` go on."""

    def __init__(self, hints: Hints) -> None:
        super().__init__()
        self.hints = hints


def _limit_of(hints: Hints, recorder: Recorder) -> Callable[[int], None]:
    def check(steps: int) -> None:
        if steps > MAX_UNROLLED and not hints.unrolls:
            raise _TooLong(dataclasses.replace(hints, unrolls=True))
        # The later rounds of the step's own loop would tell nothing more about keeping it.
        frames = recorder.tracer.training if recorder.needs_host and hints.seeks_loop else None
        if steps == 1 and frames and is_in_loop(frames[0]):
            raise _TooLong(dataclasses.replace(hints, seeks_loop=False))

    return check


def _require_no_new_leaf(result: tree.Flat, walk: StateWalk, function: object) -> None:
    """A loop's later rounds would find such a variable taking no gradients."""
    tensors = (x for x in result.leaves if isinstance(x, torch.Tensor) and id(x) not in walk.seen)
    if any(x.is_leaf and x.requires_grad for x in tensors):
        raise RefusalError(
            "keeps a new tensor that takes gradients in a variable, for a loop's next round",
            "Call requires_grad_() at the start of each round, on a variable of that round alone.",
            first_line(function),
        )


def _configure_torch(undo: contextlib.ExitStack) -> None:
    if gc.isenabled():  # a finalizer would be taken for part of the step
        undo.callback(gc.enable)
        gc.disable()
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # for torch.compile's modules
    undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    undo.enter_context(kernels.plain())


def _add_roots(walk: StateWalk, function: object, arguments: tree.Flat) -> None:
    walk.add(function, getattr(function, "__name__", "self"))
    for value in tree.objects(arguments.spec):
        name = type(value).__name__  # a loop's variables go by their own names
        walk.add(value, "" if name == "Variables" else f"<{name} argument>")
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
        except BaseException as error:
            recorder.tracer.pause()
            close_checkpoints(error)
            raise
        finally:
            request.interrupts.in_step = False
            if line_tracer is not None:
                sys.settrace(previous)


def _undo(recorder: Recorder, optimisers: OptimiserRecorder, before: Modes) -> tuple[Change, ...]:
    """Put back tensors, Python's state and torch's modes. Return what had changed in Python."""
    with torch_function_off():
        optimisers.release()
        changes = tuple(x for x in recorder.walk.changes() if not is_patch(x))
        recorder.memory.restore()
        recorder.walk.undo(changes)
    torch.set_grad_enabled(before[0])
    torch.set_default_dtype(before[4])
    return changes


def _require_same_modes(before: Modes) -> None:
    if (after := modes()) != before:
        what = f"leaves {changed_mode(before, after)} changed"
        raise RefusalError(what, "Set it in a `with` block.")


def _require_enough_hints(
    hints: Hints,
    recorder: Recorder,
    calls: HostRecorder,
    optimisers: OptimiserRecorder,
    host: HostTrace,
) -> None:
    """Start again if the step needs replacements that must be there before it runs."""
    wanted, refusal = recorder.conversions, recorder.tracer.refusal
    if isinstance(refusal, EffectError) and refusal.frames:  # a constructor raises a TypeError
        wanted = wanted + constructors.called_by(refusal.frames[0])
    conversions = {(id(scope), name): scope for scope, name in wanted}
    has_host_values = bool(calls.has_calls or hints.host.objects)
    if has_host_values or recorder.item_kinds or hints.user_symbols:
        callers = host.builtin_callers.items()
        conversions |= {key: x for key, x in callers if has_host_values or key[1] == "type"}
    items = by_identity(optimisers.counters)
    if conversions.keys() - hints.conversions.keys() or items.keys() - hints.items.keys():
        conversions, items = {**hints.conversions, **conversions}, {**hints.items, **items}
        raise RetryError(dataclasses.replace(hints, conversions=conversions, items=items))
    if calls.lacking:
        raise RetryError(hints.with_host(**calls.lacking))
    if calls.operands.strangers.keys() - hints.host.strangers.keys():
        strangers = {**calls.operands.strangers, **hints.host.strangers}
        raise RetryError(hints.with_host(strangers=strangers))


def _require_host_locations(hints: Hints, stores: list[Change]) -> None:
    """A location in which the host stores can't be guarded, so it becomes the host's own."""
    objects = by_identity(x.location for x in stores if can_hold_proxy(x.old))
    if objects.keys() - hints.host.objects.keys():
        raise RetryError(hints.with_host(objects={**hints.host.objects, **objects}))


def _identity_refusal(recorder: Recorder, host: HostTrace) -> RefusalError | None:
    if bool not in recorder.item_kinds or host.identity_test is None:
        return None
    return RefusalError(
        "has a bool from .item(), and an `is True` or `is False` that may be testing it",
        "Keep the bool a tensor, or write the test without `is`.",
        host.identity_test,
    )
