"""Snapshots of pieces of Python state. Each can list how its piece has changed, and put it back."""

from __future__ import annotations

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from types import CellType
from typing import Any, NamedTuple, TypeAlias

import torch

from hotloop._fuse.tree import same

MISSING: object = type("Missing", (), {"__repr__": lambda self: "unset"})()
WHOLE = object()  # the key of a change to a whole container, and not to one item

# Names a location across recordings, each of which takes snapshots of its own.
Identity: TypeAlias = tuple[int, Hashable]
# Dicts to which a step adds several keys, each with those keys in their order.
NewKeys: TypeAlias = tuple[tuple[dict[Any, Any], tuple[Hashable, ...]], ...]


def put_in_order(new_keys: NewKeys) -> None:
    """A call sets counters, slots and the host's values in turn, and not in the step's order."""
    for mapping, keys in new_keys:
        base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        for key in (x for x in keys if dict.__contains__(mapping, x)):
            base.__setitem__(mapping, key, base.pop(mapping, key))


class Snapshot:
    """The state of the object `owner`. `path` is an expression by which the step reaches it."""

    owner: Any
    path: str

    def path_of(self, key: Hashable) -> str:
        return self.path

    def changes(self) -> Iterator[Change]:
        raise NotImplementedError

    def get(self, key: Any) -> object:
        """Return what the owner holds under `key` now, or `MISSING`."""
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        """Set or, with `MISSING`, delete an item, without running any of the user's code."""
        raise NotImplementedError


class Location(NamedTuple):
    """One attribute, variable or item."""

    snapshot: Snapshot
    key: Hashable

    @property
    def identity(self) -> Identity:
        return id(self.snapshot.owner), self.key

    @property
    def path(self) -> str:
        return self.snapshot.path_of(self.key)

    def get(self) -> object:
        return self.snapshot.get(self.key)

    def put(self, value: object) -> None:
        self.snapshot.put(self.key, value)


class Change(NamedTuple):
    """A location that held `old` when its snapshot was taken, and holds `new` now."""

    snapshot: Snapshot
    key: Hashable
    old: Any
    new: Any

    @property
    def location(self) -> Location:
        return Location(self.snapshot, self.key)

    @property
    def path(self) -> str:
        return self.snapshot.path_of(self.key)


class DictSnapshot(Snapshot):
    """A dict, or the attributes of the object `holder`.

    Only the keys in `names` or `always` are watched, and none in `skipped`. `None` names them all.
    """

    def __init__(
        self, mapping: dict[Any, Any], path: str, names: set[str] | None, holder: object
    ) -> None:
        self.owner, self.path, self.names, self.holder = mapping, path, names, holder
        self.base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        self.saved = dict(self.base.items(mapping))
        self.always: set[str] = set()
        self.skipped: set[Hashable] = set()

    def path_of(self, key: Hashable) -> str:
        if self.holder is not None:
            return f"{self.path}.{key}".lstrip(".")
        owner, _, last = self.path.rpartition(".")
        if last in ("_modules", "_parameters", "_buffers"):
            return f"{owner}.{key}"
        return f"{self.path}[{repr(key) if isinstance(key, str | int) else '...'}]"

    def trim(self) -> None:
        """Drop the saved values that are not watched."""
        self.saved = {key: value for key, value in self.saved.items() if self.watches(key)}

    def watches(self, key: Hashable) -> bool:
        wanted = self.names is None or key in self.names or key in self.always
        return wanted and key not in self.skipped

    def changes(self) -> Iterator[Change]:
        now = dict(self.base.items(self.owner))
        for key in {**self.saved, **now}:
            old, new = self.saved.get(key, MISSING), now.get(key, MISSING)
            if old is not new and self.watches(key) and not same(old, new):
                yield Change(self, key, old, new)
        if self.names is None:
            before = [key for key in self.saved if key in now]
            after = [key for key in now if key in self.saved]
            if not all(map(same, before, after)):
                yield Change(self, WHOLE, self.saved, now)

    def get(self, key: Any) -> object:
        return dict.get(self.owner, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if key is WHOLE:
            self.base.clear(self.owner)
            for each, item in value.items():
                self.base.__setitem__(self.owner, each, item)
        elif isinstance(self.holder, type):  # a class caches its attributes
            if value is MISSING:
                type.__delattr__(self.holder, key)
            else:
                type.__setattr__(self.holder, key, value)
        elif value is not MISSING:
            self.base.__setitem__(self.owner, key, value)
        elif dict.__contains__(self.owner, key):
            self.base.__delitem__(self.owner, key)


class SequenceSnapshot(Snapshot):
    """A list, deque or set, read through its `base` class so that no override runs."""

    def __init__(self, owner: object, path: str, base: Any) -> None:
        self.owner, self.path, self.base = owner, path, base
        self.saved = list(base.__iter__(owner))

    def changes(self) -> Iterator[Change]:
        now = list(self.base.__iter__(self.owner))
        if len(now) != len(self.saved) or not all(map(same, now, self.saved)):
            yield Change(self, WHOLE, self.saved, now)

    def put(self, key: Any, value: Any) -> None:
        self.base.clear(self.owner)
        (set.update if self.base is set else self.base.extend)(self.owner, value)


class AttributeSnapshot(Snapshot):
    """An attribute that is in no dict: a closure's variable, a slot, a function's defaults."""

    def __init__(self, owner: object, name: str, path: str) -> None:
        self.owner, self.name, self.path = owner, name, path
        self.saved = self.get(name)

    def changes(self) -> Iterator[Change]:
        if not same(now := self.get(self.name), self.saved):
            yield Change(self, self.name, self.saved, now)

    def get(self, key: Any) -> object:
        try:
            return object.__getattribute__(self.owner, key)
        except (AttributeError, ValueError):  # an empty cell raises the second
            return MISSING

    def put(self, key: Any, value: Any) -> None:
        setter = setattr if type(self.owner) is CellType else object.__setattr__
        if value is not MISSING:
            setter(self.owner, key, value)
        elif self.get(key) is not MISSING:
            object.__delattr__(self.owner, key)


class ContentSnapshot(Snapshot):
    """State inside a C object: an array, an iterator or a random generator.

    `read` returns that state, and `write`, where there is one, restores it.
    """

    def __init__(
        self,
        owner: object,
        path: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None = None,
        equal: Callable[[Any, Any], bool] = operator.eq,
        generator: bool = False,
    ) -> None:
        self.owner, self.path, self.read, self.write, self.equal = owner, path, read, write, equal
        self.generator, self.saved = generator, read()

    def changes(self) -> Iterator[Change]:
        if not self.equal(now := self.read(), self.saved):
            yield Change(self, WHOLE, self.saved, now)

    def put(self, key: Any, value: Any) -> None:
        if self.write is not None:
            self.write(value)


HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a tensor's address, shape, dtype and strides."""
    if tensor.layout != torch.strided:
        return tensor.layout, tensor.shape, tensor.dtype
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.stride()


class TensorSnapshot(Snapshot):
    """All about a tensor but its values: layout, gradient, `requires_grad` and hooks.

    Holding `data` keeps the storage alive, so that no other tensor can get the same address.
    """

    def __init__(self, owner: torch.Tensor, path: str) -> None:
        self.owner, self.path = owner, path
        self.data = owner.data
        self.layout, self.requires_grad = layout_of(owner), owner.requires_grad
        self.leaf = owner.is_leaf
        self.grad = owner.grad if self.leaf else None
        self.version = None if owner.is_inference() else owner._version
        self.unhooked = [name for name in HOOKS if not getattr(owner, name)]
        self.skipped: set[Hashable] = set()

    def path_of(self, key: Hashable) -> str:
        return f"{self.path}.{'register_hook' if key in HOOKS else key}"

    def changes(self) -> Iterator[Change]:
        tensor = self.owner
        if "data" not in self.skipped and layout_of(tensor) != self.layout:
            yield Change(self, "data", self.data, tensor.data)
        if tensor.is_leaf != self.leaf:
            yield Change(self, "grad_fn", None, tensor.grad_fn)
        elif tensor.requires_grad != self.requires_grad:
            yield Change(self, "requires_grad", self.requires_grad, tensor.requires_grad)
        if "grad" not in self.skipped and tensor.is_leaf and tensor.grad is not self.grad:
            yield Change(self, "grad", self.grad, tensor.grad)
        for name in self.unhooked:
            if hooks := getattr(tensor, name):
                yield Change(self, name, None, hooks)

    def get(self, key: Any) -> object:
        return getattr(self.owner, key)

    def put(self, key: Any, value: Any) -> None:
        if key in HOOKS:
            getattr(self.owner, key).clear()
        elif key == "grad_fn":
            with contextlib.suppress(RuntimeError):  # a view follows its base
                self.owner.detach_()
        else:
            setattr(self.owner, key, value)
