"""The proxy for a value that only the host has: a log, a NumPy array, or a host call's result.

Whatever the step does with one is recorded as a further host call, and gives another proxy. Only
when Python or torch needs a real answer, such as a bool or a tensor, must those calls run before
the program.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from hotloop._fuse.host.arithmetic import LATE, Formula, Line
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import origin
from hotloop._fuse.tree import Proxy

GETATTR, SETATTR, NEXT = getattr, setattr, next  # the tracer patches the builtins
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class HostCalls(Protocol):
    """The part of the recorder that proxies use."""

    def lazy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call, and return a proxy for its result."""

    def now(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call that runs before the program, and return what it is assumed to give."""

    def early(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Like `now` if the call can still run before the program, and otherwise like `lazy`."""

    def iterate(self, *args: Any) -> Any:
        """Take the place of `iter`. An iterator that outlasts the step is made by the host."""

    def is_active(self) -> bool:
        """Whether the caller is the step that is being recorded."""

    def settled(self, value: HostValue) -> Any:
        """Return `now(as_operand, value)`."""

    def text(self, function: Callable[..., str], *args: Any) -> str | None:
        """Return a marker that stands for this text in a host call's arguments, if one may."""

    def check(self, line: Line) -> Formula:
        """Add a line of arithmetic on numbers that host calls have returned."""

    def refuse_read(self, conversion: str | None = None) -> NoReturn: ...


class HostValue(Proxy):
    """`kind` is the real value's class, where a guard makes sure of that.

    An array of one element that was taken from a tensor keeps that as its `_scalar`, so that a test
    of it is one of the program's branches.
    """

    __slots__ = ("_calls", "_formula", "_kind", "_scalar")
    _calls: HostCalls
    _formula: Formula
    _kind: type | None
    _scalar: torch.Tensor | None

    def __init__(self, calls: HostCalls, formula: Formula, kind: type | None = None) -> None:
        for name, value in zip(self.__slots__, (calls, formula, kind, None), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance(x, np.ndarray)
        if origin(sys._getframe(1).f_code.co_filename) == "own":
            return HostValue
        return self._class()

    def _class(self) -> type:
        kind: type = self._kind or self._calls.now(type, self)
        if issubclass(kind, torch.Tensor):  # torch's C++ would take the proxy's memory for one
            self._calls.refuse_read()
        return kind

    def _settled(self, conversion: str | None = None) -> Any:
        """Return it as a tensor, or as a symbol for a number."""
        if LATE in self._formula.sources and conversion is not None:
            self._calls.refuse_read(conversion)
        value = self._calls.settled(self)
        if type(value) is HostValue:
            self._calls.refuse_read()
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (self._kind is np.ndarray and not hasattr(np.ndarray, name)):
            raise AttributeError(name)
        if name == "item" and self._scalar is not None:
            return self._scalar.item
        if name == "backward":
            raise RefusalError(
                "calls backward() on a value that has been through a host call",
                "No gradient passes through one. Keep the tensor in a local variable.",
            )
        return self._calls.lazy(GETATTR, self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._calls.lazy(SETATTR, self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._calls.lazy(self, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._calls.now(bool, self))

    def __len__(self) -> Any:
        return self._calls.now(len, self)  # a symbol, which the replacement of `len` passes on

    def __contains__(self, item: object) -> bool:
        return bool(self._calls.now(operator.contains, self, item))

    def __next__(self) -> Any:
        return self._calls.now(NEXT, self)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._calls.lazy(iter, self)
        while batch := self._calls.now(take_one, iterator):
            yield batch[0]

    def __enter__(self) -> Any:
        return self._calls.lazy(_call_method, self, "__enter__")

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self._calls.lazy(_call_method, self, "__exit__", None, None, None)

    def __float__(self) -> float:
        return float(self._settled("float"))

    def __int__(self) -> int:
        return int(self._settled("int"))

    def __index__(self) -> int:
        return operator.index(self._settled())

    def __hash__(self) -> NoReturn:
        self._calls.refuse_read()

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._calls.refuse_read()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._calls.lazy(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self._calls.lazy(getattr(ufunc, method), *inputs, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*settled(args), **{key: settled(x) for key, x in (kwargs or {}).items()})


def take_one(iterator: Iterator[object]) -> tuple[object, ...]:
    """Return the iterator's next item in a tuple, which is empty at its end."""
    for item in iterator:
        return (item,)
    return ()


def _call_method(value: object, name: str, *args: object) -> object:
    return getattr(value, name)(*args)


def as_operand(value: object) -> object:
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value.copy())
    return value.item() if isinstance(value, np.generic) else value


def first_host_value(value: object) -> HostValue | None:
    """Search a value, and the tuples and lists in it."""
    if type(value) is tuple or type(value) is list:
        return next((x for x in map(first_host_value, value) if x is not None), None)
    return value if type(value) is HostValue else None


def settled(value: Any) -> Any:
    """Return `value` with tensors and symbols in place of host values."""
    if type(value) is tuple or type(value) is list:
        return type(value)(map(settled, value))
    return value._settled() if type(value) is HostValue else value


def _binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: HostValue, other: object) -> Any:
        is_test = function.__name__ in _COMPARISONS and isinstance(other, int | float)
        if is_test and self._scalar is not None:
            return function(self._scalar, other).item()
        if isinstance(other, torch.Tensor) and LATE not in self._formula.sources:
            mine = self._settled()
            return function(other, mine) if reflected else function(mine, other)
        return self._calls.lazy(function, *((other, self) if reflected else (self, other)))

    return method


def _lazy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self._calls.lazy(function, self, *args)


def _text(function: Callable[..., str]) -> Callable[..., str]:
    return lambda self, *args: self._calls.text(function, self, *args) or self._calls.refuse_read()


for _name in _BINARY + _COMPARISONS:
    setattr(HostValue, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
for _name in _BINARY:
    setattr(HostValue, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
    setattr(HostValue, f"__i{_name}__", _lazy(getattr(operator, f"__i{_name}__")))
for _name in ("getitem", "setitem", "delitem", "neg", "pos", "abs", "invert"):
    setattr(HostValue, f"__{_name}__", _lazy(getattr(operator, _name)))
HostValue.__round__ = _lazy(round)  # type: ignore[attr-defined]
for _function in (format, str, repr):
    setattr(HostValue, f"__{_function.__name__}__", _text(_function))
