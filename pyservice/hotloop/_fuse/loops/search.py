"""Looks among the functions that a recording has run for one whose loop holds the training."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType, FunctionType

from hotloop._fuse.host.bytecode import reads
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.loops.rewriting import Rewritten, rewrite
from hotloop._fuse.source import function_of, origin

_DEPTH = 4  # of the calls through which a loop's body is followed to a backward pass


class HasLoop(Exception):
    """Ends a recording, since the step is better taken as `rewritten`."""

    def __init__(self, rewritten: Rewritten) -> None:
        super().__init__()
        self.rewritten = rewritten


def find_loop(frames: Sequence[FrameType], walk: StateWalk, is_tail: bool) -> Rewritten | None:
    """`frames` are those that may hold it, the outermost first.

    With `is_tail`, look instead for one whose training has ended before the line that it is at.
    """
    if not (frames := [x for x in frames if is_tail or reads(x.f_code).has_loop]):
        return None
    functions: dict[str, list[FunctionType]] = defaultdict(list)
    for value, _ in walk.seen.values():
        for member in vars(value).values() if issubclass(type(value), type) else [value]:
            inner = inspect.unwrap(member) if type(member) is FunctionType else None
            if type(inner) is FunctionType and origin(inner.__code__.co_filename) == "user":
                functions[inner.__name__].append(inner)

    @functools.cache
    def trains(name: str, depth: int = _DEPTH) -> bool:
        """Guess from names alone: the loop may have to be chosen before its body has run."""
        inner = (
            x
            for function in functions[name]
            for x in function.__code__.co_names + function.__code__.co_freevars
        )
        return name.endswith("backward") or (depth > 0 and any(trains(x, depth - 1) for x in inner))

    for frame in frames:
        function = function_of(frame)  # one that the walk has found is not made anew by each call
        tail = frame.f_lineno if is_tail else None
        if function and id(function) in walk.seen and (found := rewrite(function, trains, tail)):
            return found
    return None
