"""Checks that the state a recording rests on is still as it was."""

from __future__ import annotations

import operator
from itertools import chain, repeat
from types import ModuleType
from typing import Any

import torch

from hotloop._fuse.entries import HOOKS, MISSING, Attribute, Change, Digest, Items, Table
from hotloop._fuse.reach import Reach

MODES = (
    *("the grad mode", "the inference mode", "CPU autocast", "CUDA autocast"),
    *("the default dtype", "the default device or a torch function mode", "a dispatch mode"),
)
_describe = operator.attrgetter("shape", "dtype", "requires_grad")
_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


def modes() -> tuple[Any, ...]:
    """The settings of torch that change what a step does, in the order of `MODES`."""
    depth = torch._C._len_torch_function_stack()
    stack = map(torch._C._get_function_stack_at, range(depth)) if depth else ()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
        [getattr(mode, "device", mode) for mode in stack],
        torch._C._len_torch_dispatch_stack(),
    )


class Guards:
    """The quick check compares identities in a few passes that run in C.

    Only when it fails are the entries asked one by one, which forgives an equal number or a new
    attribute that the step doesn't read.
    """

    def __init__(self, reach: Reach) -> None:
        self.entries = [x for x in reach.entries if not (isinstance(x, Digest) and x.generator)]
        self._digests = [entry for entry in self.entries if isinstance(entry, Digest)]
        tensors = reach.tensors.values()
        self._tensors = [entry.owner for entry in tensors]
        self._described = list(map(_describe, self._tensors))
        self._placed = [
            x.owner for x in tensors if x.owner.layout == torch.strided and "data" not in x.skipped
        ]
        self._places = list(map(_address, self._placed)), list(map(_strides, self._placed))
        self._unhooked = [
            (operator.attrgetter(name), [x.owner for x in tensors if name in x.unhooked])
            for name in HOOKS
        ]
        self._refresh()

    def _refresh(self) -> None:
        items: list[tuple[Any, Any]] = []
        attributes, empty, sized, views = [], [], [], []
        for entry in self.entries:
            owner = entry.owner
            if isinstance(entry, Attribute):
                attributes.append((owner, entry.name))
            elif isinstance(entry, Table | Items) and not entry.base.__len__(owner):
                empty.append(owner)
            elif isinstance(entry, Items):
                sized.append(owner)
                views.append(owner)
            elif isinstance(entry, Table):
                keys = [key for key in entry.base.keys(owner) if entry.watches(key)]
                if entry.holder is owner or isinstance(entry.holder, ModuleType):
                    # A module may have thousands of names, so absent ones are listed instead.
                    absent = entry.always - owner.keys()
                    items += [(owner, key) for key in (*keys, *absent)]
                    sized.append(owner)
                    continue
                sized.append(owner)
                if not isinstance(entry.holder, type):
                    views.append(entry.base.keys(owner))
                if len(keys) == dict.__len__(owner):
                    views.append(entry.base.values(owner))
                else:
                    items += [(owner, key) for key in keys]
        self._dicts, self._keys = [x for x, _ in items], [x for _, x in items]
        self._owners, self._names = [x for x, _ in attributes], [x for _, x in attributes]
        self._empty, self._sized, self._views = empty, sized, views
        self._sizes = list(map(len, sized))
        try:
            self._expected: list[Any] | None = list(self._read())
        except ValueError:  # an empty cell
            self._expected = None

    def _read(self) -> chain[Any]:
        return chain(
            map(dict.get, self._dicts, self._keys, repeat(MISSING)),
            map(getattr, self._owners, self._names, repeat(MISSING)),
            chain.from_iterable(self._views),
        )

    def _unchanged(self) -> bool:
        try:
            return (
                self._expected is not None
                and list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, self._read(), self._expected))
                and not any(self._empty)
                and list(map(_describe, self._tensors)) == self._described
                and list(map(_address, self._placed)) == self._places[0]
                and list(map(_strides, self._placed)) == self._places[1]
                and not any(any(map(hooks, tensors)) for hooks, tensors in self._unhooked)
                and not any(any(digest.changes()) for digest in self._digests)
            )
        except (ValueError, RuntimeError):  # a cell was emptied, or another thread resized a dict
            return False

    def broken(self) -> list[Change]:
        """What has changed since the recording."""
        if self._unchanged():
            return []
        changes = [change for entry in self.entries for change in entry.changes()]
        if not changes:
            self._refresh()
        return changes
