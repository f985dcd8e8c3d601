"""Lets `verify` run a step eagerly though its host calls must be made only once.

A host function is replaced by what it has already given, or by nothing if it comes after the
program. What the step itself does to logs, arrays and generators is done again, and undone.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hotloop._fuse import marks, pipeline, tree
from hotloop._fuse.host.diversion import diverted
from hotloop._fuse.host.rewinding import Bookmark
from hotloop._fuse.host.script import Call, Outcome, Tape
from hotloop._fuse.runtime.variant import Variant


def replaying(function: Callable[..., Any], variant: Variant, tape: Tape) -> Callable[..., Any]:
    """Return `function` with no effect on the host. `tape` has the calls before the program."""
    calls = (x for x in variant.interface.script.before if isinstance(x, Call))
    made = [outcome for call, outcome in zip(calls, tape.calls, strict=True) if call.is_whole]

    keys = {x.key for x in variant.interface.script.calls if x.is_whole}
    replaced = [x for x in variant.hints.host.functions.values() if x.__code__ in keys]

    def step(*args: Any, **kwargs: Any) -> Any:
        outcomes, thread = iter(made), threading.get_ident()

        def answer(*_: object, **__: object) -> object:
            return _again(outcome) if (outcome := next(outcomes, None)) else None

        with pipeline.lock, contextlib.ExitStack() as undo:
            undo.callback(Bookmark(x for each in tape.bookmarks for x in each.values).restore)
            for bookmark in reversed(tape.bookmarks):
                bookmark.restore()
            undo.callback(marks.handlers.pop, thread, None)
            marks.handlers[thread] = answer
            undo.callback(setattr, builtins, "print", builtins.print)
            builtins.print = marks.host(builtins.print)
            for each in replaced:
                undo.enter_context(diverted(each, answer))
            return function(*args, **kwargs)

    return step


def _again(outcome: Outcome) -> object:
    for change in outcome.changes:
        change.location.put(change.new)
    form, leaves = outcome.parts()
    if isinstance(form, type):
        raise copy.copy(outcome.error) or form
    return tree.build(form[0], map(_copy, leaves))


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
