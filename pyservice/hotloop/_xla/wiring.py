"""How one form of a program reaches a caller's torch tensors. It is worked out once, and kept.

XLA reads a tensor in place if it stays at one address on the device. Other small inputs are copied
to *staging* tensors that do, those from the host in a single transfer. Small results come back in
packs (see `packing`). So a call on small tensors imports and exports nothing.
"""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate, repeat, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._arrays import Array, address_of, torch_dtype
from hotloop._errors import HotloopError
from hotloop._xla import packing, tensors
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Buffer, Cell, Device, Type, cell_of
from hotloop._xla.packing import STATUS_NAME, STEPS_NAME, Pack, size_of

Tensors = Mapping[str, torch.Tensor]
"""By port. Each is dense, and counts in the order of its memory, whatever its shape."""

# Above these many bytes, handing over a buffer costs less than one more copy does.
_MOST_STAGED, _MOST_PACKED = 2**16, 2**20
_TINY = 2**8  # the same, for a buffer that needs no importing
_ALIGNMENT = 256
_BITS = {1: np.dtype(bool), 4: np.dtype(np.int32), 8: np.dtype(np.int64)}


class _Piece(NamedTuple):
    """A port's share of some memory of ours: an address on the host, or a vector on the device."""

    name: str
    size: int
    """Its elements, or those of one step."""
    is_per_step: bool
    itemsize: int
    address: int = 0
    vector: torch.Tensor | None = None


def window(tensor: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """A vector on `count` elements of a dense tensor's memory."""
    return tensor.detach().as_strided((count,), (1,), tensor.storage_offset() + start)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _assign_all(targets: list[memoryview], sources: list[memoryview]) -> None:
    deque(map(memoryview.__setitem__, targets, repeat(slice(None)), sources), 0)


def _nbytes(kind: Type) -> int:
    return size_of(kind) * kind.dtype.itemsize


class _Side:
    """What the inputs and the results of a form have in common."""

    def __init__(self, program: CompiledProgram, looped: bool, fixed: Tensors) -> None:
        self._device: Device = program.device
        self._ports, self._fixed = program.source.ports, fixed
        self._looped, self._types = looped, packing.types_of(program, looped)

    def _piece(self, name: str, address: int = 0, vector: torch.Tensor | None = None) -> _Piece:
        port = self._ports[name]
        size = math.prod(port.shape)
        return _Piece(name, size, port.is_per_step, port.dtype.itemsize, address, vector)

    def _host_pieces(self, pack: Pack, address: int) -> list[_Piece]:
        """The ports in a pack that starts at `address`."""
        offsets, itemsize = packing.offsets_in(pack, self._types).items(), pack.dtype.itemsize
        return [self._piece(x, address + at * itemsize) for x, at in offsets if x in self._ports]

    def _staying(self, pieces: list[_Piece]) -> tuple[list[memoryview], list[memoryview]]:
        """The caller's memory and ours, for those pieces on the host whose tensors are fixed."""
        spans = self._spans([x for x in pieces if x.name in self._fixed], self._fixed, 0, 1)
        return [_memory(x, n) for x, _, n in spans], [_memory(x, n) for _, x, n in spans]

    def _pack_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Each pack is a transfer on a GPU, so there all dtypes of one size share one."""
        return _BITS[dtype.itemsize] if self._device.takes_tensors else dtype

    def _by_address(self, tensor: torch.Tensor) -> bool:
        """Whether it is copied as the host's memory, and not by torch."""
        return not (self._device.takes_tensors and tensors.is_local(self._device, tensor))

    def _rows(self, piece: _Piece, given: Tensors, start: int, count: int) -> torch.Tensor:
        """The caller's side of a piece, for `count` steps from `start`."""
        tensor = given[piece.name] if piece.name in given else self._fixed[piece.name]
        if piece.is_per_step:
            return window(tensor, start * piece.size, count * piece.size)
        return window(tensor, 0, piece.size)

    def _spans(
        self, pieces: list[_Piece], given: Tensors, start: int, count: int
    ) -> list[tuple[int, int, int]]:
        """For each piece on the host: the caller's address, ours, and the bytes between them."""
        return [
            (given[name].data_ptr() + start * size * itemsize, address, count * size * itemsize)
            if is_per_step
            else (given[name].data_ptr(), address, size * itemsize)
            for name, size, is_per_step, itemsize, address, _ in pieces
        ]


class Inputs(_Side):
    """After `send`, `packs` and `cells` have a buffer for each argument."""

    def __init__(
        self, program: CompiledProgram, looped: bool, fixed: Tensors, given: Tensors
    ) -> None:
        super().__init__(program, looped, fixed)
        device, bound = self._device, {**fixed, **given}
        self.cells: dict[str, Cell] = {}
        self._large: list[_Piece] = []
        self._local: list[_Piece] = []
        self._padded: dict[str, tuple[torch.Tensor, Buffer]] = {}
        groups = {_BITS[4]: [STEPS_NAME]} if looped else {}
        for name in program.inputs:
            kind, tensor = self._types[name], bound[name]
            is_kept = name in fixed and tensors.can_alias(device, tensor)
            if self._by_address(tensor) and _nbytes(kind) <= (_TINY if is_kept else _MOST_STAGED):
                groups.setdefault(self._pack_dtype(kind.dtype), []).append(name)
            elif is_kept:
                self.cells[name] = cell_of(self._lasting(window(tensor, 0, size_of(kind)), kind))
            elif _nbytes(kind) <= _MOST_STAGED:
                vector, buffer = self._staging(kind)
                self.cells[name] = cell_of(buffer)
                self._local.append(self._piece(name, vector=vector))
            else:
                self.cells[name] = Cell()
                self._large.append(self._piece(name))
        self.layout = tuple(Pack(tuple(names), dtype, True) for dtype, names in groups.items())
        self._stage_packs()

    def _lasting(self, vector: torch.Tensor, kind: Type) -> Buffer:
        """A buffer that shows later writes to `vector`."""
        buffer = tensors.alias(self._device, vector.view(kind.shape))
        if buffer.unsafe_buffer_pointer() != vector.data_ptr():
            raise HotloopError("XLA copied a tensor it should share. This is a fault in hotloop.")
        return buffer

    def _staging(self, kind: Type) -> tuple[torch.Tensor, Buffer]:
        vector = torch.empty(size_of(kind), dtype=torch_dtype(kind.dtype), device=self._device.name)
        return vector, self._lasting(vector, kind)

    def _stage_packs(self) -> None:
        """Lay out the packs in one block of the host's, which has a twin on the device."""
        kinds = [packing.type_of(x, self._types) for x in self.layout]
        starts = [0, *accumulate(-(-_nbytes(x) // _ALIGNMENT) * _ALIGNMENT for x in kinds)]
        self._block = self._twin = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        if self._device.takes_tensors:
            self._twin = torch.zeros(starts[-1], dtype=torch.uint8, device=self._device.name)
        self._bytes: Array = self._block.numpy()
        self._sent = self._bytes.tobytes()
        self._steps = self._bytes[:4].view(np.int32)  # in a loop's block, their number comes first
        self.packs, pieces = [], []
        for pack, kind, start in zip(self.layout, kinds, starts, strict=False):
            part = self._twin[start : start + _nbytes(kind)].view(torch_dtype(kind.dtype))
            self.packs.append(cell_of(self._lasting(part, kind)))
            pieces += self._host_pieces(pack, self._block.data_ptr() + start)
        self._moving = [x for x in pieces if x.name not in self._fixed]
        self._theirs, self._ours = self._staying(pieces)

    def send(self, given: Tensors, start: int, count: int, carried: Container[str]) -> None:
        """Set the values for `count` steps from `start`. XLA keeps `carried` states after 0."""
        _assign_all(self._ours, self._theirs)
        for theirs, ours, size in self._spans(self._moving, given, start, count):
            ctypes.memmove(ours, theirs, size)
        if self._looped:
            self._steps[0] = count
        if self._twin is not self._block and (content := self._bytes.tobytes()) != self._sent:
            self._sent = b""
            self._twin.copy_(self._block)
            self._sent = content
        if self._local:
            sources = [self._rows(x, given, start, count) for x in self._local]
            torch._foreach_copy_(_cut([x.vector for x in self._local], sources), sources)
        for piece in self._large:
            if not start or (self._ports[piece.name].role != "hyper" and piece.name not in carried):
                self.cells[piece.name].buffer = self._buffer(piece, given, start, count)
        # A lasting buffer carries no event, so XLA wouldn't wait for torch's writes to it.
        tensors.synchronize(self._device)

    def _buffer(self, piece: _Piece, given: Tensors, start: int, count: int) -> Buffer:
        """A large input on the device. The loop never reads the rows after its `count` steps."""
        device, kind = self._device, self._types[piece.name]
        rows = self._rows(piece, given, start, count)
        if not piece.is_per_step:
            return tensors.alias(device, rows.to(device.name).view(kind.shape))
        room = rows.untyped_storage().nbytes() - rows.storage_offset() * piece.itemsize
        if room >= _nbytes(kind) and tensors.can_alias(device, rows):
            return tensors.alias(device, window(rows, 0, size_of(kind)).view(kind.shape))
        if piece.name not in self._padded:
            self._padded[piece.name] = self._staging(kind)
        vector, buffer = self._padded[piece.name]
        vector[: len(rows)] = rows
        return buffer

    def release(self) -> None:
        """Let go of the caller's large tensors."""
        for piece in self._large:
            self.cells[piece.name].buffer = None
        if self._large:
            self._device.jax.collect_garbage()  # jaxlib releases aliased arrays only then


def _cut(ours: Iterable[torch.Tensor | None], theirs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Our vectors, without the rows of the steps that aren't taken."""
    pairs = zip(ours, theirs, strict=True)
    return [a if a.shape == b.shape else a[: b.shape[0]] for a, b in pairs if a is not None]


class Results(_Side):
    """An execution leaves its results in `cells`, and `deliver` copies them to the caller."""

    def __init__(
        self, program: CompiledProgram, looped: bool, fixed: Tensors, given: Tensors
    ) -> None:
        super().__init__(program, looped, fixed)
        bound, apart = {**fixed, **given}, []
        groups = {(_BITS[4], True): [STATUS_NAME]}
        for name in program.results:
            dtype, for_host = self._types[name].dtype, self._by_address(bound[name])
            if _nbytes(self._types[name]) > _MOST_PACKED:
                apart.append(name)
            else:
                key = self._pack_dtype(dtype) if for_host else dtype, for_host
                groups.setdefault(key, []).append(name)
        self.layout = packs = tuple(Pack(tuple(names), *key) for key, names in groups.items())
        self._kinds = [packing.type_of(x, self._types) for x in packs]
        self.packs = [cell_of(self._device.put(np.zeros(*x[:2]))) for x in self._kinds]
        self.apart = {name: Cell() for name in apart}
        self.cells = [*self.packs, *self.apart.values()]
        self._windows = {x: window(t, 0, t.numel()) for x, t in fixed.items() if x in self._ports}
        triples = list(zip(packs, self.packs, self._kinds, strict=True))
        self._for_host = [x for x in triples if x[0].for_host]
        self._for_device = [x for x in triples if not x[0].for_host]
        self._overlays: dict[Cell, tuple[int, list[_Piece]]] = {}
        # A GPU's packs are first copied to these arrays. The CPU's are read where they are.
        self._landings = [np.zeros(*x[2][:2]) for x in self._for_host if self._device.takes_tensors]
        self._addresses: list[int] = []

    def status(self) -> list[int]:
        """Wait for the execution. Return the steps that it did, and the failed check's number."""
        if self._landings:
            for landing, (_, cell, kind) in zip(self._landings, self._for_host, strict=True):
                landing[:] = self._device.peek(cell.buffer, kind)
            addresses = list(map(address_of, self._landings))
        else:
            self._device.wait(self.packs[0].buffer)
            addresses = [cell.buffer.unsafe_buffer_pointer() for cell in self.packs]
        if addresses != self._addresses:  # being donated, the packs seldom move
            self._addresses, pieces = [], []
            for (pack, _, _), address in zip(self._for_host, addresses, strict=True):
                pieces += self._host_pieces(pack, address)
            self._moving = [x for x in pieces if x.name not in self._fixed]
            self._theirs, self._ours = self._staying(pieces)
            self._status, self._addresses = _memory(addresses[0], 8).cast("i"), addresses
        return self._status.tolist()

    def deliver(self, given: Tensors, start: int, count: int) -> None:
        """After `status`, copy out all but what `finish` does. It is safe to repeat."""
        _assign_all(self._theirs, self._ours)
        deque(starmap(ctypes.memmove, self._spans(self._moving, given, start, count)), 0)
        for pack, cell, kind in self._for_device:
            self._copy(self._overlay(pack, cell, kind), given, start, count)
        if self.apart:
            self._copy_apart(True, given, start, count)
        tensors.synchronize(self._device)

    def finish(self, given: Tensors) -> None:
        """Copy out the large states and final outputs, which only the last execution need do."""
        if self.apart:
            self._copy_apart(False, given, 0, 1)

    def _overlay(self, pack: Pack, cell: Cell, kind: Type) -> list[_Piece]:
        """The pieces of a pack on the device. Being donated, it seldom moves."""
        address = cell.buffer.unsafe_buffer_pointer()
        if self._overlays.get(cell, (None,))[0] != address:
            whole = tensors.overlay(self._device, address, _nbytes(kind), torch_dtype(kind.dtype))
            pieces = [
                self._piece(name, vector=whole[at : at + size_of(self._types[name])])
                for name, at in packing.offsets_in(pack, self._types).items()
            ]
            self._overlays[cell] = address, pieces
        return self._overlays[cell][1]

    def _copy(self, pieces: list[_Piece], given: Tensors, start: int, count: int) -> None:
        kept = self._windows
        targets = [
            kept[x.name] if x.name in kept else self._rows(x, given, start, count) for x in pieces
        ]
        torch._foreach_copy_(targets, _cut([x.vector for x in pieces], targets))

    def _copy_apart(self, per_step: bool, given: Tensors, start: int, count: int) -> None:
        pieces = [
            self._piece(name, vector=tensors.view(self._device, cell.buffer).view(-1))
            for name, cell in self.apart.items()
            if self._ports[name].is_per_step == per_step and cell.buffer is not None
        ]
        if pieces:
            self._copy(pieces, given, start, count)
            tensors.synchronize(self._device)

    def release(self) -> None:
        for cell in self.apart.values():
            cell.buffer = None
