"""Turns a value that a step hands to the host into a formula that builds it anew on each step."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.host.arithmetic import Formula, combined, constant
from hotloop._fuse.host.numbers import Item, Symbol
from hotloop._fuse.host.snapshots import MISSING
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.host.walk import StateWalk

# Python insists on a real string from `format`. So it gets a marker, made of two code points that
# Unicode reserves for a program's internal use, and the text is filled in for the host call.
_MARKER = re.compile("\ufdd0([0-9]+)\ufdd1")
_FIXED = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, type(np.mean))


def has_marker(value: object) -> bool:
    return type(value) is str and "\ufdd0" in value


class Templates:
    """`stranger` is told of each object that is neither data nor guarded, and may refuse it."""

    def __init__(self, walk: StateWalk, stranger: Callable[[object], None]) -> None:
        self._walk, self._stranger = walk, stranger
        self._texts: list[Formula] = []
        self.unused_texts: set[int] = set()
        self.used: set[int] = set()  # the ids of the host values that some formula reads

    def marker(self, text: Formula) -> str:
        self.unused_texts.add(len(self._texts))
        self._texts.append(text)
        return f"\ufdd0{len(self._texts) - 1}\ufdd1"

    def formula(self, value: object, computed: Callable[[Any], Formula]) -> Formula:
        """`computed` gives the formula for a tensor or an `Item`."""
        leaves: list[Any] = []
        spec = tree.flatten(value, leaves, None, lambda x: True, 0, self._is_leaf)
        parts = [self._leaf(x, computed) for x in leaves]
        if spec == tree.LEAF:
            return parts[0]
        return combined(lambda *values: tree.build(spec, iter(values)), parts)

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
            return combined(np.ndarray.copy, [constant(value.copy())])
        if kind is types.MethodType:
            owner = self.formula(value.__self__, computed)
            return combined(types.MethodType, [constant(value.__func__), owner])
        if not issubclass(kind, (*tree.ATOMS, *_FIXED)):
            self._stranger(value)
        return constant(value)

    def _text(self, text: str) -> Formula:
        pieces = _MARKER.split(text)
        self.unused_texts -= set(map(int, pieces[1::2]))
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
