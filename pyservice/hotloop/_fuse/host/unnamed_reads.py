"""Finds the attributes that C code reads, where no bytecode names them.

There are three such readers. `str.format` follows the fields of its template, as in
"{0.scale}". `attrgetter`, and `getattr` under another name, take a name from any string. And a
`SimpleNamespace` reads all of its attributes when it is compared or printed.

The interpreter doesn't tell what a comparison's operands are. Guarding every namespace whole
would make a step record again whenever an unrelated counter or log in one changes. So a namespace
is guarded whole only if it is used as a value, and some traced code compares or prints values.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import SimpleNamespace

_FIELD = re.compile(r"\{([^{}!:]*)")
_DOTTED = re.compile(r"\.(\w+)")
_LAST_NAME = re.compile(r"\w*$")
_LONGEST_NAME = 200


class UnnamedReads:
    """Collects evidence, and tells the walk to `learn` names or to `widen` to a whole namespace."""

    def __init__(
        self, learn: Callable[[Iterable[str]], None], widen: Callable[[object], None]
    ) -> None:
        self._learn, self._widen = learn, widen
        self.escaping: set[str] = set()
        self._strings: set[str] = set()
        self._strings_are_names = False
        self._compares = False
        self._held: dict[str, list[object]] = defaultdict(list)  # by the name that leads to them
        self._escaped: list[object] = []

    def add_string(self, text: str) -> None:
        """Note a string that the step can reach."""
        if "{" in text:
            self._read([x for field in _FIELD.findall(text) for x in _DOTTED.findall(field)])
        elif len(text) <= _LONGEST_NAME:
            self._strings.add(text)
            if self._strings_are_names:
                self._read(text.split("."))

    def take_strings_as_names(self) -> None:
        if not self._strings_are_names:
            self._strings_are_names = True
            self._read([name for text in self._strings for name in text.split(".")])

    def add_namespace(self, namespace: object, path: str) -> None:
        """Note one way to reach a namespace. An item of a container is always used as a value."""
        name = _LAST_NAME.findall(path)[0]
        # A subclass's methods get it as `self`.
        if name and name not in self.escaping and type(namespace) is SimpleNamespace:
            self._held[name].append(namespace)
        else:
            self._escape([namespace])

    def add_escaping(self, names: Iterable[str]) -> None:
        """Note names whose values are used for more than looking up an attribute."""
        for name in set(names) - self.escaping:
            self.escaping.add(name)
            self._escape(self._held.pop(name, []))

    def expect_comparisons(self) -> None:
        self._compares = True
        self._escape([])

    def _read(self, names: list[str]) -> None:
        self._learn(names)
        self.add_escaping(names)

    def _escape(self, namespaces: list[object]) -> None:
        self._escaped += namespaces
        while self._compares and self._escaped:
            self._widen(self._escaped.pop())
