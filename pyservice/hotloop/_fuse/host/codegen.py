"""Generates the straight-line functions that a hot variant uses in place of loops.

Their source holds only numbered names, and none of the user's text.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

# How often something is done the general way before it is worth generating code for.
HOT = 8
# In this folder, so that errors are blamed on the user's line and not on this code.
_FILE = os.path.join(os.path.dirname(__file__), "<generated>")


class Function:
    """A function that is being written. `function(value)` gives the name of a constant in it."""

    def __init__(self, parameters: str = "") -> None:
        self._lines, self._indent = [f"def generated({parameters}):"], " "
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def __call__(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    def require(self, *conditions: str) -> None:
        """Make the function return `None` unless the conditions hold."""
        self.add(*(f"if not ({x}): return None" for x in conditions))

    def enter(self, header: str) -> None:
        self.add(header)
        self._indent += " "

    def leave(self) -> None:
        self._indent = self._indent[1:]

    def finish(self) -> Callable[..., Any]:
        made: dict[str, Callable[..., Any]] = {}
        exec(compile("\n".join(self._lines), _FILE, "exec"), self._constants, made)
        return made["generated"]
