"""Where an object keeps its state. Its attributes are searched once, as its factory left them."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import operator
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

from hotloop._errors import HotloopError
from hotloop._service.own import trees

Role = Literal["weight", "value", "optimiser", "scheduler", "generator", "custom"]

_MOST_ITEMS, _MOST_DEPTH = 1024, 32
_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_CONSTANTS = (torch.device, torch.dtype, np.dtype, enum.Enum, os.PathLike, range, bytes, frozenset)
_NOT_SEARCHED = frozenset({"torch", "numpy", "hotloop", *sys.stdlib_module_names})


class Place(NamedTuple):
    """One part of the state. With no `put`, it is an array that can only be written in place.

    A "weight" is an entry of a module's `state_dict`, and a "value" any other attribute or item.
    For the other roles, `get` and `put` save and load the whole of `owner`.
    """

    path: str
    role: Role
    get: Callable[[], Any]
    put: Callable[[Any], object] | None = None
    owner: Any = None


class _Found(NamedTuple):
    """A value that is still to be looked at."""

    path: str
    get: Callable[[], Any]
    put: Callable[[Any], object] | None
    parents: tuple[int, ...] = ()
    is_registered: bool = False  # as a parameter, a buffer or a submodule
    is_weight: bool = True  # whether `state_dict` would give the parameters that it holds
    is_saved: bool = False  # whether it is inside an object that has a `state_dict` of its own


class Survey:
    """The `places` of an object's state, its `modules`, and the paths that are `left_out`."""

    def __init__(self, root: object) -> None:
        self.places: list[Place] = []
        self.modules: dict[str, nn.Module] = {}
        self.left_out: list[str] = []
        self._root, self._seen, self._registered = root, set[int](), dict[int, set[str]]()
        self._sizes: list[tuple[str, Any, int]] = []  # of each list and dict that is followed
        # Breadth first, so that a shared object gets its shortest name.
        waiting = collections.deque([_Found("", lambda: root, None)])
        while waiting:
            waiting += self._visit(waiting.popleft())
        self.places = [x for x in self.places if not self._is_second_name(x)]
        self.places.append(_generator("torch.default_generator", torch.default_generator))
        # Weights are named first, and an optimiser is loaded after them.
        self.places.sort(key=lambda place: place.role not in ("weight", "custom"))

    def resized(self) -> list[str]:
        """Return the lists and dicts that have gained or lost items, which no place holds."""
        return [path for path, holder, size in self._sizes if len(holder) != size]

    def _is_second_name(self, place: Place) -> bool:
        """Whether a place only refers to a module's parameter, as a list for an optimiser does."""
        if place.role not in ("weight", "value"):
            return False
        return place.path not in self._registered.get(id(place.get()), {place.path})

    def _visit(self, found: _Found) -> list[_Found]:
        value, path = found.get(), found.path
        if isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise HotloopError(f"{path} has no shape yet. Call its module once in the factory.")
        if trees.is_storable(value) or _is_plain(value):
            self._add_value(found, value)
            return []
        if _is_code(value) and value is not self._root:
            return []
        if id(value) in found.parents or (id(value) in self._seen and not found.is_registered):
            return []
        self._seen.add(id(value))
        if isinstance(value, torch.optim.Optimizer):
            self.places.append(_saved(path, "optimiser", value))
            return []
        if isinstance(value, _SCHEDULERS):
            self.places.append(_saved(path, "scheduler", value))
            return [_Found(trees.join(path, "optimizer"), lambda: value.optimizer, None)]
        if isinstance(value, torch.Generator | np.random.Generator | random.Random):
            self.places.append(_generator(path, value))
            return []
        if isinstance(value, nn.Module):
            self.modules[path] = value
        if not found.is_saved and _saves_itself(value):
            self.places.append(_saved(path, "custom", value))
            found = found._replace(is_saved=True)
        children = list(self._children(found, value)) if len(found.parents) < _MOST_DEPTH else []
        if not (children or found.is_saved):
            self.left_out.append(path)
        return children

    def _add_value(self, found: _Found, value: object) -> None:
        if found.is_saved:
            return
        if found.is_registered and isinstance(value, nn.Parameter):
            self._registered.setdefault(id(value), set()).add(found.path)
        is_tensor = isinstance(value, torch.Tensor)
        is_fixed = is_tensor and (found.is_registered or getattr(value, "requires_grad", False))
        if is_fixed and found.is_weight:
            # A step may give a buffer a new tensor, but optimisers hold on to parameters.
            put = None if getattr(value, "requires_grad", False) else found.put
            self.places.append(Place(found.path, "weight", found.get, put))
        elif found.put is not None or trees.is_storable(value):
            self.places.append(Place(found.path, "value", found.get, found.put))

    def _children(self, parent: _Found, value: Any) -> Iterator[_Found]:
        # The `state_dict` of a module leaves out whatever is not registered with it.
        loose = parent.is_weight and not isinstance(value, nn.Module)

        def child(key: Any, holder: Any, is_registered: bool, is_weight: bool) -> _Found:
            put = (
                None if type(holder) is tuple else functools.partial(operator.setitem, holder, key)
            )
            get = functools.partial(_item, holder, key)
            path, parents = trees.join(parent.path, key), (*parent.parents, id(value))
            return _Found(path, get, put, parents, is_registered, is_weight, parent.is_saved)

        holder: Any
        if isinstance(value, nn.Module):
            for holder in (value._parameters, value._buffers, value._modules):
                for key in holder:
                    is_listed = key not in value._non_persistent_buffers_set
                    yield child(key, holder, True, parent.is_weight and is_listed)
        if isinstance(value, dict | list | tuple):
            holder = tuple(value) if isinstance(value, tuple) else value
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            if len(keys) <= _MOST_ITEMS and all(type(key) in (str, int) for key in keys):
                if not parent.is_saved:
                    self._sizes.append((parent.path, holder, len(keys)))
                yield from (child(key, holder, False, loose) for key in keys)
        elif _is_searched(value) or value is self._root:
            skipped = _TORCHS_OWN if isinstance(value, nn.Module) else ()
            hidden = "_" if type(value).__module__.startswith("torch.") else "_hotloop"
            for key in getattr(value, "__dict__", ()):
                if key not in skipped and not key.startswith(hidden):
                    yield child(key, vars(value), False, loose)


def _item(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except LookupError:
        return None


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (*trees.PLAIN, bool) or isinstance(value, np.number | np.bool_)


def _is_code(value: object) -> bool:
    """Whether a value is no state: a function, a class, a module, or something that is fixed."""
    is_function = inspect.isroutine(value) or hasattr(value, "__wrapped__")
    return is_function or isinstance(
        value, (type, types.ModuleType, functools.partial, *_CONSTANTS)
    )


def _is_searched(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package not in _NOT_SEARCHED or isinstance(value, nn.Module | types.SimpleNamespace)


def _saves_itself(value: object) -> bool:
    """Whether an object has a `state_dict` that is more than the tensors of a module."""
    if isinstance(value, nn.Module):
        names = ("state_dict", "get_extra_state")
        return any(getattr(type(value), x) is not getattr(nn.Module, x) for x in names)
    return all(callable(getattr(value, x, None)) for x in ("state_dict", "load_state_dict"))


def _saved(path: str, role: Role, owner: Any) -> Place:
    return Place(path, role, owner.state_dict, owner.load_state_dict, owner)


def _generator(path: str, owner: Any) -> Place:
    if isinstance(owner, torch.Generator):
        return Place(path, "generator", owner.get_state, owner.set_state, owner)
    if isinstance(owner, random.Random):
        return Place(path, "generator", owner.getstate, owner.setstate, owner)
    bits = owner.bit_generator
    return Place(path, "generator", lambda: bits.state, functools.partial(setattr, bits, "state"))
