"""Makes a step's host calls, and checks that each does what its recording assumed."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from hotloop._fuse import tree
from hotloop._fuse.dispatching import DispatchMode, torch_function_off
from hotloop._fuse.host.forms import Recogniser
from hotloop._fuse.host.guards import Guards
from hotloop._fuse.host.handed import contents, is_unchanged
from hotloop._fuse.host.script import CONTAINERS, Call, Check, Outcome, Script, Tape
from hotloop._fuse.host.snapshots import (
    WHOLE,
    Change,
    DictSnapshot,
    Identity,
    Location,
    Snapshot,
    TensorSnapshot,
)
from hotloop._fuse.refusal import RefusalError
from hotloop._lock import to_completion


class Surprise(NamedTuple):
    """A call changed state that the step reads, and its recording didn't expect that."""

    call: Call
    changes: list[Change]


class Replay:
    """Runs one script.

    `symbolic` are the locations that `guards` leave out since their numbers vary, and `assigned`
    those that the step itself sets. `is_state` tells the tensors that its program writes, and
    `is_read` all that it uses.
    """

    def __init__(
        self,
        script: Script,
        guards: Guards,
        symbolic: Sequence[Location],
        assigned: Collection[Identity],
        is_state: Callable[[torch.Tensor], bool],
        is_read: Callable[[torch.Tensor], bool] = lambda tensor: False,
    ) -> None:
        self._is_read = is_read
        self._script, self._guards, self._symbolic = script, guards, symbolic
        self._assigned, self._is_state = assigned, is_state
        # The first call from each site is watched once. A site is too slow to hash on every step.
        firsts = {x.site: x for x in reversed(script.calls) if x.is_opaque}
        self._unwatched = {x.index for x in firsts.values() if not x.may_use_state}
        opaque = [x for x in script.before if isinstance(x, Call) and x.is_opaque]
        self._last_opaque = opaque[-1].index if opaque else -1
        # A call after the program can do harm only through the little that the step reads later.
        self._later = {x.index: _read_after(x, script, guards) for x in script.after if x.is_opaque}
        self._recognisers = {x.index: Recogniser() for x in script.before if isinstance(x, Call)}
        self.surprises: list[Surprise] = []  # of the latest step
        self._known: dict[Identity, object] = {}  # the values that its calls have left so far

    def before(self, numbers: list[Any], tape: Tape, is_whole: bool = True) -> str | None:
        """Append the registers to `numbers`, and make the calls that come before the program.

        Returns why the step doesn't fit the script, if it doesn't. Unless the script `is_whole`,
        more calls may follow.
        """
        registers: dict[Hashable, object] = {}
        numbers.append(registers)
        self.surprises, self._known, count = [], {}, 0
        for step in self._script.before:
            if isinstance(step, Check):
                if (value := step.line.evaluate(numbers)) is None:
                    return f"Python branches on a number from a host call ({step.line.place})"
                registers[step.key] = value[0]
                continue
            if count == len(tape.calls):
                tape.calls.append(outcome := self._make(step, numbers))
                if step.index < self._last_opaque or not is_whole:
                    outcome.keep_values()
            else:
                outcome = self._hand_back(step, tape.calls[count])
            count += 1
            if self.surprises:
                return f"{step.name}() changed {self.surprises[0].changes[0].path}"
            if step.form is None and outcome.error is None:
                if outcome.result is None and step.may_be_tested:
                    return f"{step.name}() returned None ({step.place})"
                registers[step.index] = outcome.result
            elif outcome.has_form(step.form, self._recognisers[step.index]):
                registers[step.index] = outcome.parts()[1]
                registers[step.index, CONTAINERS] = outcome.containers
            else:
                return f"what {step.name}() gives has a new form, shape or dtype ({step.place})"
        if count < len(tape.calls):
            return "it makes other host calls"
        for location in self._script.saved:
            registers[location.identity] = location.get()
        return None

    def after(self, numbers: list[Any]) -> None:
        """Make the calls that come after the program, whose outputs must be in the registers."""
        registers = numbers[-1]
        for call in self._script.after:
            outcome = self._make(call, numbers)
            if outcome.error is not None:
                raise outcome.error
            if outcome.result is None and call.may_be_tested:
                raise RefusalError(
                    f"got None from {call.name}(), but was compiled as if it had got a value",
                    "The step's tensors have been updated. Test for None outside the step.",
                    call.place,
                )
            registers[call.index] = outcome.result
        for call, changes in self.surprises:
            for change in changes:
                if _is_read_after(call, change.location, self._script):
                    raise RefusalError(
                        f"may have used the old value of `{change.path}`, which {call.name}() "
                        "changes in the middle of the step",
                        "This step has been taken. Make that call at its end, or outside it.",
                        call.place,
                    )

    def _hand_back(self, call: Call, outcome: Outcome) -> Outcome:
        if outcome.site != call.site:
            raise changed_its_calls(call)
        for change in outcome.changes:
            change.location.put(change.new)
            self._known[change.location.identity] = change.new
        self._note(call, outcome.changes)
        return outcome

    def _make(self, call: Call, numbers: list[Any]) -> Outcome:
        if not call.handed:
            return self._make_in_place(call, numbers)
        handed = [(value := read(numbers), contents(value)) for read in call.handed]
        outcome = self._make_in_place(call, numbers)
        for value, before in handed:
            if not is_unchanged(value, before):
                refusal = RefusalError(
                    f"makes a {type(value).__name__} that {call.name}() changes in place",
                    "That is a host call, whose change the step can't see. Have it return a new "
                    "one, as np.random.permutation does, or make it in a function that "
                    "hotloop.host marks.",
                    call.place,
                )
                if call in self._script.after:
                    refusal.remedy += " This step has been taken without it."
                refusal.lost_items = True
                raise refusal
        return outcome

    def _make_in_place(self, call: Call, numbers: list[Any]) -> Outcome:
        """Make a call, with Python's variables as they are at its place in the step."""
        function, args, kwargs = call.operands(numbers)
        if not call.is_opaque:
            return _outcome(call, function, args, kwargs)
        shown = [(x, x.get(), read(numbers)) for x, read in call.visible]
        try:
            for location, _, value in shown:
                location.put(value)
            earlier = [x.get() for x in self._symbolic]
            is_first = call.index in self._unwatched
            with self._watch(call) if is_first else contextlib.nullcontext():
                outcome = _outcome(call, function, args, kwargs)
            self._unwatched.discard(call.index)
            pairs = [*zip(self._symbolic, earlier, strict=True), *((x, y) for x, _, y in shown)]
            changes = [Change(*x, old, x.get()) for x, old in pairs if not tree.same(x.get(), old)]
        finally:
            if shown:
                to_completion(_put_back, shown)
        with torch_function_off():
            later = self._later.get(call.index)
            changes += filter(self._is_news, self._guards.broken() if later is None else later())
        if changes:
            self._known |= {x.location.identity: x.new for x in changes}
            outcome.changes = [x for x in changes if _can_undo(x)]
            self._note(call, changes)
        return outcome

    def _watch(self, call: Call) -> _StateWatch:
        """A call after the program must not write what the program has already read, either."""
        is_missed = self._is_read if call in self._script.after else self._is_state
        return _StateWatch(call, self._is_state, is_missed)

    def _is_news(self, change: Change) -> bool:
        identity = change.location.identity
        if identity in self._assigned:
            return False
        return identity not in self._known or (
            change.key is not WHOLE and not tree.same(self._known[identity], change.new)
        )

    def _note(self, call: Call, changes: Sequence[Change]) -> None:
        if unexpected := [x for x in changes if x.location.identity not in call.changes]:
            self.surprises.append(Surprise(call, unexpected))


def _is_read_after(call: Call, location: Location, script: Script) -> bool:
    """Go by names, as the guards do: that of an attribute, or of the container of an item."""
    key = location.key
    name = (
        key if type(key) is str else [None, *re.findall(r"[^\W\d]\w*", location.snapshot.path)][-1]
    )
    return any(script.last_read.get(x, -1) >= call.index for x in (location.identity, name))


def _read_after(call: Call, script: Script, guards: Guards) -> Callable[[], list[Change]]:
    """Return a function that lists the changes to the guarded state that is read after a call."""
    wholes: list[Snapshot] = []
    items: list[tuple[Location, object]] = []
    for snapshot in guards.snapshots:
        if isinstance(snapshot, DictSnapshot):
            places = (
                (Location(snapshot, key), x)
                for key, x in snapshot.saved.items()
                if snapshot.watches(key)
            )
            items += [
                x for x in places if not callable(x[1]) and _is_read_after(call, x[0], script)
            ]
        elif not isinstance(snapshot, TensorSnapshot) and not snapshot.path.endswith(("__", ")")):
            wholes += [snapshot] * _is_read_after(call, Location(snapshot, WHOLE), script)
    owners, keys = [x.snapshot.owner for x, _ in items], [x.key for x, _ in items]
    values = [value for _, value in items]

    def changes() -> list[Change]:
        found = [change for snapshot in wholes for change in snapshot.changes()]
        if all(map(operator.is_, map(dict.get, owners, keys), values)):
            return found
        return found + [Change(*x, old, x.get()) for x, old in items if not tree.same(x.get(), old)]

    return changes


def changed_its_calls(call: Call) -> RefusalError:
    refusal = RefusalError(
        f"made other host calls when it was recorded again, at {call.name}()",
        "Those that had run stand, and nothing else has changed. Mark the widest call that has no "
        "tensor work of the step in it with hotloop.host.",
        call.place,
    )
    refusal.lost_items = True
    return refusal


def _outcome(call: Call, function: Callable[..., object], args: Any, kwargs: Any) -> Outcome:
    try:
        return Outcome(call.site, function(*args, **kwargs))
    except RefusalError:
        raise
    except Exception as error:
        return Outcome(call.site, None, error)


def _put_back(shown: list[tuple[Location, object, object]]) -> None:
    for location, value, _ in shown:
        location.put(value)


def _can_undo(change: Change) -> bool:
    """A container is left as it is: it becomes the host's own, which the step no longer reads."""
    return not (change.key is WHOLE or isinstance(change.snapshot, TensorSnapshot))


class _StateWatch(DispatchMode):
    """Stops a call that uses the step's state, which it would find too old or too new."""

    def __init__(
        self,
        call: Call,
        is_state: Callable[[torch.Tensor], bool],
        is_missed: Callable[[torch.Tensor], bool],
    ) -> None:
        super().__init__()
        self._call, self._is_state, self._is_missed = call, is_state, is_missed

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in tree_leaves((args, kwargs)):
            is_dense = isinstance(each, torch.Tensor) and each.layout == torch.strided
            is_target = op._schema.is_mutable and bool(args) and each is args[0]
            if is_dense and (self._is_missed if is_target else self._is_state)(each):
                refusal = RefusalError(
                    f"shares a changing tensor with a host call in its midst, {self._call.name}()",
                    "The call was stopped there. Pass it the values that it needs, or mark it with "
                    "hotloop.host and make it at the start or the end of the step.",
                    self._call.place,
                )
                refusal.lost_items = True
                raise refusal
        return op(*args, **kwargs or {})
