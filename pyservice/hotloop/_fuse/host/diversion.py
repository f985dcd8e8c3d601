"""Sends one thread's calls of a function elsewhere, by swapping the function's code.

That reaches every name, attribute and bound method that refers to it. Other threads' calls go on to
the original code.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from hotloop._lock import to_completion

_PLACEHOLDER = "the handler"
_lock = threading.Lock()


class _Diversion:
    def __init__(self, function: FunctionType) -> None:
        self.original = with_code(function, function.__code__)
        self.targets: dict[int, list[Callable[..., Any]]] = {}  # by thread, the latest last

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = self.targets.get(threading.get_ident())
        return (targets[-1] if targets else self.original)(*args, **kwargs)


_diversions: dict[FunctionType, _Diversion] = {}


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    """Return a function that runs `code` with `function`'s globals, defaults and closure."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def with_constant(code: CodeType, placeholder: str, value: object) -> CodeType:
    constants = (value if type(x) is str and x == placeholder else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def original_of(function: FunctionType) -> FunctionType:
    """Return a function that does what `function` does when it isn't diverted."""
    diversion = _diversions.get(function)
    return with_code(function, function.__code__) if diversion is None else diversion.original


@contextlib.contextmanager
def diverted(function: FunctionType, target: Callable[..., Any]) -> Iterator[None]:
    thread = threading.get_ident()
    try:
        to_completion(_add, function, thread, target)
        yield
    finally:
        to_completion(_remove, function, thread, target)


def _add(function: FunctionType, thread: int, target: Callable[..., Any]) -> None:
    with _lock:
        diversion = _diversions.get(function) or _Diversion(function)
        _diversions[function] = diversion
        if target not in (targets := diversion.targets.setdefault(thread, [])):
            targets.append(target)
        relay = _relay(function.__code__.co_freevars)
        function.__code__ = with_constant(relay, _PLACEHOLDER, diversion.call)


def _remove(function: FunctionType, thread: int, target: Callable[..., Any]) -> None:
    with _lock:
        if (diversion := _diversions.get(function)) is None:
            return
        diversion.targets[thread] = [x for x in diversion.targets.get(thread, ()) if x != target]
        if not any(diversion.targets.values()):
            function.__code__ = diversion.original.__code__
            del _diversions[function]


@functools.cache
def _relay(cells: tuple[str, ...]) -> CodeType:
    """Return code that passes its arguments to a constant. It must have the function's cells."""
    names = ", ".join(f"cell{i}" for i in range(len(cells)))
    source = (
        f"def outer({names}):\n"
        "  def relay(*args, **kwargs):\n"
        f"    {'nonlocal ' + names if cells else 'pass'}\n"
        f"    handler = {_PLACEHOLDER!r}\n"
        "    return handler(args, kwargs)\n"
    )
    code = compile(source, __file__, "exec")
    for _ in range(2):
        code = next(x for x in code.co_consts if isinstance(x, CodeType))
    return code.replace(co_freevars=cells)
