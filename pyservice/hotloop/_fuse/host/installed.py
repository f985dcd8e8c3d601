"""Tells the user's modules, classes and functions from installed ones, which are walked less."""

from __future__ import annotations

import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

from hotloop._fuse.source import is_installed, is_library, origin


def is_own_module(module: object) -> bool:
    """Whether it is of the user's project, as a script, a notebook or a made-up module is."""
    names = attributes_of(module) or {}
    file = names.get("__file__")
    if type(file) is not str:
        return not is_library(names.get("__name__")) and "__path__" not in names
    return origin(file) == "user" and not is_installed(file)


def is_installed_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_library(kind.__module__) or (module is not None and not is_own_module(module))


def function_key(code: types.CodeType, cells: Iterable[object]) -> Hashable:
    """A decorator gives many functions the same code. What each wraps tells them apart."""
    if is_installed(code.co_filename) or origin(code.co_filename) != "user":
        return code, *(id(x) for x in cells if type(x) is types.FunctionType)
    return code


def attributes_of(value: object) -> Any:
    """Return an object's `__dict__`, or `None`, without running any `__getattr__` of its own."""
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return getattr(value, "__dict__", None) if type(value).__name__ == "_local" else None
