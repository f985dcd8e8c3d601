"""Lets classes such as `torch.FloatTensor` and `np.float32` take proxies, for one recording.

They are written in C and ask no argument how to convert it, so each is replaced by a stand-in.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.host.bytecode import callee_names
from hotloop._fuse.host.numbers import Symbol
from hotloop._fuse.host.values import HostCalls, HostValue

_TENSOR, _TYPED = torch.Tensor, type(torch.FloatTensor)


def is_constructor(value: object) -> bool:
    if type(value) is type:
        return issubclass(value, np.number | np.bool_)
    return value is _TENSOR or type(value) is _TYPED


def called_by(frame: FrameType) -> list[tuple[dict[str, Any], str]]:
    """Return the globals and the name of each such class that `frame` may be calling now."""
    scopes = frame.f_globals, torch.__dict__, np.__dict__  # the tracer follows vars()
    return [
        (x, name) for name in callee_names(frame) for x in scopes if is_constructor(x.get(name))
    ]


def replace(name: str, scope: dict[str, Any], calls: HostCalls, undo: contextlib.ExitStack) -> None:
    kind = scope[name]
    if kind is not _TENSOR:
        undo.callback(scope.__setitem__, name, kind)
        build = _tensor if type(kind) is _TYPED else _number
        scope[name] = stand_in(kind, lambda *args, **kwargs: build(calls, kind, args, kwargs))
    elif "__new__" not in vars(kind):  # torch itself must go on finding this very class

        def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            if cls is kind and _proxies(args):
                return _tensor(calls, kind, args, kwargs)
            return torch._C.TensorBase.__new__(cls, *args, **kwargs)

        undo.callback(type.__delattr__, kind, "__new__")
        type.__setattr__(kind, "__new__", staticmethod(new))


def _proxies(args: tuple[object, ...]) -> set[type]:
    """Return the classes of the proxies in a constructor's data. A lone symbol is left as it is."""
    if not args or type(args[0]) is Symbol:
        return set()
    return {x for x in map(type, tree.flat(args[0]).leaves) if issubclass(x, tree.Proxy)}


def _tensor(calls: HostCalls, kind: Any, args: Any, kwargs: Any) -> Any:
    proxies = _proxies(args)
    if HostValue in proxies:
        return calls.now(kind, *args, **kwargs)
    if proxies and len(args) == 1 and type(args[0]) in (list, tuple):
        return torch.tensor(args[0], dtype=_dtype(kind), **kwargs)
    if kind is _TENSOR:
        return torch._C.TensorBase.__new__(kind, *args, **kwargs)
    return kind(*args, **kwargs)


def _dtype(kind: Any) -> torch.dtype:
    return torch.get_default_dtype() if kind is _TENSOR else kind.dtype


def _number(calls: HostCalls, kind: Any, args: Any, kwargs: Any) -> Any:
    return calls.lazy(kind, *args, **kwargs) if _proxies(args) else kind(*args, **kwargs)


def stand_in(kind: Any, call: Callable[..., Any]) -> type:
    """Return a class that passes for `kind`, also as a dtype, but whose calls go to `call`."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __getitem__(cls, item: Any) -> Any:  # type[X], in an annotation
            return kind[item]

        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

    if type(kind) is _TYPED:  # Tensor.type() goes by this name
        return Meta(f"torch.{kind.__name__}", (), {})
    return Meta(kind.__name__, (), {"dtype": np.dtype(kind)})
