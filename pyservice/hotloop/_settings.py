"""Checks of single settings. Each returns the value as a plain Python one."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from hotloop._errors import InputError, InputTypeError

BACKENDS = ("auto", "native", "xla", "reactant")
MAX_THREADS = 64  # the engine's limit

_T = TypeVar("_T")


def whole(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} is {value!r}, but it must be an integer.")
    if not lowest <= int(value) <= highest:
        raise InputError(f"{name} is {value}, but it must be from {lowest} to {highest:,}.")
    return int(value)


def real(name: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, np.floating):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} is {value!r}, but it must be a number.")
    if value < lowest or not value <= highest:
        raise InputError(f"{name} is {value}, but it must be from {lowest:g} to {highest:g}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} is {value!r}, but it must be True or False.")
    return bool(value)


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if isinstance(value, str) and value in allowed:
        return str(value)
    error = InputError if isinstance(value, str) else InputTypeError
    raise error(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, allowed))}.")


def float_name(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError):
        name = str(dtype).removeprefix("torch.")
    return choice("dtype", name if dtype is not None else None, ("float32", "float64"))


def check_threads(threads: object) -> int | None:
    return None if threads is None else whole("threads", threads, 1, MAX_THREADS)


def check_backend(backend: object, device: Any = None) -> tuple[str, str | None]:
    """The back end, and the device as `None`, "cpu" or "cuda:N". Nothing is started."""
    name = choice("backend", backend, BACKENDS)
    if device is None:
        return name, None
    rule = f"device is {device!r}, but it must be 'cpu', 'cuda' or such as 'cuda:1'."
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise InputTypeError(rule)
    if (found := re.fullmatch(r"cpu(?::0)?|cuda(?::([0-9]{1,3}))?", str(device))) is None:
        raise InputError(rule)
    place = "cpu" if found[0].startswith("cpu") else f"cuda:{int(found[1] or 0)}"
    if name == "native" and place != "cpu":
        raise InputError(f"device is {device!r}, but backend is 'native', which is for the CPU.")
    if name == "reactant" and place not in ("cpu", "cuda:0"):
        raise InputError(
            f"device is {device!r}, but Reactant takes the first GPU. Set CUDA_VISIBLE_DEVICES."
        )
    return name, place


class reported(Generic[_T]):
    """Like a read-only `property`, except that a subclass may keep its own value under the name."""

    def __init__(self, read: Callable[[Any], _T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, model: object, owner: type) -> _T:
        return self if model is None else self._read(model)  # type: ignore[return-value]


@functools.cache
def _arguments(model: type) -> frozenset[str]:
    return frozenset(inspect.signature(model).parameters)


def check_assignable(model: type, name: str) -> None:
    """Refuse to assign an option that is fixed, which would otherwise change nothing, silently."""
    descriptor = getattr(model, name, None)
    if hasattr(descriptor, "__set__") and getattr(descriptor, "fset", True):
        return
    if name == "learning_rate":
        raise InputError(f"{model.__name__} has no learning_rate. Assign lr.")
    if name in _arguments(model):
        raise InputError(
            f"{name} is fixed when the {model.__name__} is made. Make a new one with it, and copy "
            "the weights over."
        )
