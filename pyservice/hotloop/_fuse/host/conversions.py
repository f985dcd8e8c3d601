"""Replacements for the functions that can't return a proxy, for the length of one recording.

Python makes `float`, `int`, `len` and the functions of `math` return a real number, and `type`
would return the proxy's own class. The builtins are replaced only where code needs it.
"""

from __future__ import annotations

import builtins
import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from hotloop._fuse.host import constructors
from hotloop._fuse.host.numbers import Item, Symbol, dtype_for, is_proxy
from hotloop._fuse.host.values import HostCalls, HostValue, first_host_value
from hotloop._fuse.tree import NUMBERS

# These would take a host's value apart item by item.
REDUCTIONS = ("sum", "min", "max", "sorted", "any", "all")


def is_math(value: object) -> bool:
    """Whether it is one of `math`'s functions that return a single number."""
    if type(value) is not BuiltinFunctionType:
        return False
    return value.__module__ == "math" and value.__name__ not in ("modf", "frexp")


def replace(name: str, scope: dict[str, Any], calls: HostCalls, undo: contextlib.ExitStack) -> None:
    """Replace a builtin, a constructor or a function from `math`, in the globals `scope`."""
    if constructors.is_constructor(scope.get(name)):
        constructors.replace(name, scope, calls, undo)
    elif name not in scope and name == "iter":
        undo.callback(scope.pop, name, None)
        scope[name] = calls.iterate
    elif is_math(scope.get(name)):
        undo.callback(scope.__setitem__, name, scope[name])
        scope[name] = _on_symbols(scope[name])
    elif name not in scope and name in REDUCTIONS:
        undo.callback(scope.pop, name, None)
        scope[name] = _on_host(getattr(builtins, name))
    elif name not in scope and name in ("len", "float", "int", "type"):
        undo.callback(scope.pop, name, None)
        scope[name] = _length if name == "len" else _conversion(getattr(builtins, name), scope)


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:
        if (value := first_host_value(args)) is not None:
            return value._calls.lazy(function, *args, **kwargs)
        return function(*args, **kwargs)

    return patched


class _Sized:
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size


def _length(value: Any, /) -> Any:
    if type(value) is HostValue:
        return value._calls.early(len, value)
    method = getattr(type(value), "__len__", None)
    if type(method) is not FunctionType:
        return len(value)
    size: Any = method(value)
    if type(size) is Symbol and size._kind is int and size._apply(operator.ge, size, 0):
        return size
    return len(_Sized(size))  # which checks it as Python does


@contextlib.contextmanager
def symbolic_math() -> Iterator[None]:
    """Let the functions of `math` take proxies, and return them."""
    originals = {name: x for name, x in vars(math).items() if is_math(x)}
    try:
        vars(math).update({name: _on_symbols(x) for name, x in originals.items()})
        yield
    finally:
        vars(math).update(originals)


def _on_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:
        if (value := first_host_value(args)) is not None:
            return value._calls.lazy(function, *args, **kwargs)
        if (item := next((x for x in args if type(x) is Item), None)) is not None:
            return item._call(function, args, kwargs, checks_domain=True)
        symbol = next((x for x in args if type(x) is Symbol), None)
        if symbol is None or kwargs or not all(type(x) in (Symbol, *NUMBERS) for x in args):
            return function(*args, **kwargs)
        return symbol._apply(function, *args)

    return patched


def _conversion(kind: type, scope: dict[str, Any]) -> type:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if kind is type and len(args) == 1:
            found = args[0].__class__ if is_proxy(args[0]) else type(args[0])
            found = args[0]._class() if found is HostValue else found
            if found is float or found is int or found is type:
                named = scope.get(found.__name__)
                return named if named == found else found
            return found
        if kind is type:
            return type(*args, **kwargs)
        if args and type(args[0]) is HostValue:
            return args[0]._calls.early(kind, *args, **kwargs)
        value = args[0].item() if args and isinstance(args[0], torch.Tensor) else None
        value = args[0] if args and value is None else value
        if type(value) is Symbol and len(args) == 1:
            return value._apply(kind, value)
        if type(value) is not Item:
            return kind(*args, **kwargs)
        if value._kind is kind:
            return value
        return Item(value._recorder, value._as_tensor(dtype_for(kind)))

    return constructors.stand_in(kind, convert)
