"""Runs a rewritten function: its loop in plain Python, and the loop's body as a fused step."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.host.diversion import diverted, with_code, with_constant
from hotloop._fuse.host.snapshots import DictSnapshot, Location
from hotloop._fuse.loops.rewriting import CALLBACK, Rewritten

_DATA = (torch.Tensor, *tree.ATOMS)
_CONTAINERS = (tuple, list, dict)


class Variables:
    """Holds those of the body's variables that are state, and not arguments: `self`, or a log."""

    def __init__(self) -> None:
        self._is_state = True  # an object with nothing but tensors would pass for a batch


class Outline:
    """`step` is the fused function, which is the rewritten one or else calls it.

    `take` must be set to what takes a step of `body`, and `hand_to_host` to what makes a location's
    object the host's own.
    """

    take: Callable[[tuple[object, ...], dict[str, object]], object]
    hand_to_host: Callable[[Location], None]

    def __init__(self, step: Callable[..., object], rewritten: Rewritten) -> None:
        self._step, self.rewritten, function = step, rewritten, rewritten.function
        self.body = with_code(function, rewritten.body)
        self.body.__defaults__ = self.body.__kwdefaults__ = None
        self._outer = with_code(function, with_constant(rewritten.outer, CALLBACK, self._iterate))
        self._held, self._hosted = Variables(), set[str]()

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        step, function = self._step, self.rewritten.function
        self._outer.__defaults__ = function.__defaults__
        self._outer.__kwdefaults__ = function.__kwdefaults__
        if step is function:
            return self._outer(*args, **kwargs)
        if type(step) is MethodType and step.__func__ is function:
            return self._outer(step.__self__, *args, **kwargs)
        with diverted(function, self._outer):
            return step(*args, **kwargs)

    def _iterate(self) -> object:
        found, held = sys._getframe(1).f_locals, vars(self._held)
        given, names = {}, []
        for name in self.rewritten.inputs:
            if name not in found:
                continue
            value = found[name]
            if name in self.rewritten.fresh and _is_record(value):
                value = _as_dataclass(value)
            if self._is_argument(name, value):
                given[name] = value
                continue
            if name not in self._hosted and self._is_hosts(name, value):
                self._hosted.add(name)
                self.hand_to_host(Location(DictSnapshot(held, "", None, self._held), name))
            held[name] = value
            names.append(name)
        outcome: Any = self.take((given, tuple(names), self._held), {})
        for name in self.rewritten.augmented if outcome[0] != "return" else ():
            if isinstance(given.get(name), torch.Tensor):  # it has been changed in place
                del outcome[1][name]
        return outcome

    def _is_hosts(self, name: str, value: object) -> bool:
        """Whether it is an array, or a log that each call makes anew, which would break guards."""
        if type(value) is np.ndarray:
            return True
        if isinstance(value, dict | list | set | deque):
            return name in self.rewritten.mutated and not _holds_state(value)
        is_new = vars(self._held).get(name, value) is not value and not callable(value)
        return is_new and not _holds_state(value)

    def _is_given(self, value: object) -> bool:
        """With no loop, a batch comes among the function's own arguments."""
        return self.rewritten.tail is not None and _is_data(value)

    def _is_argument(self, name: str, value: object) -> bool:
        if isinstance(value, _DATA):
            return True
        if name in self.rewritten.mutated and not isinstance(value, tuple):
            return False
        is_batch = tree.has_children(value) and (
            name in self.rewritten.fresh or self._is_given(value)
        )
        return (is_batch or isinstance(value, _CONTAINERS)) and not _holds_arrays(value)


def _holds_arrays(value: object) -> bool:
    items = value.values() if type(value) is dict else value if isinstance(value, tuple) else ()
    return np.ndarray in map(type, items)


def _holds_state(value: Any) -> bool:
    """Whether it holds, or is, a part of the model."""
    parts = value.values() if isinstance(value, dict) else getattr(value, "__dict__", {}).values()
    parts = (value, *parts, *(value[:10] if type(value) is list else ()))
    kinds = torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
    return any(isinstance(x, kinds) or (torch.is_tensor(x) and x.requires_grad) for x in parts)


def _is_record(value: object) -> bool:
    """Whether it is an object of a plain class that only carries a batch."""
    maker: object = type(value).__new__
    if maker is not object.__new__ or tree.has_children(value) or not hasattr(value, "__dict__"):
        return False
    return _is_data(vars(value))


def _is_data(value: object) -> bool:
    """Whether it holds tensors that take no gradients, and no objects but containers."""
    spec, leaves = tree.flat(value, lambda x: True)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    is_plain = all(isinstance(x, type) for x in tree.objects(spec))
    return is_plain and bool(tensors) and not any(x.requires_grad for x in tensors)


def _as_dataclass(value: object) -> object:
    """Return a copy that `tree` takes apart, so that a new one needs no new recording."""
    kind: Any = type(value)
    copy: object = object.__new__(_dataclass_of(kind))
    vars(copy).update(vars(value))
    return copy


@functools.cache
def _dataclass_of(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__dataclass_fields__": {}, "__module__": kind.__module__})
