"""Indices that move: `x[i]` and `x[i : i + n]`, where `i` is a tensor or a changing number.

Eager torch gives a view, but a program's views can't move. So the step gets a copy of those rows,
and each write to it is passed on. Once the original has been written, the copy may not be used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from hotloop._fuse.memory import Original
from hotloop._fuse.numbers import Symbol, dtype_for, is_stand_in

if TYPE_CHECKING:
    from hotloop._fuse.recorder import Recorder

_INTEGERS = (torch.int32, torch.int64)
_WHOLE_NUMBERS = (int, np.int64)
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")


class Moving(NamedTuple):
    """An index, taken apart into the `positions` that move along `axis`, and the `rest`."""

    axis: int
    positions: torch.Tensor
    drops_axis: bool
    rest: tuple[Any, ...]

    @property
    def selection(self) -> Any:
        """The index that picks the positions, and keeps their axis."""
        return (*[slice(None)] * self.axis, self.positions)


def find(recorder: Recorder, target: torch.Tensor, index: Any) -> Moving | None:
    items = index if type(index) is tuple else (index,)
    if target.layout != torch.strided or not all(map(_is_simple, items)):
        return None
    takes_axis = [x is not None and x is not ... for x in items]
    if sum(takes_axis) > target.dim() or not target.numel():
        return None
    for at, item in enumerate(items):
        from_end = any(x is ... for x in items[:at])
        axis = target.dim() - sum(takes_axis[at:]) if from_end else sum(takes_axis[:at])
        if _moves(recorder, item):
            positions = _as_tensor(item).to(target.device, copy=True).view(1)
            return Moving(axis, positions, True, items[:at] + items[at + 1 :])
        if type(item) is slice and (span := _span(recorder, item, target, axis)) is not None:
            return Moving(axis, span, False, (*items[:at], slice(None), *items[at + 1 :]))
    return None


class Gaps:
    """Copies whose views would have had gaps.

    Of such a view, contiguous() or reshape() makes a new tensor, but of the copy they don't. So the
    copy may be changed in place only until something else is done with it.
    """

    def __init__(self) -> None:
        self.unused: dict[int, tuple[torch.Tensor, list[Original]]] = {}

    def note_use(self, name: str, arguments: list[Any]) -> None:
        in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        for argument in arguments[in_place:]:
            for original in self.unused.pop(id(argument), (None, ()))[1]:
                original.frozen = True


def read(recorder: Recorder, target: torch.Tensor, moving: Moving, gaps: Gaps) -> torch.Tensor:
    rows, with_gaps = target, []
    further: Moving | None = moving
    while further is not None:
        is_dense = rows.narrow(further.axis, 0, len(further.positions)).is_contiguous()
        (rows, original), rest = _copy(recorder, rows, further), further.rest
        with_gaps += [] if is_dense else [original]
        further = find(recorder, rows, rest)
    result = rows[rest]
    if with_gaps:
        gaps.unused[id(result)] = result, with_gaps
    return result


def assign(recorder: Recorder, target: torch.Tensor, moving: Moving, value: Any) -> None:
    value = as_value(value)
    if moving.axis == 0 and all(x is ... or _is_whole(x) for x in moving.rest):
        # Unlike a plain assignment, an indexed one neither converts its value nor lets it overlap.
        copied = value.to(target, copy=True) if isinstance(value, torch.Tensor) else value
        target[moving.positions] = copied
        return
    # Written back by an indexed assignment, which autograd follows.
    changed = target[moving.selection]
    rows = changed.squeeze(moving.axis) if moving.drops_axis else changed
    if (further := find(recorder, rows, moving.rest)) is not None:
        assign(recorder, rows, further, value)
    else:
        rows[moving.rest] = value
    target[moving.selection] = changed


def as_value(value: Any) -> Any:
    """What can be assigned in place of a number's stand-in."""
    return value._as_tensor(dtype_for(value._kind)) if is_stand_in(value) else value


def _copy(
    recorder: Recorder, target: torch.Tensor, moving: Moving
) -> tuple[torch.Tensor, Original]:
    axis, positions = moving.axis, moving.positions
    rows = target[moving.selection].contiguous()
    original = Original(target.detach(), [*[None] * axis, positions], rows.detach())
    with recorder.aside():
        recorder.memory.tie(original)
    return rows.squeeze(axis) if moving.drops_axis else rows, original


def _is_simple(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dtype in _INTEGERS
    if type(item) is list:
        return all(type(x) is int for x in item)
    return item is None or item is ... or type(item) is slice or item.__class__ in _WHOLE_NUMBERS


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item.start is item.stop is item.step is None


def _moves(recorder: Recorder, item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dim() == 0 and item.dtype in _INTEGERS and not recorder.may_read(item)
    return is_stand_in(item) and item._kind in _WHOLE_NUMBERS


def _as_tensor(item: Any) -> torch.Tensor:
    tensor: torch.Tensor = item._as_tensor(torch.int64) if is_stand_in(item) else item.long()
    return tensor


def _span(recorder: Recorder, item: slice, target: torch.Tensor, axis: int) -> torch.Tensor | None:
    """The positions of a slice whose ends both move. Its length must stay as it is now."""
    start, stop, size = item.start, item.stop, target.size(axis)
    if item.step is not None or not (_moves(recorder, start) and _moves(recorder, stop)):
        return None
    if {type(start), type(stop)} == {Symbol}:
        if not 0 <= start < stop <= size:
            return None
        length = int(stop - start)
    else:
        start, stop = _as_tensor(start), _as_tensor(stop)
        first, last = recorder.peek(start), recorder.peek(stop)
        if not (0 <= first < last <= size or -size <= first < last < 0):
            return None
        length = last - first
        inside = ((start >= 0) & (stop <= size)) | ((start >= -size) & (stop < 0))
        torch._assert_async(
            inside & (stop - start == length),
            f"A slice no longer has {length} of the {size} rows. For a shorter one, pass "
            "its ends as Python ints",
        )
    return torch.arange(length, device=target.device) + _as_tensor(start).to(target.device)
