"""Records a step, as often as it takes to learn what stand-ins it needs."""

from __future__ import annotations

import threading
from typing import Any

import torch

from hotloop._fuse import tree
from hotloop._fuse.effects import ChangeError
from hotloop._fuse.graph import Unsupported
from hotloop._fuse.optimisers import KINDS, NUMERIC, NewState
from hotloop._fuse.plan import AgainError, Plan
from hotloop._fuse.source import RefusalError
from hotloop._fuse.trial import Hints, Trial, first_line, line_of

MAX_TRIALS = 32
# A trial changes what the whole process shares: builtins, hooks and the generator's state.
lock = threading.RLock()
_active = threading.local()


def is_recording() -> bool:
    return "on" in _active.__dict__


def record(
    function: Any, form: tree.Form, leaves: list[Any], hints: Hints, state: NewState, verify: bool
) -> Plan:
    with lock:
        try:
            _active.on = True
            for _ in range(MAX_TRIALS):
                if plan := _attempt(Trial(function, form, leaves, hints, state), verify):
                    return plan
        finally:
            _active.__dict__.clear()
    raise RefusalError(
        "keeps new tensors in a cache each time it runs",
        "Call it without the cache.",
        first_line(function),
    )


def _attempt(trial: Trial, verify: bool) -> Plan | None:
    trial.run()
    hints, recorder = trial.hints, trial.recorder
    known = len(hints.conversions), len(hints.logged)
    hints.conversions |= {(id(mapping), name): mapping for mapping, name in recorder.conversions}
    if recorder.logged_kinds:
        hints.conversions |= {(key, "type"): x for key, x in recorder.watch.asks_types.items()}
    hints.logged |= {entry.identity(key): (entry, key) for entry, key in trial.steps.counters}
    if known != (len(hints.conversions), len(hints.logged)):
        return None
    try:
        if trial.refusal is not None:
            raise trial.refusal
        if bool in recorder.logged_kinds and recorder.watch.asks_identity:
            raise RefusalError(
                "has a bool from .item(), and an `is True` or `is False` that may be testing it",
                "Keep the bool a tensor, or write the test without `is`.",
                recorder.watch.asks_identity,
            )
        if recorder.watch.imported:  # what was imported has not been watched from the start
            return None
        lifted = {
            x for x, (_, key) in hints.numbers.items() if key not in NUMERIC
        } | hints.arguments
        if lifted and recorder.watch.asks_types:
            hints.give_up_numbers()
            return None
        with torch._C.DisableTorchFunction():
            plan = Plan(trial, verify)
        hints.proven |= lifted
        return plan
    except AgainError:
        return None
    except Unsupported as error:
        raise RefusalError("can't be compiled", str(error), first_line(trial.function)) from None
    except RefusalError as error:
        if hints.arguments or hints.numbers:
            # The fault may be the stand-ins'. Real numbers are guarded by their values.
            hints.give_up_numbers()
            return None
        if isinstance(error, ChangeError):
            again = Trial(trial.function, trial.form, trial.leaves, hints, trial.steps.new_state)
            error.place = line_of(error.change, again) or error.place
        if trial.steps.unknown:
            names = ", ".join(kind.__name__ for kind in KINDS)
            error.remedy = (
                f"If the cause is {trial.steps.unknown[0]}, use one of {names}. Otherwise: "
                f"{error.remedy}"
            )
        raise
