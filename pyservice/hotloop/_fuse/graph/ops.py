"""The primitives that move, reduce and index. Axes count from 0, and are never negative.

The engine has no empty arrays, so each primitive whose result has elements though an argument has
none works that result out here.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from ._attributes import Axes, Window
from ._value import Shape, Term, Value, apply, joint_shape, where

__all__ = ["Term", "apply", "joint_shape", "where"]


def replaced(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of its size along `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    return x.graph.node("broadcast", (x.args[0] if x.op == "broadcast" else x,), shape, x.dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if (literal := x.literal) is not None:
        return x.graph.full(shape, literal, x.dtype)
    source = x.args[0] if x.op == "reshape" else x
    return source if source.shape == shape else x.graph.node("reshape", (source,), shape, x.dtype)


def flatten(x: Value) -> Value:
    return reshape(x, (x.size,))


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def permute(x: Value, order: Sequence[int]) -> Value:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved) or x.literal is not None:
        return reshape(x, shape)
    if x.op == "permute":
        return permute(x.args[0], [x.attrs[axis] for axis in order])
    return x.graph.node("permute", (x,), shape, x.dtype, Axes(order))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def move(x: Value, source: int, target: int) -> Value:
    """`x`, with the axis `source` moved to position `target`."""
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return permute(x, order)


def transposed(x: Value) -> Value:
    """`x`, with its last two axes swapped."""
    return move(x, x.ndim - 1, x.ndim - 2)


def window(x: Value, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Value:
    """The part of `x` that has `shape`, from `starts` on by `steps`, which may be negative."""
    shape = tuple(shape)
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    if (literal := x.literal) is not None:
        return x.graph.full(shape, literal, x.dtype)
    return x.graph.node("slice", (x,), shape, x.dtype, Window(tuple(starts), tuple(steps)))


def narrow(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    """`count` elements of `x` along `axis`, from `start` on."""
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return window(x, starts, steps, replaced(x.shape, axis, count))


def pad(x: Value, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Value:
    """Zeros of `shape`, with `x` in a window."""
    if x.shape == tuple(shape):
        return x
    if x.size == 0:
        return x.graph.full(shape, 0, x.dtype)
    return x.graph.node("pad", (x,), tuple(shape), x.dtype, Window(tuple(starts), tuple(steps)))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first, kept = parts[0], tuple(part for part in parts if part.size)
    if len(kept) == 1:
        return kept[0]
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.graph.node("concatenate", kept, shape, first.dtype, Axes([axis]))


def positions(like: Value, shape: Sequence[int], axis: int) -> Value:
    """Each element's index along `axis`, in a shape that broadcasts to `shape`."""
    return reshape(like.graph.iota(shape[axis]), (shape[axis], *(1,) * (len(shape) - axis - 1)))


def reduce(op: str, x: Value, axes: Iterable[int]) -> Value:
    """`sum`, `prod`, `maximum` or `minimum` along `axes`, which keep size 1."""
    along = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    shape = tuple(1 if axis in along else n for axis, n in enumerate(x.shape))
    if not along:
        return x
    if x.size == 0:
        return x.graph.full(shape, op in ("prod", "minimum"), x.dtype)
    if x.dtype == torch.bool:
        return reduce(op, x.to(torch.int32), along).ne(0)
    return x.graph.node(op, (x,), shape, x.dtype, Axes(along))


def softmax(x: Value, axis: int, *, log: bool = False) -> Value:
    """Softmax along `axis`, or its logarithm. A single number counts as a vector of one."""
    vectors = x if x.ndim else reshape(x, (1,))
    op = "log_softmax" if log else "softmax"
    return reshape(x.graph.node(op, (vectors,), vectors.shape, x.dtype, Axes([axis])), x.shape)


def matmul(a: Value, b: Value) -> Value:
    """Two matrices, or two batches of them."""
    shape = (*a.shape[:-1], b.shape[-1])
    if a.shape[-1] == 0:
        return a.graph.full(shape, 0, a.dtype)
    if not a.is_float:
        products = unsqueeze(a, a.ndim) * unsqueeze(b, b.ndim - 2)
        return reshape(reduce("sum", products, [a.ndim - 1]), shape)
    return a.graph.node("matmul", (b, a), shape, a.dtype)


def _in_space(x: Value) -> Value:
    """`x`, whose first three axes are not those of space, with three that are."""
    return reshape(x, (*x.shape[:3], *(1,) * (6 - x.ndim), *x.shape[3:]))


def convolution(x: Value, weight: Value, windows: Sequence[Sequence[int]]) -> Value:
    """`[images, groups, inputs, ...]` with `[groups, outputs, inputs, ...]`, along 1 to 3 axes.

    Each axis has a window: the result's size, the stride, the dilation, the padding in front, and
    the spacing of the image's pixels.
    """
    shape = (*x.shape[:2], weight.shape[1], *(window[0] for window in windows))
    if x.size == 0 or weight.size == 0:
        return x.graph.full(shape, 0, x.dtype)
    if not x.is_float:
        return convolution(x.to(torch.float64), weight.to(torch.float64), windows).to(x.dtype)
    padded = [(1, 1, 1, 0, 1)] * (3 - len(windows)) + list(windows)
    attrs = tuple(n for window in reversed(padded) for n in window)
    wide = (*shape[:3], *(window[0] for window in padded))
    args = _in_space(x), _in_space(weight)
    return reshape(x.graph.node("convolution", args, wide, x.dtype, attrs), shape)


def window_maximum(planes: Value, windows: Sequence[Sequence[int]]) -> tuple[Value, Value]:
    """The largest float in each window of each row, and its position in all of `planes`.

    Each axis of a row's image has a window: the sizes of the image, the window and the result, the
    stride, the dilation, and the padding in front.
    """
    graph, shape = planes.graph, (planes.shape[0], math.prod(window[2] for window in windows))
    like = graph.full(shape, 0, planes.dtype), graph.full(shape, 0, torch.int64)
    padded = [(1, 1, 1, 1, 1, 0)] * (3 - len(windows)) + list(windows)
    attrs = tuple(n for window in reversed(padded) for n in window)
    values, positions = graph.results("window_maximum", (planes,), like, attrs)
    return values, positions


def _as_rows(x: Value, count: int) -> Value:
    return reshape(x, (count, x.size // count))


def unpack(words: Value, shape: Sequence[int]) -> Value:
    """Read a vector of int32 as bytes, each in an int32. The last word may be partial."""
    parts = [unsqueeze(_byte(words, 8 * i), 1) for i in range(4)]
    flat = narrow(flatten(concatenate(parts, 1)), 0, 0, math.prod(shape))
    words.graph.packed[flat.args[0] if flat.op == "reshape" else flat] = words
    return reshape(flat, shape)


def pack(x: Value, words: Value) -> Value:
    """The inverse of `unpack`, from the low byte of each element. `words` gives any last bytes."""
    size, whole = x.size, x.args[0] if x.op == "reshape" else x
    if whole in x.graph.packed:
        return x.graph.packed[whole]
    if whole.op == "scatter" and whole.shape[1] % 4 == 0:  # only these rows need be touched
        table, ids, rows = whole.args
        width = whole.shape[1] // 4
        packed = reshape(pack(table, words), (whole.shape[0], width))
        return flatten(scatter(packed, ids, reshape(pack(rows, words), (ids.size, width))))
    parts = [flatten(x.to(torch.int32) & 255)]
    if size % 4:
        last = narrow(words, 0, words.size - 1, 1)
        parts += [_byte(last, 8 * i) for i in range(size % 4, 4)]
    columns = reshape(concatenate(parts, 0), (-(-size // 4), 4))
    a, b, c, d = (narrow(columns, 1, i, 1) for i in range(4))
    return flatten(a | b * (1 << 8) | c * (1 << 16) | d * (1 << 24))


def _byte(words: Value, shift: Value | int) -> Value:
    return apply("shift_right", words, shift) & 255


def _gather_bytes(words: Value, table: Value, ids: Value) -> Value:
    """Gather before unpacking, so that a step reads only the rows that it needs."""
    shape, width = (*ids.shape, *table.shape[1:]), math.prod(table.shape[1:])
    if width % 4 == 0:
        return unpack(flatten(gather(reshape(words, (table.shape[0], width // 4)), ids)), shape)
    at = reshape(ids.to(torch.int64), (ids.size, 1)) * width
    at += positions(at, (ids.size, width), 1)
    picked = gather(words, apply("shift_right", at, 2))
    return reshape(_byte(picked, ((at & 3) * 8).to(torch.int32)), shape)


def gather(table: Value, ids: Value) -> Value:
    """`table[ids]`. An id out of range reads the nearest row."""
    words = table.graph.packed.get(table.args[0] if table.op == "reshape" else table)
    if words is not None and ids.size:
        return _gather_bytes(words, table, ids)
    shape = (*ids.shape, *table.shape[1:])
    if table.size == 0 or ids.size == 0:
        return table.graph.full(shape, 0, table.dtype)
    rows = _as_rows(table, table.shape[0])
    args = (rows, flatten(ids))
    return reshape(table.graph.node("gather", args, (ids.size, rows.shape[1]), table.dtype), shape)


def scatter(table: Value, ids: Value, rows: Value, *, add: bool = False) -> Value:
    """`table` with `rows` put at `ids`, or added there. An id out of range changes nothing."""
    if table.size == 0 or ids.size == 0:
        return table
    if add and table.dtype == torch.bool:
        return scatter(table.to(torch.int32), ids, rows.to(torch.int32), add=True).ne(0)
    rows = broadcast(rows, (*ids.shape, *table.shape[1:]))
    args = (_as_rows(table, table.shape[0]), flatten(ids), _as_rows(rows, ids.size))
    op = "scatter_add" if add else "scatter"
    return reshape(table.graph.node(op, args, args[0].shape, table.dtype), table.shape)


def scatter_extreme(table: Value, ids: Value, values: Value, *, largest: bool) -> Value:
    """A vector, each element replaced by the extreme of itself and the `values` that go to it."""
    if table.size == 0 or ids.size == 0:
        return table
    dtype = torch.int32 if table.dtype == torch.bool else table.dtype
    args = (table.to(dtype), ids, values.to(dtype))
    result = table.graph.node("scatter_extreme", args, table.shape, dtype, (int(largest),))
    return result.to(table.dtype)


def when(flag: Value, yes: Value, no: Value) -> Value:
    """`where` on a single flag. Work that only `yes` needs is skipped unless the flag holds."""
    return yes.graph.node("when", (reshape(flag, ()), yes, no), yes.shape, yes.dtype)


def first_position(ids: Value) -> Value:
    """For each of a vector of ids, the first position that holds the same one."""
    return ids.graph.node("first_position", (ids,), ids.shape, torch.int64)


def scan(op: str, x: Value, axis: int) -> Value:
    """`cumsum` or `cumprod`."""
    last = move(x, axis, x.ndim - 1)
    return move(x.graph.node(op, (last,), last.shape, x.dtype), x.ndim - 1, axis)


def argsort(x: Value, axis: int, *, descending: bool = False, ranks: range | None = None) -> Value:
    """Equal elements keep their order, and NaN is largest. `ranks` is the part that is wanted."""
    last = move(x.to(torch.int32) if x.dtype == torch.bool else x, axis, x.ndim - 1)
    if ranks is None or len(ranks) == x.shape[axis]:
        order = x.graph.node("argsort", (last,), last.shape, torch.int64, (int(descending),))
    else:
        shape, attrs = (*last.shape[:-1], len(ranks)), (int(descending), ranks.start, len(ranks))
        order = x.graph.node("partial_argsort", (last,), shape, torch.int64, attrs)
    return move(x.graph.bounded(order, x.shape[axis]), x.ndim - 1, axis)
