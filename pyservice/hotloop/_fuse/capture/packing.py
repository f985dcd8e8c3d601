"""Packed sequences, whose lengths may change on every step.

The sizes of a real `PackedSequence`'s `data` and `batch_sizes` depend on the lengths, and a
program's sizes are fixed. So the step gets stand-ins, which hold the padded batch and its lengths.
They allow what torch's own recurrent layers and `pad_packed_sequence` do, and refuse the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence
from typing_extensions import Self

from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import caller

_SIZELESS = ("dtype", "device", "is_cuda", "is_cpu", "ndim", "dim", "is_floating_point")


class StandIn(Tensor):
    """A tensor with no memory, for part of the packed form of `padded`, in which time is first."""

    recorder: Recorder
    padded: Tensor
    lengths: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, recorder: Recorder, padded: Tensor, lengths: Tensor) -> Self:
        like, rest = (padded, padded.shape[2:]) if cls is PackedData else (lengths, ())
        self = Tensor._make_wrapper_subclass(cls, (1, *rest), dtype=like.dtype, device=like.device)
        self.recorder, self.padded, self.lengths = recorder, padded, lengths
        return self

    def __init__(self, *args: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise _misuse()


class PackedData(StandIn):
    pass


class PackedBatchSizes(StandIn):
    pass


def _misuse() -> RefusalError:
    return RefusalError(
        "uses a PackedSequence's data or batch_sizes, whose sizes depend on the lengths",
        "Pass it only to a recurrent layer or pad_packed_sequence, and mask the padded result.",
    )


def _refuse_foreign(recorder: Recorder) -> NoReturn:
    recorder.tracer.refuse(
        RefusalError(
            "uses a PackedSequence that pack_padded_sequence didn't make in this step",
            "Pass the padded batch and its lengths, and pack them inside the fused function.",
        )
    )


def unpacked(recorder: Recorder, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the padded batch and its lengths."""
    if not (isinstance(data, PackedData) and isinstance(batch_sizes, PackedBatchSizes)):
        _refuse_foreign(recorder)
    if data.lengths is not batch_sizes.lengths:
        _refuse_foreign(recorder)
    return data.padded, data.lengths


def mask_of(lengths: Tensor, padded: Tensor) -> Tensor:
    """Whether each element of `padded` is within its sequence, in a shape that broadcasts to it."""
    times = torch.arange(len(padded), device=padded.device).unsqueeze(1)
    return (times < lengths.to(padded.device)).view(*padded.shape[:2], *[1] * (padded.dim() - 2))


def pack(recorder: Recorder, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, ...]:
    """`torch._pack_padded_sequence`, with run-time checks of the lengths."""
    x = x.transpose(0, 1) if batch_first else x
    if not x.numel():
        raise RuntimeError("Cannot pack empty tensors.")
    if lengths.shape != (x.size(1),) or lengths.dtype != torch.int64 or not lengths.is_cpu:
        raise RuntimeError(f"lengths must be {x.size(1)} int64s on the CPU, one for each sequence")
    in_range = ((lengths > 0) & (lengths <= len(x))).all()
    torch._assert_async(in_range, f"The lengths to pack must be from 1 to {len(x)}")
    torch._assert_async(
        (lengths[:-1] >= lengths[1:]).all(),
        "The lengths to pack must be in decreasing order, unless enforce_sorted=False",
    )
    lengths = lengths.clone()
    # Padding may hold anything, and a NaN there would reach the weights' gradients.
    x = torch.where(mask_of(lengths, x), x, x.new_zeros(()))
    return PackedData(recorder, x, lengths), PackedBatchSizes(recorder, x, lengths)


def pad(
    recorder: Recorder, data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: int
) -> tuple[Tensor, ...]:
    """`torch._pad_packed_sequence`."""
    x, lengths = unpacked(recorder, data, sizes)
    if length < len(x):
        message = f"A packed sequence is longer than the total_length of {length}"
        torch._assert_async(lengths[0] <= length, message)
    x = torch.cat([x[:length], x.new_zeros((max(0, length - len(x)), *x.shape[1:]))])
    x = torch.where(mask_of(lengths, x), x, x.new_full((), value))
    return (x.transpose(0, 1).contiguous() if batch_first else x), lengths.clone()


def _longest(sizes: PackedBatchSizes) -> int:
    """The longest length. It is found by branches on tensors, unless it won't be a size."""
    frame, low, high = caller(), 1, len(sizes.padded)
    if frame.f_code is pad_packed_sequence.__code__:
        total = frame.f_locals["total_length"]
        if total is not None:
            return int(total)  # `pad` checks that it is enough
    middle = high  # a batch is mostly padded to its longest sequence
    while low < high:
        if sizes.recorder.decide(sizes.lengths[0] >= middle):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def use(recorder: Recorder, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of a call that is given a stand-in, or refuse it."""
    name, this = getattr(func, "__name__", ""), args[0] if args else None
    name = func.__self__.__name__ if name == "__get__" else name
    index = args[1] if len(args) == 2 and type(args[1]) is int else None
    if name in _SIZELESS:
        return func(*args, **kwargs)
    if isinstance(this, PackedData):
        if name == "size" and index is not None and index not in (0, -this.dim()):
            return func(*args)
        if name == "to" and not any(isinstance(x, StandIn) for x in args[1:]):
            return PackedData(recorder, this.padded.to(*args[1:], **kwargs), this.lengths)
    elif isinstance(this, PackedBatchSizes):
        if name == "__getitem__" and index == 0:
            return torch.tensor(len(this.lengths), device="cpu")
        if name == "__len__" or (name == "size" and index == 0):
            return _longest(this)
    return recorder.tracer.refuse(_misuse())
