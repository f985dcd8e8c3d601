"""How one form of a program reaches a caller's torch tensors. It is worked out once, and kept.

XLA reads a tensor in place if it stays at one address on the device. Other small inputs are copied
to *staging* tensors that do, those from the host in a single transfer. Small results come back in
packs (see `packing`). So a call on small tensors imports and exports nothing.
"""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch

from hotloop._arrays import Array, address_of, torch_dtype
from hotloop._errors import HotloopError
from hotloop._xla import packing, tensors
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Cell, Device, Type, cell_of
from hotloop._xla.packing import STATUS_NAME, Layout, Pack, size_of

Tensors = Mapping[str, torch.Tensor]
"""By port. Each is dense, and counts in the order of its memory, whatever its shape."""

# Above these many bytes, handing over a buffer costs less than one more copy does.
_MOST_STAGED, _MOST_PACKED = 2**16, 2**20
_ALIGNMENT = 256
_BITS = {1: np.dtype(bool), 4: np.dtype(np.int32), 8: np.dtype(np.int64)}
_STEPS = Type((), np.dtype(np.int32))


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


def _move_all(moves: Iterable[tuple[int, int, int]]) -> None:
    deque(starmap(ctypes.memmove, moves), 0)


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
    """`cells` has a buffer for each input after `send`. `fixed` tensors never move."""

    def __init__(
        self, program: CompiledProgram, looped: bool, fixed: Tensors, given: Tensors
    ) -> None:
        super().__init__(program, looped, fixed)
        device, bound = self._device, {**fixed, **given}
        self.cells = {name: Cell() for name in program.inputs}
        self._large: list[_Piece] = []
        self._local: list[_Piece] = []
        from_host = {STATUS_NAME: _STEPS} if looped else {}
        for name in program.inputs:
            kind, tensor = self._types[name], bound[name]
            if name in fixed and tensors.can_alias(device, tensor):
                self.cells[name] = self._lasting(window(tensor, 0, size_of(kind)), kind)
            elif _nbytes(kind) > _MOST_STAGED:
                self._large.append(self._piece(name))
            elif self._by_address(tensor):
                from_host[name] = kind
            else:
                vector = torch.empty(size_of(kind), dtype=tensor.dtype, device=device.name)
                self.cells[name] = self._lasting(vector, kind)
                self._local.append(self._piece(name, vector=vector))
        self._stage(from_host)

    def _lasting(self, vector: torch.Tensor, kind: Type) -> Cell:
        """A buffer that shows later writes to `vector`."""
        buffer = tensors.alias(self._device, vector.view(kind.shape))
        if buffer.unsafe_buffer_pointer() != vector.data_ptr():
            raise HotloopError("XLA copied a tensor that it should share. This is a fault.")
        return cell_of(buffer)

    def _stage(self, kinds: dict[str, Type]) -> None:
        """Lay out the host's small inputs in one block, which has a twin on the device."""
        offsets, end = {}, 0
        for name, kind in kinds.items():
            offsets[name], end = end, end + -(-_nbytes(kind) // _ALIGNMENT) * _ALIGNMENT
        self._block = self._twin = torch.zeros(end, dtype=torch.uint8, device="cpu")
        if self._device.takes_tensors:
            self._twin = torch.zeros(end, dtype=torch.uint8, device=self._device.name)
        self._bytes: Array = self._block.numpy()
        self._sent = self._bytes.tobytes()
        pieces = []
        for name, kind in kinds.items():
            part = self._twin[offsets[name] : offsets[name] + _nbytes(kind)]
            self.cells[name] = self._lasting(part.view(torch_dtype(kind.dtype)), kind)
            if name != STATUS_NAME:
                pieces.append(self._piece(name, self._block.data_ptr() + offsets[name]))
        self._steps = self._bytes[:4].view(np.int32)  # in a loop's block, their number comes first
        self._moving = [x for x in pieces if x.name not in self._fixed]
        self._staying = self._spans([x for x in pieces if x.name in self._fixed], self._fixed, 0, 1)

    def send(self, given: Tensors, start: int, count: int, skipped: Iterable[str] = ()) -> None:
        """Give the cells their values for `count` steps from `start`, but for the `skipped`."""
        spans = self._staying + self._spans(self._moving, given, start, count)
        _move_all([(ours, theirs, size) for theirs, ours, size in spans])
        if self._looped:
            self._steps[0] = count
        if self._twin is not self._block and (content := self._bytes.tobytes()) != self._sent:
            self._sent = b""
            self._twin.copy_(self._block)
            self._sent = content
        if self._local:
            sources = [self._rows(x, given, start, count) for x in self._local]
            _copy_all([x.vector for x in self._local], sources)
        for piece in self._large:
            if not start or (self._ports[piece.name].role != "hyper" and piece.name not in skipped):
                tensor = self._whole(piece, given, start, count)
                self.cells[piece.name].buffer = tensors.alias(self._device, tensor)
        # A lasting buffer carries no event, so XLA wouldn't wait for torch's writes to it.
        tensors.synchronize(self._device)

    def _whole(self, piece: _Piece, given: Tensors, start: int, count: int) -> torch.Tensor:
        """A large input on the device. The loop never reads the rows after its `count` steps."""
        kind, rows = self._types[piece.name], self._rows(piece, given, start, count)
        if tensors.can_alias(self._device, rows):
            tensor = given.get(piece.name, rows)
            if tensor.numel() - start * piece.size * piece.is_per_step >= size_of(kind):
                return window(rows, 0, size_of(kind)).view(kind.shape)
        whole = torch.empty(size_of(kind), dtype=rows.dtype, device=self._device.name)
        whole[: len(rows)] = rows
        return whole.view(kind.shape)

    def release(self) -> None:
        """Let go of the caller's large tensors."""
        for piece in self._large:
            self.cells[piece.name].buffer = None
        if self._large:
            self._device.jax.collect_garbage()  # jaxlib releases aliased arrays only then


def _copy_all(ours: list[torch.Tensor | None], theirs: list[torch.Tensor]) -> None:
    torch._foreach_copy_(_cut(ours, theirs), theirs)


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
                key = _BITS[dtype.itemsize] if for_host else dtype, for_host
                groups.setdefault(key, []).append(name)
        packs = tuple(Pack(tuple(names), *key) for key, names in groups.items())
        carried = tuple(x for x in apart if looped and self._ports[x].role == "state")
        self.layout = Layout(looped, packs, tuple(apart), carried)
        self._kinds = [packing.type_of(x, self._types) for x in packs]
        self.packs = [cell_of(self._device.put(np.zeros(*x[:2]))) for x in self._kinds]
        self.apart = {name: Cell() for name in apart}
        self.cells = [*self.packs, *self.apart.values()]
        self._overlays: dict[Cell, tuple[int, list[_Piece]]] = {}

        # The host's packs are copied to arrays that stay, so most addresses are known ahead.
        self._landings, pieces = [], []
        for pack, cell, kind in zip(packs, self.packs, self._kinds, strict=True):
            if pack.for_host:
                self._landings.append((landing := np.zeros(*kind[:2]), cell, kind))
                base, itemsize = address_of(landing), kind.dtype.itemsize
                pieces += [self._piece(x, base + at * itemsize) for x, at in self._offsets(pack)]
        self._moving = [x for x in pieces if x.name not in fixed]
        self._staying = self._spans([x for x in pieces if x.name in fixed], fixed, 0, 1)
        self._windows = {x: window(t, 0, t.numel()) for x, t in fixed.items() if x in self._ports}

    def _offsets(self, pack: Pack) -> list[tuple[str, int]]:
        offsets, at = [], 0
        for name in pack.names:
            offsets += [(name, at)] * (name != STATUS_NAME)
            at += size_of(self._types[name])
        return offsets

    def status(self) -> tuple[int, int]:
        """Wait for the execution. Return the steps that it did, and the failed check's number."""
        for landing, cell, kind in self._landings:
            landing[:] = self._device.peek(cell.buffer, kind)
        done, failed = self._landings[0][0][:2].tolist()
        return done, failed

    def deliver(self, given: Tensors, start: int, count: int) -> None:
        """After `status`, copy out all but what `finish` does. It is safe to repeat."""
        _move_all(self._staying + self._spans(self._moving, given, start, count))
        if len(self._landings) < len(self.packs):
            for pack, cell, kind in zip(self.layout.packs, self.packs, self._kinds, strict=True):
                if not pack.for_host:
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
                for name, at in self._offsets(pack)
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
