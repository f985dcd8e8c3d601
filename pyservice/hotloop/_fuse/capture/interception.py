"""Diverts a step's host calls to the recorder, for the length of one recording."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch

from hotloop._fuse import marks, tree
from hotloop._fuse.capture.handovers import ARRAY_MAKERS
from hotloop._fuse.capture.hints import HostHints
from hotloop._fuse.capture.host_calls import HostRecorder
from hotloop._fuse.host.diversion import diverted, original_of
from hotloop._fuse.host.native_calls import is_numeric
from hotloop._fuse.host.snapshots import MISSING
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.source import origin


def intercept(calls: HostRecorder, hints: HostHints, undo: contextlib.ExitStack) -> None:
    """Divert marked functions and `print`, and all that `hints` names, until `undo` is closed."""
    thread = threading.get_ident()
    undo.callback(marks.handlers.pop, thread, None)
    marks.handlers[thread] = calls.intercept
    _replace(builtins, "print", marks.host(builtins.print), undo)
    _replace(torch, "from_numpy", functools.partial(_from_numpy, torch.from_numpy), undo)
    for function in hints.functions.values():
        undo.enter_context(diverted(function, _in_place_of(function, calls)))
    makers = {x: vars(np)[x] for x in ARRAY_MAKERS if hints.array_sites is not None}
    for location in hints.objects.values():
        if can_hold_proxy(value := location.get()):
            proxy: object = calls.held_at(location)
            if inspect.isroutine(value):
                proxy = _relay(value, proxy, calls)
            undo.callback(location.put, value)
            location.put(proxy)
    for name, function in makers.items():
        _replace(np, name, calls.handovers.maker(function, calls), undo)


def can_hold_proxy(value: object) -> bool:
    """`is` can't be intercepted, so what it is used on must stay real."""
    return not (value is None or value is MISSING or type(value) is bool)


def _replace(module: object, name: str, value: object, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _from_numpy(original: Any, array: Any) -> Any:
    return array._calls.now(original, array) if type(array) is HostValue else original(array)


def _in_place_of(function: FunctionType, calls: HostRecorder) -> Callable[..., Any]:
    original = original_of(function)

    def target(*args: Any, **kwargs: Any) -> Any:
        if calls.is_active():
            return calls.intercept(function, args, kwargs)
        return original(*args, **kwargs)

    return target


def _relay(function: Any, proxy: object, calls: HostRecorder) -> Callable[..., Any]:
    """Take the place of a function in a module, which torch and other threads may call too."""
    is_pure = is_numeric(function)

    def relay(*args: Any, **kwargs: Any) -> Any:
        is_users = origin(sys._getframe(1).f_code.co_filename) in ("user", "library")
        if not (is_users and calls.is_active()):
            return function(*args, **kwargs)
        if is_pure and not any(
            issubclass(type(x), tree.Proxy | torch.Tensor) for x in tree.flat((args, kwargs)).leaves
        ):
            return function(*args, **kwargs)
        return calls.early(proxy, *args, **kwargs)

    return relay
