"""Indices that change between steps: `x[i]` and `x[i : i + n]`, where `i` is a tensor or a proxy.

Eager torch gives a view, but the offset of a program's view is fixed. So the step gets a copy of
those rows, and the recorder repeats each write to the copy in the original. Once the original has
been written in another way, the copy is out of date, and using it is refused.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.memory import RowCopy
from hotloop._fuse.host.numbers import Symbol, dtype_for, is_proxy

_INTEGERS = (torch.int32, torch.int64)
_WHOLE_NUMBERS = (int, np.int64)
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")


class DynamicIndex(NamedTuple):
    """An index, taken apart into the changing `positions` along `axis`, and the `rest`."""

    axis: int
    positions: torch.Tensor
    drops_axis: bool
    rest: tuple[Any, ...]

    @property
    def selection(self) -> tuple[slice | torch.Tensor, ...]:
        """The index that picks the positions, and keeps their axis."""
        return (*[slice(None)] * self.axis, self.positions)


def find(recorder: Recorder, target: torch.Tensor, index: object) -> DynamicIndex | None:
    """Return the first dynamic part of `index`, if it has one."""
    items = index if type(index) is tuple else (index,)
    if target.layout != torch.strided or not all(map(_is_simple, items)):
        return None
    takes_axis = [x is not None and x is not ... for x in items]
    if sum(takes_axis) > target.dim() or not target.numel():
        return None
    for at, item in enumerate(items):
        from_end = any(x is ... for x in items[:at])
        axis = target.dim() - sum(takes_axis[at:]) if from_end else sum(takes_axis[:at])
        if _is_dynamic(recorder, item):
            positions = _as_tensor(item).to(target.device, copy=True).view(1)
            return DynamicIndex(axis, positions, True, items[:at] + items[at + 1 :])
        if type(item) is slice and (span := _span(recorder, item, target, axis)) is not None:
            return DynamicIndex(axis, span, False, (*items[:at], slice(None), *items[at + 1 :]))
    return None


class StridedCopies:
    """Tracks the copies that stand for a view that wouldn't be contiguous.

    `contiguous()` or `reshape()` makes a new tensor of such a view, but returns an alias of the
    copy, so a write to the result would wrongly reach the original. So the copy may be changed in
    place only until something else is done with it.
    """

    def __init__(self) -> None:
        self.unused: dict[int, tuple[torch.Tensor, list[RowCopy]]] = {}

    def note_use(self, name: str, arguments: list[object]) -> None:
        in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        for argument in arguments[in_place:]:
            for copy in self.unused.pop(id(argument), (None, ()))[1]:
                copy.frozen = True


def read(
    recorder: Recorder, target: torch.Tensor, dynamic: DynamicIndex, copies: StridedCopies
) -> torch.Tensor:
    rows, strided = target, []
    further: DynamicIndex | None = dynamic
    while further is not None:
        is_dense = rows.narrow(further.axis, 0, len(further.positions)).is_contiguous()
        (rows, copy), rest = _copy(recorder, rows, further), further.rest
        strided += [] if is_dense else [copy]
        further = find(recorder, rows, rest)
    result = rows[rest]
    if strided:
        copies.unused[id(result)] = result, strided
    return result


def assign(recorder: Recorder, target: torch.Tensor, dynamic: DynamicIndex, value: Any) -> None:
    value = as_value(value)
    if dynamic.axis == 0 and all(x is ... or _is_whole(x) for x in dynamic.rest):
        # Unlike a plain assignment, an indexed one neither converts its value nor lets it overlap.
        copied = value.to(target, copy=True) if isinstance(value, torch.Tensor) else value
        target[dynamic.positions] = copied
        return
    # Written back by an indexed assignment, which autograd follows.
    changed = target[dynamic.selection]
    rows = changed.squeeze(dynamic.axis) if dynamic.drops_axis else changed
    if (further := find(recorder, rows, dynamic.rest)) is not None:
        assign(recorder, rows, further, value)
    else:
        rows[dynamic.rest] = value
    target[dynamic.selection] = changed


def as_value(value: Any) -> Any:
    """Return `value` in a form that can be assigned to a tensor: a proxy becomes a tensor."""
    return value._as_tensor(dtype_for(value._kind)) if is_proxy(value) else value


def _copy(
    recorder: Recorder, target: torch.Tensor, dynamic: DynamicIndex
) -> tuple[torch.Tensor, RowCopy]:
    axis, positions = dynamic.axis, dynamic.positions
    rows = target[dynamic.selection].contiguous()
    copy = RowCopy(target.detach(), [*[None] * axis, positions], rows.detach())
    with recorder.unrecorded():
        recorder.memory.add_row_copy(copy)
    return rows.squeeze(axis) if dynamic.drops_axis else rows, copy


def _is_simple(item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dtype in _INTEGERS
    if type(item) is list:
        return all(type(x) is int for x in item)
    return item is None or item is ... or type(item) is slice or item.__class__ in _WHOLE_NUMBERS


def _is_whole(item: object) -> bool:
    return type(item) is slice and item.start is item.stop is item.step is None


def _is_dynamic(recorder: Recorder, item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dim() == 0 and item.dtype in _INTEGERS and not recorder.may_read(item)
    return is_proxy(item) and item._kind in _WHOLE_NUMBERS


def _as_tensor(item: Any) -> torch.Tensor:
    tensor: torch.Tensor = item._as_tensor(torch.int64) if is_proxy(item) else item.long()
    return tensor


def _span(recorder: Recorder, item: slice, target: torch.Tensor, axis: int) -> torch.Tensor | None:
    """Return the positions of a slice whose ends both change. Its length must stay the same."""
    start, stop, size = item.start, item.stop, target.size(axis)
    if item.step is not None or not (_is_dynamic(recorder, start) and _is_dynamic(recorder, stop)):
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
