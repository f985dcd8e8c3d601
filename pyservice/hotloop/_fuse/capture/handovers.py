"""Looks after the mutable objects that a step makes and hands to its host calls.

The step and the host each have their own, so a change by one is lost on the other. Once an attempt
has shown that this matters, the next keeps the two alike: a list or a dict that the step goes on
to change is refilled for the host, and an array that the host may change is made there.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from hotloop._fuse import tree
from hotloop._fuse.capture.hints import HostHints
from hotloop._fuse.host.handed import Contents, contents, is_unchanged
from hotloop._fuse.host.numbers import Item
from hotloop._fuse.host.templates import Templates
from hotloop._fuse.host.values import HostCalls, HostValue
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place, origin

ARRAY_MAKERS = ("arange", "array", "asarray", "empty", "full", "linspace", "ones", "zeros")


class Handovers:
    """`record` adds a host call whose result the step doesn't need, and returns its proxy."""

    def __init__(
        self, walk: StateWalk, templates: Templates, hints: HostHints, record: Callable[..., Any]
    ) -> None:
        self._walk, self._templates, self._hints, self._record = walk, templates, hints, record
        self._kept: list[tuple[object, Contents, Place]] = []
        self._shared: dict[int, Any] = {}
        self._is_busy = not hints.shares_containers
        self._makers: dict[int, tuple[object, Hashable]] = {}  # of each array, by its id

    def keep(self, value: object, place: Place) -> None:
        """Note that the host may keep `value`, and would miss a later change to it."""
        if id(value) not in self._shared:
            self._kept.append((value, contents(value), place))

    def before_call(self, arguments: Iterable[object]) -> None:
        """Bring the host's containers up to date, and give it those among `arguments`."""
        if self._is_busy:
            return
        self._is_busy, made = True, self._templates.made
        try:
            for key, value in list(self._shared.items()):
                if not is_unchanged(value, made[key][1]):
                    self._share(contents(value).values())
                    made[key] = value, contents(value), made[key][2]
                    self._record(_refill, value, copy.copy(value))
            self._share(arguments)
        finally:
            self._is_busy = False

    def _share(self, values: Iterable[object], depth: int = 0) -> None:
        """As a call's result, a container outlasts a change of variant within the step."""
        for value in values:
            is_own = id(value) not in self._walk.seen and id(value) not in self._shared
            if is_own and issubclass(type(value), list | dict | tuple) and depth < tree.MAX_DEPTH:
                self._share(contents(value).values(), depth + 1)
                if not isinstance(value, tuple) and tree.has_children(value):
                    formula = self._record(_hand_over, value)._formula
                    self._templates.made[id(value)] = value, contents(value), formula
                    self._shared[id(value)] = value

    def finish(self) -> dict[str, object]:
        """Return the hints that the step turns out to lack, or refuse a change that none helps."""
        for key in self._shared:
            del self._templates.made[key]
        for value, before, place in self._kept:
            if is_unchanged(value, before):
                continue
            if isinstance(value, list | dict) and not self._hints.shares_containers:
                return {"shares_containers": True}
            raise RefusalError(
                f"changes a {type(value).__name__} after handing it to a host call",
                "Finish it first, or hand over a copy.",
                place,
            )
        return {}

    def hints_for_arrays(self, arguments: Iterable[object]) -> dict[str, object]:
        """Return the hints that are lacking if a call may change these, as a shuffle does."""
        arrays = [x for x in arguments if type(x) is np.ndarray and id(x) not in self._walk.seen]
        known = self._hints.array_sites
        sites = {self._makers[id(x)][1] for x in arrays if id(x) in self._makers}
        if sites or (arrays and known is None):
            return {"array_sites": (known or frozenset()).union(sites)}
        return {}

    def maker(self, function: Callable[..., Any], calls: HostCalls) -> Callable[..., Any]:
        """Return a replacement for one of `ARRAY_MAKERS`, which notes where arrays come from."""

        def make(*args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe(1)
            if origin(frame.f_code.co_filename) != "user" or not calls.is_active():
                return function(*args, **kwargs)
            site, kinds = (frame.f_code, frame.f_lasti), set(map(type, tree.flat(args).leaves))
            if site in (self._hints.array_sites or ()) or kinds & {HostValue, Item}:
                return calls.lazy(function, *args, **kwargs)
            made = function(*args, **kwargs)
            self._makers[id(made)] = made, site
            return made

        return make


def _hand_over(container: object) -> object:
    return container


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
