"""Turns a value that a step hands to the host into a formula that builds it anew on each step."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.host.arithmetic import HOST, Formula, combined, constant
from hotloop._fuse.host.handed import Contents, contents, is_unchanged
from hotloop._fuse.host.numbers import Item, Symbol
from hotloop._fuse.host.snapshots import MISSING
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError

# Python insists on a real string from `format`. So it gets a marker, made of two code points that
# Unicode reserves for a program's internal use, and the text is filled in for the host call.
# What the step does to such text, like padding or cutting it, would be done to the marker. That is
# found out by a second recording with long markers, in which it gives something else.
_FILLER = " aB.,-+0123456789e_:/" * 12
_MARKER = re.compile(f"\ufdd0([0-9]+)(?:{re.escape(_FILLER)})?\ufdd1")
_FIXED = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, type(np.mean))


def has_marker(value: object) -> bool:
    return type(value) is str and "\ufdd0" in value


class Templates:
    """`stranger` is told of each object that is neither data nor guarded, and may refuse it."""

    def __init__(
        self, walk: StateWalk, stranger: Callable[[object], None], long_markers: bool
    ) -> None:
        self._filler = _FILLER * long_markers
        self.literals: list[str] = []  # all the fixed text and numbers that the host is given
        # Each mutable object of the step's own, by its id, with its contents and its formula.
        self.made: dict[int, tuple[object, Contents, Formula]] = {}
        self.latest: list[int] = []  # the ids of those that formulas have been asked for
        self._walk, self._stranger = walk, stranger
        self._open: list[object] = []
        self._texts: list[Formula] = []
        self.unused_texts: set[int] = set()
        self.used: set[int] = set()  # the ids of the host values that some formula reads

    def marker(self, text: Formula) -> str:
        self.unused_texts.add(len(self._texts))
        self._texts.append(text)
        return f"\ufdd0{len(self._texts) - 1}{self._filler}\ufdd1"

    @property
    def has_texts(self) -> bool:
        return bool(self._texts)

    def _once(self, value: object, formula: Formula) -> Formula:
        """Build a mutable object once a step, so that all who are handed it have the same one."""
        known = self.made.get(id(value))
        if known is None or not is_unchanged(value, known[1]):
            key, read = object(), formula.read

            def shared(numbers: Sequence[Any]) -> object:
                if key not in numbers[-1]:
                    numbers[-1][key] = read(numbers)
                return numbers[-1][key]

            known = value, contents(value), Formula(shared, formula.sources | {HOST})
            self.made[id(value)] = known
        self.latest.append(id(value))
        return known[2]

    def formula(self, value: object, computed: Callable[[Any], Formula]) -> Formula:
        """`computed` gives the formula for a tensor or an `Item`."""
        if self._is_leaf(value):
            return self._leaf(value, computed)
        leaves: list[Any] = []
        spec = tree.flatten(value, leaves, None, lambda x: True, 0, lambda x: x is not value)
        if len(self._open) > tree.MAX_DEPTH:
            raise RefusalError("passes a host call a container that holds itself", "Pass a copy.")
        self._open.append(value)
        parts = [self.formula(x, computed) for x in leaves]
        self._open.pop()
        built = combined(lambda *values: tree.build(spec, iter(values)), parts)
        return built if isinstance(value, tuple) else self._once(value, built)

    def _is_leaf(self, value: object) -> bool:
        is_known = id(value) in self._walk.seen and type(value) is not tuple
        return is_known or not tree.has_children(value)

    def _leaf(self, value: Any, computed: Callable[[Any], Formula]) -> Formula:
        kind = type(value)
        if kind is Symbol or kind is HostValue:
            self.used.add(id(value))
            return value._formula  # type: ignore[no-any-return]
        if kind is Item or issubclass(kind, torch.Tensor):
            return computed(value)
        if has_marker(value):
            return self._text(value)
        if kind is slice:
            ends = (value.start, value.stop, value.step)
            return combined(slice, [self.formula(x, computed) for x in ends])
        if id(value) in self._walk.seen or value is MISSING:
            return constant(value)
        if kind is np.ndarray and value.dtype != object:  # made from constants
            return self._once(value, combined(np.ndarray.copy, [constant(value.copy())]))
        if kind is types.MethodType:
            owner = self.formula(value.__self__, computed)
            return combined(types.MethodType, [constant(value.__func__), owner])
        if not issubclass(kind, (*tree.ATOMS, *_FIXED)):
            self._stranger(value)
        elif issubclass(kind, tree.ATOMS):
            self.literals.append(repr(value))
        return constant(value)

    def _text(self, text: str) -> Formula:
        pieces = _MARKER.split(text)
        self.unused_texts -= set(map(int, pieces[1::2]))
        self.literals += pieces
        parts = [self._texts[int(x)] if i % 2 else constant(x) for i, x in enumerate(pieces)]
        return combined(_joined, parts)


def _joined(*pieces: str) -> str:
    return "".join(pieces)


class Unavailable:
    """Takes the place of a value that the program has yet to compute."""

    def __init__(self, refuse: Callable[[], Exception]) -> None:
        self.__refuse = refuse

    def __getattr__(self, name: str) -> Any:
        raise self.__refuse()

    def _use(self, *args: Sequence[object], **kwargs: object) -> Any:
        raise self.__refuse()

    __bool__ = __format__ = __repr__ = __float__ = __eq__ = __array__ = _use  # type: ignore[assignment]
