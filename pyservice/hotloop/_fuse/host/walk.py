"""Takes snapshots of all the Python state that a step can read or change, before it does.

Bytecode reaches an attribute only by its name. So as each piece of code is about to run, the walk
learns its names, and goes on from the step's globals, closures and arguments through those names
alone. Containers are taken whole. With the names that `unnamed_reads` adds, that finds a superset
of what the step reads, without visiting everything that it could reach.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch

from hotloop._fuse.host.installed import (
    function_key,
)
from hotloop._fuse.host.snapshots import (
    Change,
    Identity,
)
from hotloop._fuse.host.unnamed_reads import UnnamedReads
from hotloop._fuse.host.visitor import Visitor


class StateWalk(Visitor):
    """A breadth-first walk that waits at each attribute until some code names it.

    It leaves out the places in `skipped`, which the caller guards in another way, and the insides
    of the functions whose ids are `hosted`, since those really run.
    """

    def __init__(self, skipped: Collection[Identity] = (), hosted: Collection[int] = ()) -> None:
        super().__init__(skipped, hosted)
        self._history: list[Callable[[StateWalk], None]] = []

    def again(self, skipped: Collection[Identity] = ()) -> StateWalk:
        """Repeat the walk, with the same roots and names, over the state as it is now."""
        walk = StateWalk(skipped, self._hosted)
        for action in self._history:
            walk._do(action)
        return walk

    def finish(self) -> None:
        """Let go of what no code has named, which may be all of a notebook's variables."""
        for table in self._tables.values():
            table.trim()
        self._waiting.clear()
        self._idle.clear()
        self._largest = ()
        self._unnamed = UnnamedReads(self._learn, self._open)

    @functools.cached_property
    def owners(self) -> set[int]:
        return {id(snapshot.owner) for snapshot in self.snapshots}

    def changes(self) -> Iterator[Change]:
        for snapshot in self.snapshots:
            yield from snapshot.changes()

    def undo(self, changes: Iterable[Change]) -> None:
        """Put back what has changed, and each tensor's version counter, but not its values."""
        for change in changes:
            with contextlib.suppress(RuntimeError):  # a gradient whose tensor was reshaped
                change.snapshot.put(change.key, change.old)
        counted = [x for x in self.tensors.values() if x.version is not None]
        tensors, versions = [x.owner for x in counted], [x.version for x in counted]
        with contextlib.suppress(TypeError):  # older releases can't; a later version is safe
            torch._C._autograd._unsafe_set_version_counter(tensors, versions)  # type: ignore[arg-type]

    def add(self, value: object, path: str) -> None:
        """Walk from another root."""
        self._do(lambda walk: walk._queue.append((value, path)))

    def remember(self, tensor: torch.Tensor) -> None:
        """Snapshot a parameter that the walk has missed, so that its gradient can be put back.

        It is no root, so `again` won't find it, and a step that depends on it is refused.
        """
        self._queue.append((tensor, "<a parameter>"))
        self._drain()

    def learn(self, names: Iterable[str], by_torch: bool = False) -> None:
        """Go on through the attributes with these names."""
        if new := set(names) - (self.all_names if by_torch else self.names):
            self._do(lambda walk: walk._learn(new, by_torch))

    def learn_dotted(self, names: Iterable[str]) -> None:
        """Go on through the attributes of installed modules that have these names."""
        if new := set(names) - self._dotted:
            self._do(lambda walk: walk._learn_in(walk._dotted, new))

    def enter(self, frame: types.FrameType) -> None:
        """Go on through the function that is about to run in `frame`."""
        code = frame.f_code
        key = function_key(code, (frame.f_locals.get(x) for x in code.co_freevars))
        if key not in self._entered:
            self._do(lambda walk: walk._enter(key))

    def learn_escaping(self, names: Collection[str]) -> None:
        """Like `learn`, for attributes whose values may be used in any way."""
        self.learn(names)
        self.learn_dotted(names)
        self.learn_uses(names, (), False)

    def learn_uses(
        self, escaping: Collection[str], strings: Collection[str], compares: bool
    ) -> None:
        """Take in what may let C code read attributes; see `bytecode.Reads`."""

        def note(walk: StateWalk) -> None:
            walk._unnamed.add_escaping(escaping)
            for text in strings:
                walk._unnamed.add_string(text)
            if compares:
                walk._unnamed.expect_comparisons()

        self._do(note)

    def learn_globals(self, mapping: dict[str, Any], names: Collection[str]) -> None:
        self._do(lambda walk: walk._learn_globals(mapping, names))

    def open(self, value: object) -> None:
        """Take all of an object's attributes, for code that reads its `__dict__`."""
        if id(value) in self.seen:
            self._do(lambda walk: walk._open(value))

    def open_all(self) -> None:
        """Take all attributes of every object, for code that reads ones that it doesn't name."""
        self._do(StateWalk._open_all)

    def accept(self, mapping: dict[Any, Any], key: Hashable) -> None:
        """Treat an item that `fuse` itself has set as having been there all along."""
        if (table := self._tables.get(id(mapping))) is not None:
            table.saved[key] = mapping[key]

    def _do(self, action: Callable[[StateWalk], None]) -> None:
        """Run `action`, remember it for `again`, and visit what it has made reachable."""
        self._history.append(action)
        action(self)
        self._drain()
