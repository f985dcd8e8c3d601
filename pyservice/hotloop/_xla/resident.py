"""An array that stays on an XLA device."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hotloop._arrays import Array, empty_like, is_tensor
from hotloop._xla import modules, tensors
from hotloop._xla.device import Buffer, Cell, Device, Executable, Type, cell_of

# Transfers are padded to a power of two of rows between these, so that few shapes get compiled.
_FEWEST_ROWS, _MOST_ROWS = 16, 2**16


@functools.lru_cache(maxsize=256)
def _mover(device: Device, table: Type, rows: Type, writes: bool) -> Executable:
    if writes:
        return device.compile(modules.write_rows(table, rows), [table])
    return device.compile(modules.read_rows(table, rows), [rows])


class Resident(Cell):
    """An array on a device, which programs update in place.

    Indexing gives NumPy copies, and assigning to an index writes to the device.

    For a matrix, `x[rows]` and `x[rows, columns]` move only what they name, where `rows` is a
    slice, or one valid id or an array of them, and `columns` a number or a plain slice. What is
    assigned to those may be a tensor on the same device. Any other index moves the whole array.

    `lock` is held by whatever reads or donates the buffer.
    """

    def __init__(
        self, device: Device, lock: AbstractContextManager[object], buffer: Buffer, kind: Type
    ) -> None:
        self.device, self._lock, self.buffer, self._type = device, lock, buffer, kind
        self.shape, self.dtype, self.ndim = kind.shape, kind.dtype, len(kind.shape)
        self.size, self.itemsize = math.prod(kind.shape), kind.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __int__(self) -> int:
        return int(self[()])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy(), dtype)

    def copy(self) -> Array:
        return np.asarray(self[...])

    def __getitem__(self, key: Any) -> Any:
        window = self._window(key)
        if window is None or not 0 < len(window[0]) <= _MOST_ROWS:
            with self._lock:
                return self.device.peek(self.buffer, self._type)[key].copy()
        starts, width, shape = window
        return self.device.view(self._read(starts, width))[: len(starts)].reshape(shape).copy()

    def tensor(self, rows: Array, columns: slice) -> Any:
        """`self[rows, columns]`, of at least one row, as a torch tensor on the same device."""
        import torch

        window = self._window((rows, columns))
        assert window is not None
        pieces = np.split(window[0], range(_MOST_ROWS, len(rows), _MOST_ROWS))
        read = [tensors.take(self.device, self._read(x, window[1]))[: len(x)] for x in pieces]
        return torch.cat(read)

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._lock:
            if (window := self._window(key)) is None:
                whole = np.empty(self.shape, self.dtype) if key is ... else self.copy()
                whole[key] = value
                self.buffer = self.device.put(whole)
                return
            starts, width, shape = window
            if not is_tensor(value):
                value = np.broadcast_to(np.asarray(value, self.dtype), shape)
            rows = value.reshape(len(starts), width)
            for first in range(0, len(starts), _MOST_ROWS):
                piece = slice(first, first + _MOST_ROWS)
                self._write(starts[piece], rows[piece])

    def _window(self, key: Any) -> tuple[Array, int, tuple[int, ...]] | None:
        """Where each row that `key` names starts, their width, and the shape of `self[key]`."""
        if self.ndim != 2 or key is ...:
            return None
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        ids = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        span = range(self.shape[1])[columns]
        first, kept = (span.start, (len(span),)) if isinstance(span, range) else (span, ())
        starts = np.empty((ids.size, 2), np.int64)
        starts[:, 0], starts[:, 1] = ids.reshape(-1), first
        return starts, math.prod(kept), (*ids.shape, *kept)

    def _padded(self, starts: Array, width: int) -> tuple[Cell, Type]:
        size = max(_FEWEST_ROWS, 1 << (len(starts) - 1).bit_length())
        padded = np.full((size, 2), -1, np.int64)
        padded[: len(starts)] = starts
        return cell_of(self.device.put(padded)), Type((size, width), self.dtype)

    def _read(self, starts: Array, width: int) -> Buffer:
        (places, kind), result = self._padded(starts, width), Cell()
        with self._lock:
            _mover(self.device, self._type, kind, False).run([self, places], [result])
        return result.buffer

    def _write(self, starts: Array, rows: Any) -> None:
        places, kind = self._padded(starts, rows.shape[1])
        padded = rows
        if len(rows) != kind.shape[0]:
            padded = empty_like(rows, kind.shape)
            padded[: len(rows)] = rows
        given = tensors.alias(self.device, padded) if is_tensor(rows) else self.device.put(padded)
        _mover(self.device, self._type, kind, True).run([self, places, cell_of(given)], [self])
        self.buffer.block_until_ready()  # torch may reuse the rows' memory from here on
