"""What each storage holds, as a value of the graph.

A tensor is a window on a storage, so views, `.data` and in-place operations need no rules of their
own. The step really runs while it is recorded, and what it overwrites is put back afterwards.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from hotloop._fuse.graph import DTYPES, Graph, Sparse, Value
from hotloop._fuse.lowering import read_strided, write_strided
from hotloop._fuse.source import Place, RefusalError, here

Kind = Literal["made", "argument", "constant", "outside"]


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def memory_shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The tensor's sizes in memory order, if it covers its whole storage exactly once."""
    if tensor.numel() * tensor.element_size() != tensor.untyped_storage().nbytes():
        return None
    if tensor.is_contiguous():
        return tuple(tensor.shape)
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    permuted = [(tensor.size(axis), tensor.stride(axis)) for axis in order]
    sizes = tuple(size for size, _ in permuted)
    dense = all(n == 1 or step == math.prod(sizes[i + 1 :]) for i, (n, step) in enumerate(permuted))
    return sizes if dense else None


def _window(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


@dataclass(eq=False)
class Original:
    """`tensor[index]` has been copied to `rows`, where eager torch would have made a view."""

    tensor: torch.Tensor
    index: list[torch.Tensor | None]
    rows: torch.Tensor
    frozen: bool = False  # so that a write to `rows`, which might not be meant for it, is refused
    outdated: bool = False  # by a write to `tensor`
    is_passing_on: bool = False  # a write to `rows`, to `tensor`


class Block:
    """One storage. Holding it keeps its address from being used for another."""

    def __init__(self, tensor: torch.Tensor, kind: Kind) -> None:
        self.storage, self.kind = tensor.untyped_storage(), kind
        self.dtype, self.device, self.nbytes = tensor.dtype, tensor.device, self.storage.nbytes()
        self.shape = memory_shape(tensor)
        if self.shape is None:
            self.shape = (self.nbytes // tensor.element_size(),)
        self.value: Any = None
        self.windows: dict[tuple[Any, ...], Value] = {}
        self.port: str | None = None
        self.place: Place | None = None  # where it was first read
        self.written = False
        self.settled = False  # made from constants alone, so every step has these real values
        self.backup: torch.UntypedStorage | None = None
        self.copy: torch.Tensor | None = None  # a constant's first values
        self.original: Original | None = None
        self.taken: list[Block] = []  # those whose original lies in this one

    def tensor(self) -> torch.Tensor:
        """The whole storage in its port's shape."""
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(self.storage).view(self.shape or ())


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.blocks: dict[int, Block] = {}
        self.used: set[int] = set()  # ids of the tensors that operations were given
        self._ports = 0

    def knows(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self.blocks

    def is_settled(self, tensor: torch.Tensor) -> bool:
        if tensor.is_sparse or tensor._is_zerotensor():
            return False
        return self.knows(tensor) and self.block(tensor).settled

    def settle(self, tensor: torch.Tensor) -> None:
        if not tensor.is_sparse and not tensor._is_zerotensor() and self._is_made(tensor):
            self.block(tensor).settled = self.block(tensor).value is not None

    def block(self, tensor: torch.Tensor, kind: Kind = "outside") -> Block:
        key = storage_id(tensor)
        block = self.blocks.get(key)
        if block is None:
            block = self.blocks[key] = Block(tensor, kind)
        return block

    def tie(self, original: Original) -> None:
        block = self.block(original.rows)
        block.original = original
        self.block(original.tensor).taken.append(block)

    def declare(self, block: Block, role: Literal["hyper", "data"] = "hyper") -> None:
        assert block.shape is not None
        block.port, block.place = f"in.{self._ports}", here()
        self._ports += 1
        block.value = self.graph.input(block.port, role, block.shape, block.dtype)

    def constant(self, tensor: torch.Tensor) -> None:
        """A tensor made from Python numbers."""
        require_supported(tensor)
        block = self.block(tensor, "constant")
        block.copy, block.settled = block.tensor().clone(), True
        if block.copy.dim() == 0 and block.dtype != torch.bool:
            block.value = self.graph.number(block.copy.item(), block.dtype)
        else:
            block.value = self.graph.constant(block.copy.cpu())

    def read(self, tensor: torch.Tensor) -> Any:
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
            return self.graph.full(tuple(tensor.shape), 0, tensor.dtype)
        block, window = self._typed(tensor), _window(tensor)
        if block.copy is not None and not block.storage.resizable():
            now, before = block.tensor().nan_to_num(), block.copy.nan_to_num()
            if not torch.equal(now, before):
                raise _shares_with_numpy()
        if window not in block.windows:
            block.windows[window] = read_strided(self.whole(block), *window)
        return block.windows[window]

    def whole(self, block: Block) -> Any:
        if block.value is None:
            if block.kind == "made":
                raise RefusalError("reads the scratch output of an operation", "Don't use it.")
            self.declare(block)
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
        block.written, block.settled = True, False
        _outdate(block)
        self._store(block, tensor, value)

    def _store(self, block: Block, tensor: torch.Tensor, value: Any) -> None:
        if tuple(value.shape) == block.shape and tensor.is_contiguous():
            block.value = value
        else:
            assert block.shape is not None
            before = block.value
            if before is None:
                before = self.graph.full(block.shape, 0, block.dtype)
            block.value = write_strided(before, value, *_window(tensor)[1:])
        block.windows = {_window(tensor): value}

    def protect(self, tensor: torch.Tensor) -> None:
        """Keep what a real operation is about to overwrite."""
        if tensor.is_sparse:
            return
        block = self.block(tensor)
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
        if block.original is not None and block.original.outdated:
            raise RefusalError(
                "uses x[i], for an i that changes, after it has written to x",
                "Take x[i].clone() before the write, or index again after it.",
            )
        return block


def _outdate(block: Block) -> None:
    for each in block.taken:
        if each.original is not None and not each.original.is_passing_on:
            each.original.outdated = True
            _outdate(each)


def require_supported(tensor: torch.Tensor) -> None:
    if tensor.dtype not in DTYPES and tensor.numel():
        raise RefusalError(
            f"uses a tensor of {tensor.dtype}",
            "Use float32, float64, int32, int64 or bool: convert it outside the fused function, "
            "and turn autocast off.",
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
