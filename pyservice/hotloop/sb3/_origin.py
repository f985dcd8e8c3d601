"""Tell a library's own functions and classes from objects that were put in their place.

A patch may be older than hotloop's import, so there is no clean copy to compare with. But a
function's code object says in which file and under which name it was defined, and neither
`functools.wraps` nor an assignment changes that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType

STOCK = ("stable_baselines3", "sb3_contrib")
_LIBRARIES = (*STOCK, "torch", "numpy", "gymnasium", "hotloop")
# What the libraries import from Python itself. `functools.partial` objects are not among these.
_STANDARD = ("builtins", "math", "copy", "itertools", "collections", "typing", "abc", "numbers")
# Torch wraps its own functions in these modules' wrappers, which leave the result as it is.
# `torch.no_grad` and `torch.autocast`, used as decorators, come from other modules.
_NEUTRAL = ("torch.optim", "torch._dynamo", "torch._compile", "torch._tensor", "typing_extensions")
_CACHED = type(functools.cache(len))


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    """Whether the module named `module` is one of `packages`, or inside one."""
    return any(module == package or module.startswith(package + ".") for package in packages)


def defining_module(function: FunctionType) -> str:
    """The name of the module whose file holds the function's code, or "" if there is none."""
    file = PurePath(function.__globals__.get("__file__") or "")
    is_from_file = PurePath(function.__code__.co_filename).stem == file.stem
    return function.__globals__.get("__name__", "") if is_from_file else ""


def code_name(function: FunctionType) -> str:
    """The qualified name under which the function's code was defined."""
    code = function.__code__
    if name := getattr(code, "co_qualname", ""):
        return str(name)
    # Python 3.10 keeps it only on the function, where `functools.wraps` may have replaced it.
    is_wrapper = hasattr(function, "__wrapped__")
    scope = "<locals>" if is_wrapper else function.__qualname__.rpartition(".")[0]
    return f"{scope}.{code.co_name}".lstrip(".")


def is_stock(method: object) -> bool:
    """Whether a method or function is Stable-Baselines3's or sb3-contrib's own, and not wrapped."""
    function = method.__func__ if type(method) is MethodType else method
    return type(function) is FunctionType and _is_stock(function)


@functools.lru_cache(256)
def _is_stock(function: FunctionType) -> bool:
    return is_within(defining_module(function), STOCK)


def layers(value: object) -> Iterator[object]:
    """Yield `value` and then what it wraps, for as long as the wrapper changes no result."""
    while True:
        yield value
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__  # type: ignore[attr-defined]
        elif type(value) is property:
            value = value.fget
        elif type(value) is _CACHED or _is_neutral_wrapper(value):
            value = value.__wrapped__  # type: ignore[attr-defined]
        else:
            return


def _is_neutral_wrapper(value: object) -> bool:
    return (
        type(value) is FunctionType
        and hasattr(value, "__wrapped__")
        and is_within(defining_module(value), _NEUTRAL)
    )


def unwrapped(value: object) -> object:
    """The innermost of `layers(value)`."""
    return list(layers(value))[-1]


def is_original(value: object, name: str, owner: type | None = None) -> bool:
    """Whether a library itself put `value` under `name`, in the class `owner` or in a module."""
    value = unwrapped(value)
    if type(value) is FunctionType:
        module = defining_module(value)
        scope, _, own_name = code_name(value).rpartition(".")
        if is_within(module, ("hotloop",)):
            return True
        if owner is not None and scope not in (base.__name__ for base in owner.__mro__):
            return False
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
        own_name = getattr(value, "__name__", "") if callable(value) else name
    # The libraries have aliases among their private names, such as `Module.__call__`.
    is_in_place = own_name.lstrip("_") == name or name.startswith("_") or module == "typing"
    return is_in_place and (
        isinstance(value, ModuleType) or is_within(module, _LIBRARIES + _STANDARD)
    )
