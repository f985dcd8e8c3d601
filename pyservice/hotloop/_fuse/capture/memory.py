"""Keeps the graph's value for each storage that a step uses.

A tensor is a strided window on a storage. Reading one takes that window of the storage's current
value, and writing one replaces it. So views, aliases, `.data` and in-place operations need no rules
of their own. The step really runs while it is recorded, so what it overwrites is backed up too.

Programs have no type for bytes, so a uint8 tensor's value is an int32, wrapped at each write.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from hotloop._fuse.graph import DTYPES, Graph, Sparse, Value, ops
from hotloop._fuse.lowering import read_strided, scatter_through, write_strided
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place, here

# Made by an operation of the step, an argument's copy, made from Python numbers, or there before.
Kind = Literal["made", "argument", "constant", "outside"]
Window = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset


def held_as(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a program holds values of `dtype`."""
    return torch.int32 if dtype == torch.uint8 else dtype


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def memory_shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the tensor's sizes in memory order, if it covers its whole storage exactly once."""
    if tensor.numel() * tensor.element_size() != tensor.untyped_storage().nbytes():
        return None
    if tensor.is_contiguous():
        return tuple(tensor.shape)
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    permuted = [(tensor.size(axis), tensor.stride(axis)) for axis in order]
    sizes = tuple(size for size, _ in permuted)
    dense = all(n == 1 or step == math.prod(sizes[i + 1 :]) for i, (n, step) in enumerate(permuted))
    return sizes if dense else None


def _window(tensor: torch.Tensor) -> Window:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


@dataclass(eq=False)
class RowCopy:
    """`tensor[index]` has been copied to `rows`, where eager torch would have made a view."""

    tensor: torch.Tensor
    index: list[torch.Tensor | None]
    rows: torch.Tensor
    frozen: bool = False  # eager might have copied it too by now, so a write to it is refused
    outdated: bool = False  # `tensor` has been written since
    is_passing_on: bool = False  # a write to `rows` is being repeated in `tensor`


class Block:
    """One storage and its value. It keeps the storage alive, so that no other gets its address."""

    def __init__(self, tensor: torch.Tensor, kind: Kind) -> None:
        self.storage, self.kind = tensor.untyped_storage(), kind
        self.dtype, self.device, self.nbytes = tensor.dtype, tensor.device, self.storage.nbytes()
        self.shape = memory_shape(tensor)
        if self.shape is None:
            self.shape = (self.nbytes // tensor.element_size(),)
        self.value: Value | None = None
        self.words: Value | None = None  # its value as the port holds it, if it `is_packed`
        self.windows: dict[Window, Value] = {}
        self.port: str | None = None
        self.place: Place | None = None  # where it was first read
        self.written = False
        self.is_work = kind == "argument"  # whether it comes from a batch, a parameter or state
        self.is_constant = False  # made from constants alone, so every step has these real values
        self.backup: torch.UntypedStorage | None = None
        self.initial: torch.Tensor | None = None  # a constant's first values
        self.copy_of: RowCopy | None = None  # if it holds rows of another tensor
        self.row_copies: list[Block] = []  # the blocks that hold rows of this one

    @property
    def is_packed(self) -> bool:
        """Whether it holds bytes that the program uses in place, four to a word."""
        return self.dtype == torch.uint8 and self.kind == "outside"

    def tensor(self) -> torch.Tensor:
        """Return the whole storage as a tensor of its port's shape."""
        if self.is_packed:
            # The last word may end past the storage, but being aligned, not past its page.
            size = -(-self.nbytes // 4) * 4
            address = self.storage.data_ptr()
            padded = torch._C._construct_storage_from_data_pointer(address, self.device, size)
            return torch.empty(0, dtype=torch.int32, device=self.device).set_(padded)
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(self.storage).view(self.shape or ())


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.blocks: dict[int, Block] = {}
        self.used: set[int] = set()  # ids of the tensors that operations were given
        self.writes = 0  # to storages from before the step
        self._ports = 0

    def knows(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self.blocks

    def is_constant(self, tensor: torch.Tensor) -> bool:
        if tensor.is_sparse or tensor._is_zerotensor():
            return False
        return self.knows(tensor) and self.block(tensor).is_constant

    def mark_constant(self, tensor: torch.Tensor) -> None:
        if not tensor.is_sparse and not tensor._is_zerotensor() and self._is_made(tensor):
            self.block(tensor).is_constant = self.block(tensor).value is not None

    def block(self, tensor: torch.Tensor, kind: Kind = "outside") -> Block:
        key = storage_id(tensor)
        block = self.blocks.get(key)
        if block is None:
            block = self.blocks[key] = Block(tensor, kind)
        return block

    def add_row_copy(self, copy: RowCopy) -> None:
        block = self.block(copy.rows)
        block.copy_of = copy
        self.block(copy.tensor).row_copies.append(block)

    def declare(self, block: Block, role: Literal["hyper", "data"] = "hyper") -> Value:
        """Make the storage an input of the graph."""
        assert block.shape is not None
        block.port, block.place = f"in.{self._ports}", here()
        self._ports += 1
        if not block.is_packed:
            block.value = self.graph.input(block.port, role, block.shape, held_as(block.dtype))
        elif block.storage.data_ptr() % 4:
            raise RefusalError("uses bytes at an address that isn't aligned", "Use a clone().")
        else:
            block.words = self.graph.input(block.port, role, block.tensor().shape, torch.int32)
            block.value = ops.unpack(block.words, block.shape)
        return block.value

    def argument(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of a tensor that each step is given anew, as an input of the graph."""
        require_supported(tensor)
        if tensor.is_sparse:
            raise RefusalError("is given a sparse tensor", "Pass it .to_dense().")
        copy = tensor.clone(memory_format=torch.contiguous_format)
        if type(tensor) is not torch.Tensor:
            copy = copy.as_subclass(type(tensor))
            vars(copy).update(vars(tensor))
        self.declare(self.block(copy, "argument"), "data")
        return copy

    def is_work(self, tensor: torch.Tensor) -> bool:
        """Whether an operation on it belongs in the program, and can't be left to a host call."""
        if tensor.requires_grad or tensor.is_sparse or isinstance(tensor, torch.nn.Parameter):
            return True
        block = None if tensor._is_zerotensor() else self.block(tensor)
        return block is not None and (block.is_work or (block.written and block.kind == "outside"))

    def constant(self, tensor: torch.Tensor) -> None:
        """Enter a tensor that the step made from Python numbers."""
        require_supported(tensor)
        block = self.block(tensor, "constant")
        block.initial, block.is_constant = block.tensor().clone(), True
        if block.initial.dim() == 0 and block.dtype != torch.bool:
            block.value = self.graph.number(block.initial.item(), held_as(block.dtype))
        else:
            block.value = self.graph.constant(block.initial.to("cpu", held_as(block.dtype)))

    def read(self, tensor: torch.Tensor) -> Any:
        """Return the tensor's current value: a `Value`, or a `Sparse` for a sparse tensor."""
        require_supported(tensor)
        if tensor.is_sparse:
            if tensor.sparse_dim() != 1 or not self._is_made(tensor._values()):
                raise RefusalError(
                    "uses a sparse tensor from before the step, whose size may differ each time",
                    "If it is a gradient, call zero_grad(set_to_none=True) before backward(). "
                    "Otherwise make it dense outside the step, with to_dense().",
                )
            ids, rows = self.read(tensor._indices()[0]), self.read(tensor._values())
            return Sparse(tuple(tensor.shape), ids, rows)
        if tensor.numel() == 0 or tensor._is_zerotensor():
            return self.graph.full(tuple(tensor.shape), 0, held_as(tensor.dtype))
        block, window = self._typed(tensor), _window(tensor)
        if block.initial is not None and not block.storage.resizable():
            now, before = block.tensor().nan_to_num(), block.initial.nan_to_num()
            if not torch.equal(now, before):
                raise _shares_with_numpy()
        if window not in block.windows:
            block.windows[window] = read_strided(self.whole(block), *window)
        return block.windows[window]

    def whole(self, block: Block) -> Value:
        """Return a storage's value. One from before the step becomes an input when first read."""
        if block.value is None:
            if block.kind == "made":
                raise RefusalError("reads the scratch output of an operation", "Don't use it.")
            return self.declare(block)
        return block.value

    def define(self, tensor: torch.Tensor, value: Any) -> None:
        """Give a new tensor its value. One that is a view of a known storage has it already."""
        if tensor.is_sparse:
            self.define(tensor._indices()[0], value.ids)
            self.define(tensor._values(), value.rows)
        elif not tensor._is_zerotensor() and not self.knows(tensor):
            block = self.block(tensor, "made")
            if tuple(value.shape) != tensor.shape:  # only the operation's own backward reads it
                block.windows[_window(tensor)] = value
            elif tensor.numel():
                self._store(block, tensor, value)

    def write(self, tensor: torch.Tensor, value: Any) -> None:
        if tensor.is_sparse:
            self.define(tensor, value)
            return
        if tensor.numel() == 0:
            return
        block = self._typed(tensor)
        if block.storage.nbytes() != block.nbytes:
            if block.kind in ("outside", "argument") or memory_shape(tensor) is None:
                raise RefusalError("resizes a tensor", "Give out= a tensor of the result's shape.")
            block = self.blocks[storage_id(tensor)] = Block(tensor, "made")
        if block.kind != "made":
            self.whole(block)
        block.written, block.is_constant = True, False
        self.writes += block.kind == "outside"
        _outdate(block)
        self._store(block, tensor, value)
        if block.words is not None:
            block.words = ops.pack(self.whole(block), block.words)
            block.value, block.windows = ops.unpack(block.words, block.shape or ()), {}

    def _store(self, block: Block, tensor: torch.Tensor, value: Value) -> None:
        if block.dtype == torch.uint8:
            value = value.to(torch.int32) if block.is_packed else value.to(torch.int32) & 255
        if block.value is not None:
            scattered = scatter_through(block.value, value, *_window(tensor)[1:])
            if scattered is not None:
                block.value, block.windows = scattered, {}
                return
        if tuple(value.shape) == block.shape and tensor.is_contiguous():
            block.value = value
        else:
            assert block.shape is not None
            before = block.value
            if before is None:
                before = self.graph.full(block.shape, 0, held_as(block.dtype))
            block.value = write_strided(before, value, *_window(tensor)[1:])
        block.windows = {_window(tensor): value}

    def back_up(self, tensor: torch.Tensor) -> None:
        """Copy a storage that a real operation is about to write, for `restore`."""
        if tensor.is_sparse:
            return
        block = self.block(tensor)
        # The rest of the last word is written too, and only torch's own allocations leave it free.
        if block.is_packed and block.nbytes % 4 and not block.storage.resizable():
            raise RefusalError(
                "writes to uint8 memory that NumPy shares, and whose size isn't a multiple of 4",
                "Use a clone().",
            )
        if block.kind == "constant" and not block.storage.resizable():
            raise _shares_with_numpy()
        if block.kind == "outside" and block.backup is None:
            block.backup = block.storage.clone()  # type: ignore[no-untyped-call]

    def restore(self) -> None:
        for block in self.blocks.values():
            if block.backup is not None:
                if block.storage.nbytes() != block.nbytes:
                    block.storage.resize_(block.nbytes)
                block.storage.copy_(block.backup)
                block.backup = None

    def _is_made(self, tensor: torch.Tensor) -> bool:
        return self.knows(tensor) and self.block(tensor).kind == "made"

    def _typed(self, tensor: torch.Tensor) -> Block:
        block = self.block(tensor)
        if block.dtype != tensor.dtype:
            raise RefusalError(
                f"views {block.dtype} memory as {tensor.dtype}", "Convert with .to(dtype) instead."
            )
        if block.copy_of is not None and block.copy_of.outdated:
            raise RefusalError(
                "uses x[i], for an i that changes, after it has written to x",
                "Take x[i].clone() before the write, or index again after it.",
            )
        return block


def _outdate(block: Block) -> None:
    for each in block.row_copies:
        if each.copy_of is not None and not each.copy_of.is_passing_on:
            each.copy_of.outdated = True
            _outdate(each)


def require_supported(tensor: torch.Tensor) -> None:
    if held_as(tensor.dtype) not in DTYPES and tensor.numel():
        raise RefusalError(
            f"uses a tensor of {tensor.dtype}",
            "Use float32, float64, int32, int64, uint8 or bool: convert it outside the fused "
            "function, and turn autocast off.",
        )
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    odd = tensor.layout not in (torch.strided, torch.sparse_coo) or tensor.is_nested
    if wrapped or odd or tensor.is_neg() or tensor.device.type not in ("cpu", "cuda"):
        raise RefusalError(
            f"uses a {type(tensor).__name__} with layout {tensor.layout} on {tensor.device}",
            "Use ordinary dense tensors on the CPU or on CUDA.",
        )


def _shares_with_numpy() -> RefusalError:
    return RefusalError(
        "changes memory that a tensor shares with a NumPy array",
        "Call torch.from_numpy once, outside the fused function, and use only the tensor inside.",
    )
