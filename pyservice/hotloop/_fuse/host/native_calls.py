"""Decides which calls into C a recorded step may make.

A compiled step won't make them again. That is harmless for a function that depends only on its
arguments, and wrong for a clock, a file or a random generator.
"""

from __future__ import annotations

from types import BuiltinFunctionType, FrameType, ModuleType

import torch

from hotloop._fuse.refusal import EffectError, RefusalError
from hotloop._fuse.source import Origin, runs_for_user, stack

OUTSIDE = "Do that in a function that hotloop.host marks, or outside the fused function."
RANDOM = "Draw in a function that hotloop.host marks, or with torch (torch.rand, torch.randint)."
ITERATOR = "Take the item in a function that hotloop.host marks, or pass it as an argument."
READ = "Keep to torch operations, or return the tensor and read it outside the fused function."

# Modules whose C functions depend on their arguments alone, or on state that the walk finds.
_PURE = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc"}
    | {"torch", "numpy", "heapq", "bisect", "struct", "re", "sre", "string", "weakref", "types"}
    | {"typing", "warnings", "contextvars", "array", "codecs", "json", "decimal", "statistics"}
)
_IMPURE = frozenset(
    {"print", "input", "open", "breakpoint", "globals", "fromfile", "tofile", "_to_dlpack"}
)
_HARMLESS = frozenset(
    {"_getframe", "exc_info", "exception", "intern", "get_ident", "getrecursionlimit", "fspath"}
    | {"acquire", "release", "__enter__", "__exit__", "allocate_lock"}
)
_COPIES = ("numpy", "tolist")
_ESCAPES = ("data_ptr", "untyped_storage", "apply_", "map_")
_SEEDING = ("manual_seed", "seed", "set_state", "get_state", "initial_seed")


def require_repeatable(frame: FrameType, source: Origin, function: BuiltinFunctionType) -> None:
    """Refuse `frame`'s call of `function` if leaving it out of later steps would change them."""
    name, owner = function.__name__, function.__self__
    if isinstance(owner, torch.Generator) and name in _SEEDING:
        if any(x.f_globals.get("__name__") == "torch.utils.checkpoint" for x in stack(frame)):
            raise RefusalError(
                "saves or seeds a generator within checkpoint()",
                "Call the checkpointed function directly.",
            )
        raise RefusalError(
            "seeds torch's generator, or saves its state",
            "Call torch.manual_seed outside the fused function: its draws follow that seed.",
        )
    if isinstance(owner, torch.Tensor) and name in (_COPIES if source == "torch" else _ESCAPES):
        raise EffectError(f"takes a tensor's values out of torch with .{name}()", READ)
    if source == "torch":
        return
    if name == "__import__" and source == "user":
        raise RefusalError("calls __import__()", "Use `import`, or importlib.import_module.")
    module = _module_of(function)
    top = module.partition(".")[0].lstrip("_")
    draws = "random" in module or name in ("urandom", "getrandom")
    is_pure = top in _PURE and name not in _IMPURE and not draws
    if is_pure or name in _HARMLESS or not runs_for_user(frame):
        return
    if draws:
        raise EffectError("draws from Python's or NumPy's random generator", RANDOM, function)
    called = name if top == "builtins" else f"{top}.{name}"
    raise EffectError(f"calls {called}(), which later steps would not repeat", OUTSIDE, function)


def is_numeric(function: object) -> bool:
    """Whether it is one of NumPy's or `math`'s own functions in C, which only compute."""
    return type(function) is BuiltinFunctionType and function.__module__ in ("numpy", "math")


def _module_of(function: BuiltinFunctionType) -> str:
    """A method has no module of its own, so it gets that of the class that defines it."""
    owner = function.__self__
    if isinstance(owner, ModuleType) or owner is None:
        return function.__module__ or "torch"  # pybind11 leaves it out
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    definer = next((x for x in kinds if function.__name__ in vars(x)), object)
    return function.__module__ or definer.__module__
