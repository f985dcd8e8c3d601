"""What can be told about a host call without making it: of its function, and of its call site."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Collection, Sequence
from types import FrameType, FunctionType, MethodDescriptorType

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.hints import Locations, by_identity
from hotloop._fuse.host import bytecode
from hotloop._fuse.host.diversion import original_of
from hotloop._fuse.host.snapshots import DictSnapshot, Location
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.source import origin, step_frames

_WRITING = ("copyto", "put", "putmask", "place", "fill_diagonal", "put_along_axis")
_PRINT = print  # a recording replaces the builtin


def rates_set_by(function: object, args: Sequence[object]) -> Locations:
    """Return the learning rates that a call may set, though it may do so only once in a while."""
    owner = args[0] if args else None
    names = original_of(function).__code__.co_names if type(function) is FunctionType else ()
    if "param_groups" not in names and not isinstance(owner, torch.optim.lr_scheduler.LRScheduler):
        return {}
    held = (*args, *(vars(owner).values() if type(owner).__dictoffset__ else ()))
    optimisers = (x for x in held if isinstance(x, torch.optim.Optimizer))
    groups = (group for x in optimisers for group in list.__iter__(x.param_groups) if "lr" in group)
    return by_identity(Location(DictSnapshot(x, "param_group", None, None), "lr") for x in groups)


def is_builtin_method(owner: HostValue, name: str) -> bool:
    """Looking up a method of a list or an array needs no call of its own."""
    is_builtin = owner._kind in (list, deque, set, dict, np.ndarray)
    return is_builtin and type(getattr(owner._kind, name, None)) is MethodDescriptorType


def returns_nothing(function: object) -> bool:
    if type(function) is FunctionType:
        return bytecode.returns_nothing(original_of(function).__code__)
    return function is _PRINT


def only_prints(function: object, args: Sequence[object], options: Collection[str]) -> bool:
    """Whether it is a `print` of plain values, which runs none of the user's code."""
    plain = (*tree.ATOMS, tree.Proxy, torch.Tensor)
    return (
        function is _PRINT
        and "file" not in options
        and all(issubclass(type(x), plain) for x in args)
    )


def only_reads(function: object) -> bool:
    """Whether it is known neither to change its arguments nor to keep them."""
    module = str(getattr(function, "__module__", "")) if type(function) is not HostValue else ""
    if module.partition(".")[0] in ("numpy", "math", "statistics", "json", "torch"):
        return "random" not in module and name_of(function) not in _WRITING
    if module == "hotloop._fuse.capture.handovers":
        return True
    return module == "builtins" and name_of(function) != "setattr"


def only_computes(function: object) -> bool:
    """Whether it is a function such as `np.mean`, which can be called twice with no harm."""
    module = function.__module__ if type(function) is FunctionType else None
    is_core = str(module).startswith(("numpy._core.", "statistics"))
    return is_core and only_reads(function)


def name_of(function: object) -> str:
    if type(function) is HostValue:
        return "a method"
    return str(getattr(function, "__qualname__", type(function).__name__))


def own_frames() -> list[FrameType]:
    """Return the step's own frames, the innermost first."""
    return [x for x in step_frames(sys._getframe(1)) if origin(x.f_code.co_filename) != "own"]


def use_of_result() -> bytecode.Use:
    """Say what the step does with the result of the call that it is making."""
    uses = map(bytecode.use_of_result, own_frames())
    return next((x for x in uses if x != "returned"), "returned")
