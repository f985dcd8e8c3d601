"""Remembered pieces of Python state. Each can say how it has changed, and be put back."""

from __future__ import annotations

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NamedTuple

import torch

from hotloop._fuse.tree import same

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "unset"})()
WHOLE: Any = object()  # the key of a change that is to no one item


class Change(NamedTuple):
    entry: Entry
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return self.entry.path_of(self.key)


class Entry:
    """`owner` is the object, and `path` is how the step reaches it."""

    owner: Any
    path: str

    def path_of(self, key: Any) -> str:
        return self.path

    def identity(self, key: Any) -> tuple[int, Any]:
        return id(self.owner), key

    def changes(self) -> Iterator[Change]:
        raise NotImplementedError

    def get(self, key: Any) -> Any:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError


class Table(Entry):
    """A dict, or the attributes of an object, of which only those in `names` can be read."""

    def __init__(self, mapping: dict[Any, Any], path: str, names: set[str] | None, holder: Any):
        self.owner, self.path, self.names, self.holder = mapping, path, names, holder
        self.base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        self.saved = dict(self.base.items(mapping))
        self.always: set[str] = set()
        self.skipped: set[Any] = set()
        self.shallow = False  # a library's own functions and classes are not looked into

    def path_of(self, key: Any) -> str:
        if self.holder is not None:
            return f"{self.path}.{key}".lstrip(".")
        owner, _, last = self.path.rpartition(".")
        if last in ("_modules", "_parameters", "_buffers"):
            return f"{owner}.{key}"
        return f"{self.path}[{repr(key) if isinstance(key, str | int) else '...'}]"

    def trim(self) -> None:
        """Let go of what is not watched, which may be all of a notebook's variables."""
        self.saved = {key: value for key, value in self.saved.items() if self.watches(key)}

    def watches(self, key: Any) -> bool:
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

    def get(self, key: Any) -> Any:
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


class Items(Entry):
    """A list, deque or set."""

    def __init__(self, owner: Any, path: str, base: Any) -> None:
        self.owner, self.path, self.base = owner, path, base
        self.saved = list(base.__iter__(owner))

    def changes(self) -> Iterator[Change]:
        now = list(self.base.__iter__(self.owner))
        if len(now) != len(self.saved) or not all(map(same, now, self.saved)):
            yield Change(self, WHOLE, self.saved, now)

    def put(self, key: Any, value: Any) -> None:
        self.base.clear(self.owner)
        (set.update if self.base is set else self.base.extend)(self.owner, value)


class Attribute(Entry):
    """An attribute that is in no dict: a closure's variable, a slot, a function's defaults."""

    def __init__(self, owner: Any, name: str, path: str) -> None:
        self.owner, self.name, self.path = owner, name, path
        self.saved = self.get(name)

    def changes(self) -> Iterator[Change]:
        if not same(now := self.get(self.name), self.saved):
            yield Change(self, self.name, self.saved, now)

    def get(self, key: Any) -> Any:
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


class Digest(Entry):
    """An object whose state `read` gives: an array, an iterator or a random generator."""

    def __init__(
        self,
        owner: Any,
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


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Where a tensor's elements lie, and what they are."""
    if tensor.layout != torch.strided:
        return tensor.layout, tensor.shape, tensor.dtype
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.stride()


class TensorEntry(Entry):
    """A tensor, apart from its values. `data` keeps its memory from being given to another."""

    def __init__(self, owner: torch.Tensor, path: str) -> None:
        self.owner, self.path = owner, path
        self.data = owner.data
        self.layout, self.requires_grad = layout_of(owner), owner.requires_grad
        self.leaf = owner.is_leaf
        self.grad = owner.grad if self.leaf else None
        self.version = None if owner.is_inference() else owner._version
        self.unhooked = [name for name in HOOKS if not getattr(owner, name)]
        self.skipped: set[str] = set()

    def path_of(self, key: Any) -> str:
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

    def get(self, key: Any) -> Any:
        return getattr(self.owner, key)

    def put(self, key: Any, value: Any) -> None:
        if key in HOOKS:
            getattr(self.owner, key).clear()
        elif key == "grad_fn":
            with contextlib.suppress(RuntimeError):  # a view follows its base
                self.owner.detach_()
        else:
            setattr(self.owner, key, value)
