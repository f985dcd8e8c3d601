"""XLA as an implementation of `hotloop._backend.Backend`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hotloop import _bridge
from hotloop._arrays import Array, is_tensor
from hotloop._backend import Backend
from hotloop._bridge import Option
from hotloop._lock import reentrant_lock
from hotloop._xla import modules, store
from hotloop._xla.call import XlaProgram
from hotloop._xla.compiled import compiled_for
from hotloop._xla.device import Cell, Type, open_device
from hotloop._xla.resident import Resident

# Above this many bytes, compiling a fill is quicker than sending zeros.
_MOST_SENT = 2**24


class Xla(Backend):
    """The XLA back end of one model. One lock guards all of that model's arrays on the device."""

    name = "xla"
    on_host = False
    build = staticmethod(store.build)

    def __init__(self, device: str, *, movable: bool = False, tf32: bool = False) -> None:
        super().__init__(device, movable=movable, tf32=tf32)
        self.xla_device, self._lock = open_device(device), reentrant_lock()

    def compile(self, recipe: str, threads: int | None, **options: Option) -> XlaProgram:
        if (stored := store.find(self.xla_device, recipe, self._tf32, options)) is not None:
            return XlaProgram(stored, self._lock)
        return self.load(_bridge.compile_program(recipe, threads, **options))

    def load(self, program: _bridge.NativeProgram) -> XlaProgram:
        return XlaProgram(compiled_for(program, self.xla_device, self._tf32), self._lock)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Resident:
        kind, cell = Type(shape, np.dtype(dtype)), Cell()
        if math.prod(shape) * kind.dtype.itemsize <= _MOST_SENT:
            return self.place(np.zeros(shape, dtype))
        self.xla_device.compile(modules.zeros(kind), [kind]).run([], [cell])
        return Resident(self.xla_device, self._lock, cell.buffer, kind)

    def place(self, array: Array) -> Resident:
        buffer = self.xla_device.put(array)
        return Resident(self.xla_device, self._lock, buffer, Type(array.shape, array.dtype))

    def holds(self, *values: Any) -> bool:
        return self.xla_device.takes_tensors and all(
            is_tensor(x) and str(x.device) == self.device for x in values
        )
