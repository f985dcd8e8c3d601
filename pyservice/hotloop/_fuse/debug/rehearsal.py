"""Runs a step eagerly, looks at what it did, and undoes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from hotloop._fuse import tree
from hotloop._fuse.capture.aten import Operation
from hotloop._fuse.capture.interrupts import Interrupts
from hotloop._fuse.capture.memory import storage_id
from hotloop._fuse.dispatching import DispatchMode, torch_function_off
from hotloop._fuse.host.walk import StateWalk

Seen = TypeVar("Seen")


class Checkpoint:
    """The Python state that `walk` reaches, and the values of some `tensors`, as they are now."""

    def __init__(self, walk: StateWalk, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._walk = walk.again()
        self._backups: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        for tensor in tensors:
            self.back_up(tensor)

    def back_up(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and storage_id(tensor) not in self._backups:
            storage = tensor.untyped_storage()
            self._backups[storage_id(tensor)] = storage, storage.clone()  # type: ignore[no-untyped-call]

    def restore(self) -> None:
        with torch_function_off():
            changes = list(self._walk.changes())
            for storage, backup in self._backups.values():
                if storage.nbytes() == backup.nbytes():  # only the step's temporaries are resized
                    storage.copy_(backup)
            self._walk.undo(changes)


class _BackingUp(DispatchMode):
    def __init__(self, checkpoint: Checkpoint, run: Callable[[Operation], object]) -> None:
        super().__init__()
        self._checkpoint, self._run = checkpoint, run

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        operation = Operation(op, args, kwargs or {})
        for tensor in operation.written():
            self._checkpoint.back_up(tensor)
        return self._run(operation)


def rehearse(
    function: Callable[..., object],
    arguments: tree.Flat,
    walk: StateWalk,
    run: Callable[[Operation], object],
    look: Callable[[tree.Flat, object], Seen],
) -> Seen:
    """Call `function` on copies of its arguments, with `run` carrying out each operation.

    Returns what `look` makes of those copies and the result, before the step is undone.
    """

    def attempt() -> Seen:
        copies = arguments.with_tensors(lambda x: x.detach().clone())
        args, kwargs = copies.build()
        checkpoint = Checkpoint(walk)
        try:
            with _BackingUp(checkpoint, run):
                result = function(*args, **kwargs)
            return look(copies, result)
        finally:
            checkpoint.restore()

    return Interrupts().hold(attempt)
