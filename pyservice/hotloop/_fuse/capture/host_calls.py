"""Records a step's host calls, without making any of them. `host.script` says how they run."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any, Literal, NoReturn, TypeAlias

import torch

from hotloop._fuse import marks, tree
from hotloop._fuse.capture import callees, edits
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.handovers import Handovers
from hotloop._fuse.capture.hints import HostHints, Locations
from hotloop._fuse.capture.operands import Operands, packed
from hotloop._fuse.capture.result import DraftCall, ScriptTrace
from hotloop._fuse.host import bytecode
from hotloop._fuse.host.arithmetic import LATE, Formula, Line, combined, constant
from hotloop._fuse.host.diversion import original_of
from hotloop._fuse.host.numbers import Item, Symbol
from hotloop._fuse.host.replay import changed_its_calls
from hotloop._fuse.host.script import CONTAINERS, Call, Check, Outcome, Tape, register
from hotloop._fuse.host.snapshots import (
    WHOLE,
    Change,
    ContentSnapshot,
    Identity,
    Location,
    TensorSnapshot,
)
from hotloop._fuse.host.templates import has_marker
from hotloop._fuse.host.values import GETATTR, NEXT, HostValue, as_operand, take_one
from hotloop._fuse.refusal import LoopError, OrderError, RefusalError
from hotloop._fuse.source import Place, here

MAX_CALLS = 4096
# Whether the step must get a call's real result: always, if the call can still run before the
# program, not at all, or not at all since it is known to be `None`.
Need: TypeAlias = Literal["yes", "if early", "no", "never"]


class NeedsResult(BaseException):
    """Unwinds the step at a call whose result can't be guessed, so that the call can be made."""


class HostRecorder:
    """`tape` has the results of the step's first calls."""

    def __init__(
        self, recorder: Recorder, hints: HostHints, tape: Tape, undo: contextlib.ExitStack
    ) -> None:
        self._recorder, self._hints, self._tape, self._undo = recorder, hints, tape, undo
        self._indices = itertools.count()
        self.operands = Operands(recorder, hints, self._indices)
        self._templates = self.operands.templates
        self._before: list[DraftCall | Check] = []
        self._waiting: list[DraftCall] = []  # those that nothing so far needs before the program
        self._samples: list[Outcome] = []
        self._tensors: list[tuple[Formula, torch.Tensor]] = []
        # The containers of which the step has copies, by the register that lists the real ones.
        self.given: list[tuple[Hashable, edits.GivenTree, str]] = []
        self._rereads: dict[int, tuple[HostValue, DraftCall]] = {}
        self._reread_at: set[Identity] = set()
        self.handovers = Handovers(
            recorder.walk, self._templates, hints, lambda f, *x: self._record(f, x, {}, "never")
        )
        self._settled: dict[int, tuple[HostValue, object]] = {}
        self._first = -1  # the index of the last marked call that comes before the step's updates
        self._thread, self._has_read_program = threading.get_ident(), False
        self._undecided: set[Hashable] = set()
        self.lacking: dict[str, object] = {}  # the fields of `hints` that must be other
        self._spared: dict[int, Identity] = {}  # by the id of each one's proxy
        self.used_arrays: set[Identity] = set()
        self.stopped_in: list[FrameType] = []
        self.is_stopped = self.has_guessed = False

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Take the place of a host function, for the step's own call of it."""
        if not self._recorder.tracer.is_active():
            return function(*args, **kwargs)
        if callees.returns_nothing(function):
            self._record(function, args, kwargs, "never", True)
            return None
        return self._record(function, args, kwargs, _need_if_kept(), True)

    @property
    def _is_late(self) -> bool:
        """Whether a call from here on can only run after the program."""
        return self._has_read_program or bool(self._recorder.branches.taken)

    def is_active(self) -> bool:
        return self._recorder.tracer.is_active()

    def lazy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is GETATTR and callees.is_builtin_method(*args) and self.is_active():
            formula = combined(GETATTR, [self.operands.formula(args[0]), constant(args[1])])
            return HostValue(self, formula, BuiltinFunctionType)
        return self._record(
            function, args, kwargs, "if early" if callees.use_of_result() == "tested" else "no"
        )

    def early(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(function, args, kwargs, _need_if_kept())

    def now(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is len or function is type:  # a constructor may be looking the value over
            self._recorder.want_conversion(None)
        return self._record(function, args, kwargs, "yes")

    def iterate(self, *args: Any) -> Any:
        store = bytecode.store_of_result(sys._getframe(1)) if self.is_active() else None
        if store is None or len(args) != 1:
            return iter(*args)
        is_known = type(args[0]) is HostValue or id(args[0]) in self._recorder.walk.seen
        # A variable of a loop's body outlasts the step too, and its iterator is the host's.
        is_hosts = any(x.key == store.argval for x in self._hints.objects.values())
        if is_known and (is_hosts or not store.opname.startswith("STORE_FAST")):
            return self.lazy(iter, *args)
        return iter(*args)

    def text(self, function: Callable[..., str], *args: Any) -> str | None:
        if not self._hints.takes_text or not self._recorder.tracer.is_active():
            return None
        with self._recorder.unrecorded():
            self.operands.site = "text"
            formula = combined(function, [self.operands.formula(x) for x in args])
            return self._templates.marker(formula)

    def refuse_read(self, conversion: str | None = None) -> NoReturn:
        self._recorder.refuse_read(conversion)

    def held_at(self, location: Location) -> HostValue:
        """Return the proxy for an object of the host's own, which is looked up on each use."""
        proxy = HostValue(self, combined(location.get, []), type(value := location.get()))
        self.operands.note_proxy(proxy, value)
        if location.identity in self._hints.spared:
            self._spared[id(proxy)] = location.identity
        return proxy

    def check(self, line: Line) -> Formula:
        """Add a line of arithmetic on numbers that host calls have returned."""
        self._before.append(Check(index := next(self._indices), line))
        return register(index)

    def _record(
        self, function: Any, args: Any, kwargs: Any, needs: Need, is_whole: bool = False
    ) -> Any:
        """`is_whole` marks a call of a host function, and not a use of a host's value."""
        if threading.get_ident() != self._thread:
            return self.operands.on_real_values(function, args, kwargs)
        if self.is_stopped:  # a `finally` block of the step
            raise NeedsResult
        recorder = self._recorder
        recorder.has_host_calls = True
        if not is_whole:
            self.used_arrays.update(self._spared[id(x)] for x in args if id(x) in self._spared)
        with recorder.unrecorded():
            values = (*args, *kwargs.values())
            self.handovers.before_call(() if self.operands.only_reads(function) else values)
            draft = self._draft(function, args, kwargs, is_whole)
            draft = draft._replace(is_used=needs not in ("no", "never"))
            if needs == "never":
                draft, needs = _untested(draft), "no"
            self._has_read_program |= LATE in draft.sources
            # A call that changes its argument is then found out before the step is taken.
            is_probed = bool(draft.call.handed) and needs == "no" and not draft.writes
            if is_probed and not self._is_late:
                self._stop_for(**self.handovers.hints_for_arrays(values))
            needs = "if early" if is_probed else needs
            if self._is_late and needs == "yes":
                raise _out_of_order()
            # After an update, a marked call may be an evaluation, which must see the new weights.
            if (
                draft.is_marked
                and draft.writes
                and needs != "no"
                and callees.use_of_result() != "tested"
            ):
                if draft.call.site not in self._hints.samplers:
                    self._undecided.add(draft.call.site)
                    needs = "no"
            elif needs != "no" and self._undecided and not self._is_late:
                self._stop_for(samplers=self._hints.samplers | self._undecided)
            if draft.is_marked and self._may_run_first(draft):
                self._first = draft.call.index
            self._waiting.append(draft)
            outcome = None if self._is_late else self._assumed(draft, function, needs != "no")
            if outcome is None:
                result = HostValue(self, register(draft.call.index, self._is_late))
            else:
                result = self._take(outcome)
            self._reread(draft.changed)
        if outcome is not None and outcome.error is not None:
            raise outcome.error
        return result

    def _stop_for(self, **lacking: object) -> None:
        """End the attempt if it lacks any hints."""
        if lacking:
            self.lacking, self.is_stopped = lacking, True
            raise NeedsResult

    def _may_run_first(self, draft: DraftCall) -> bool:
        """Such a call may fill a tensor that the program reads, though it returns nothing."""
        leaves = tree.flat([x.new for x in draft.assigned]).leaves
        is_computed = any(type(x) is Item or isinstance(x, torch.Tensor) for x in leaves)
        return not (self._is_late or draft.writes or is_computed or draft.call.name == "print")

    def _draft(self, function: Any, args: Any, kwargs: Any, is_whole: bool) -> DraftCall:
        recorder, index, place = self._recorder, next(self._indices), here()
        if index > MAX_CALLS:
            raise LoopError(f"makes over {MAX_CALLS:,} host calls", "Mark fewer, wider ones.")
        frames = callees.own_frames()
        name = callees.name_of(self.operands.real(function))
        site = (name, *((x.f_code, x.f_lasti) for x in frames))
        operands = self.operands.of_call(site, function, args, kwargs)
        handed = self.operands.note_handed(function, is_whole, place, self.handovers)
        for each in (function, *args) if function is not as_operand else ():
            self._settled.pop(id(each), None)
        self._templates.used.add(id(function))
        key = original_of(function).__code__ if type(function) is FunctionType else site
        advances = function is NEXT or function is take_one or function is iter
        is_opaque = (is_whole or advances) and not callees.only_prints(function, args, kwargs)
        is_opaque = is_opaque and not any(function is x for x in marks.self_contained)
        changed = {
            **self._hints.changes.get(key, {}),
            **(callees.rates_set_by(function, args) if is_whole else {}),
        }
        call = Call(
            index,
            operands.read,
            name,
            place,
            site,
            key,
            is_whole=is_whole and not callees.only_computes(function),
            is_opaque=is_opaque or self.operands.is_foreign(function),
            may_be_tested=callees.use_of_result() in ("kept", "tested")
            and any(bytecode.tests_for_none(x.f_code) for x in frames[:2]),
            handed=handed,
            changes=frozenset(changed),
        )
        recorder.tracer.note_host_call(index, frames)
        assigned = self._assigned() if call.is_opaque else []
        is_marked = is_whole and id(function) not in self._hints.found
        return DraftCall(
            call,
            operands.sources,
            assigned,
            recorder.memory.writes,
            is_marked,
            advances,
            changed,
            uses_objects=self.operands.has_used_objects,
        )

    def settled(self, value: HostValue) -> Any:
        """Once it is too late for a call, a value that has been asked for before will do again."""
        if not self._is_late or id(value) not in self._settled:
            self._settled[id(value)] = value, self.now(as_operand, value)
        return self._settled[id(value)][1]

    def keep(self, leaves: list[tree.Leaf]) -> None:
        """Note the host's values that the step returns."""
        self._templates.used.update(map(id, leaves))

    def _assigned(self) -> list[Change]:
        """Return what the step has assigned so far in Python."""
        hidden = TensorSnapshot | ContentSnapshot
        snapshots = (x for x in self._recorder.walk.snapshots if not isinstance(x, hidden))
        changes = itertools.chain.from_iterable(x.changes() for x in snapshots)
        return [x for x in changes if x.key is not WHOLE and not self.is_own(x)]

    def is_own(self, change: Change) -> bool:
        """Whether it is a proxy that `_reread` or the optimisers' recorder has put there."""
        return id(change.new) in self._rereads or type(change.new).__name__ == "_Groups"

    def _assumed(self, draft: DraftCall, function: object, is_needed: bool) -> Outcome | None:
        """Return what the call is taken to give, if the step needs to know."""
        at, site = len(self._samples) + len(self._waiting) - 1, draft.call.site
        if at < len(self._tape.calls):
            if (outcome := self._tape.calls[at]).site != site:
                raise changed_its_calls(draft.call)
            self._recorder.tracer.note_work()  # a wider host call would make this one again
            is_tested = outcome.result is None and draft.call.may_be_tested
            return outcome if is_needed or is_tested or outcome.error else None
        if not is_needed:
            return None
        # A loop that ends by a call's result would never end on guesses.
        if function is not take_one and self._hints.guesses and site in self._hints.samples:
            self.has_guessed = True
            return self._hints.samples[site]
        self._move_up(Outcome(site, None))
        self.is_stopped, self.stopped_in = True, callees.own_frames()
        raise NeedsResult

    def _move_up(self, outcome: Outcome) -> None:
        """Put the waiting calls before the program. The last of them gives `outcome`."""
        self._before += self._waiting
        self._samples += [Outcome(x.call.site, ...) for x in self._waiting[:-1]]
        self._samples.append(outcome)
        self._waiting.clear()

    def _take(self, outcome: Outcome) -> Any:
        """Return the latest call's result, with the recorder's own values for its leaves."""
        draft, (form, leaves) = self._waiting[-1], outcome.parts()
        call = dataclasses.replace(draft.call, form=form)
        self._waiting[-1] = draft._replace(call=call)
        self._move_up(outcome)
        if isinstance(form, type):
            return None
        if type(outcome.result) is not bool:
            self._hints.samples[call.site] = outcome
        for kind in (x for x in tree.objects(form[0]) if isinstance(x, type)):
            self._recorder.walk.add(kind, "")  # the step may call its methods
        held = register(call.index)
        formulas = (combined(list.__getitem__, [held, constant(i)]) for i in range(len(leaves)))
        flat = tree.Flat(form[0], list(map(self._leaf, formulas, leaves)))
        result = flat.build()
        given = edits.GivenTree(result, lambda x: True)
        self.given.append(((call.index, CONTAINERS), given, "a host call returned"))
        return result

    def _leaf(self, formula: Formula, value: Any) -> Any:
        if type(value) in tree.NUMBERS:
            return Symbol(self._recorder, formula, value)
        if not isinstance(value, torch.Tensor):
            return HostValue(self, formula, type(value))
        if value.requires_grad:
            raise RefusalError(
                "gets a tensor that takes gradients from a host call",
                "No gradient passes through one. Return it detached, or don't mark the function.",
            )
        with torch._C._DisableTorchDispatch():
            copy = self._recorder.memory.argument(value)
        self._tensors.append((formula, copy))
        return copy

    def _reread(self, locations: Locations) -> None:
        """Let the rest of the step read anew the locations that a call is known to change."""
        for change in self._assigned() if locations else ():
            if change.location.identity in locations:
                raise both_change(change.path)
        self._reread_at.update(locations)
        for location in locations.values():
            draft = _untested(self._draft(location.get, (), {}, False))
            self._waiting.append(draft)
            value = HostValue(self, register(draft.call.index, self._is_late))
            self._rereads[id(value)] = value, draft
            self._undo.callback(location.put, location.get())
            location.put(value)

    def host_stores(self) -> list[Change]:
        """Return the assignments of a host's value, or to a host's location."""

        def is_hosts(change: Change) -> bool:
            if type(change.old) is HostValue or change.location.identity in self._reread_at:
                return True
            return HostValue in map(type, tree.flat(change.new).leaves) or has_marker(change.new)

        may_have = self.has_calls or self._templates.unused_texts or self._hints.objects
        return list(filter(is_hosts, self._assigned())) if may_have else []

    def store_values(self) -> set[Identity]:
        """Add a last call for each of `host_stores`, and return their locations."""
        for change in (stores := self.host_stores()):
            self._add_last(change.location.identity, change.location.put, [], change.new)
        return {x.location.identity for x in stores}

    def repeat_edits(self, place: Place) -> None:
        """Add last calls that repeat the step's assignments in its arguments and its samples."""
        for key, given, whose in self.given:
            if (found := given.edits()) is None:
                raise RefusalError(
                    f"changes a list, or a dict or object without tensors, that {whose}",
                    "Work on a copy, or keep it in an attribute or a global, where it may change.",
                    place,
                )
            for edit in found:
                parts = [register(key), *map(constant, edit[:2])]
                self._add_last((key, edit.container, edit.key), edits.apply, parts, edit.value)

    def _add_last(self, site: Hashable, store: Any, target: list[Formula], value: object) -> None:
        self.operands.site = site
        operands = packed(constant(store), [*target, self.operands.formula(value)])
        call = Call(next(self._indices), operands.read, "=", here(), site, site)
        self._waiting.append(DraftCall(call, operands.sources))

    def finish(self) -> ScriptTrace:
        first = [x for x in self._waiting if x.call.index <= self._first]
        self._before += first
        self._samples += [Outcome(x.call.site, ...) for x in first]
        del self._waiting[: len(first)]
        used = self._templates.used
        unread = {x.call.index for key, (_, x) in self._rereads.items() if key not in used}
        return ScriptTrace(
            before=tuple(self._before),
            after=tuple(x for x in self._waiting if x.call.index not in unread),
            samples=tuple(self._samples),
            outputs=self.operands.outputs,
            tensors=tuple(self._tensors),
            templates=self._templates,
            writes=self._recorder.memory.writes,
        )

    @property
    def has_unused_text(self) -> bool:
        return bool(self._templates.unused_texts)

    @property
    def has_calls(self) -> bool:
        return bool(self._before or self._waiting)


def _need_if_kept() -> Need:
    return "no" if callees.use_of_result() == "discarded" else "if early"


def _untested(draft: DraftCall) -> DraftCall:
    return draft._replace(call=dataclasses.replace(draft.call, may_be_tested=False))


def both_change(path: str) -> RefusalError:
    return RefusalError(
        f"changes `{path}`, and so does one of its host calls", "Change it in one of the two."
    )


def _out_of_order() -> OrderError:
    return OrderError(
        "needs the result of a host call that comes after a branch on a tensor, or after the host "
        "has been given one of the step's values",
        "Sample at the start of the step and log at its end, or fuse the two parts separately.",
    )
