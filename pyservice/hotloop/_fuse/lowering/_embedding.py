"""Embedding tables, and bags of their rows."""

import torch

from ..graph import Sparse, Unsupported, Value, ops
from ..graph.ops import where
from ._arithmetic import larger
from ._indexing import checked, combine
from ._reductions import renorm, sum_
from ._table import lowers

SUM, MEAN, MAX = range(3)


@lowers("embedding")
def embedding(table: Value, ids: Value, *_: object) -> Value:
    return ops.gather(table, checked(ids, table.shape[0]))


@lowers("embedding_renorm")
def embedding_renorm(table: Value, ids: Value, limit: float, order: float) -> Value:
    ids = checked(ops.flatten(ids), table.shape[0], wraps=True)
    return ops.scatter(table, ids, renorm(ops.gather(table, ids), order, 0, limit))


def _skipping(ids: Value, padding: int) -> Value:
    """Flat ids, with -1 for those that equal `padding`."""
    ids = ops.flatten(ids).to(torch.int64)
    return ids if padding < 0 else where(ids.eq(padding), -1, ids)


def _totals(ids: Value, rows: Value, count: int) -> Value:
    return Sparse((count, *rows.shape[1:]), ids, rows).dense()


@lowers("embedding_sparse_backward")
def sparse_backward(
    grad: Value, ids: Value, count: int, padding: int, by_frequency: bool
) -> Sparse:
    ids, rows = _skipping(ids, padding), ops.reshape(grad, (ids.size, grad.shape[-1]))
    if by_frequency:
        first = ops.first_position(ids)
        repeats = _totals(first, grad.graph.full((ids.size, 1), 1, grad.dtype), ids.size)
        rows = rows / ops.gather(repeats, first)
    return Sparse((count, grad.shape[-1]), ids, rows)


@lowers("embedding_backward", "embedding_dense_backward")
def backward(
    grad: Value, ids: Value, count: int, padding: int, by_frequency: bool, sparse: bool = False
) -> Value | Sparse:
    rows = sparse_backward(grad, ids, count, padding, by_frequency)
    return rows if sparse else rows.dense()


def _bags(ids: Value, offsets: Value, count: int, padding: int) -> tuple[Value, Value]:
    """The bag of each id, or -1 for none, and the size of each bag."""
    one, offsets = ids.graph.full((), 1, torch.int64), offsets.to(torch.int64)
    starts = ops.scatter(ids.graph.full(ids.shape, 0, torch.int64), offsets, one, add=True)
    bags = ops.scan("cumsum", starts, 0) - 1
    bags = where((bags < count) & (_skipping(ids, padding) >= 0), bags, -1)
    return bags, _totals(bags, ops.broadcast(one, ids.shape), count)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Value | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Value, Value, Value, Value]:
    graph, count, width = table.graph, offsets.size - has_last_offset, table.shape[1]
    ends = ops.concatenate([offsets, graph.full((1,), ids.size, offsets.dtype)], 0)
    graph.require(
        (offsets <= ops.narrow(ends, 0, 1, offsets.size)) & ops.narrow(ends, 0, 0, 1).eq(0),
        "a bag's offsets must start at 0, never fall, and stay within the ids",
    )
    rows, (bags, sizes) = embedding(table, ids), _bags(ids, offsets, count, padding)
    rows = rows if weights is None else rows * ops.unsqueeze(weights, 1)
    winners = sizes
    if mode == MAX:
        result, winners = _bag_maxima(rows, ids.to(torch.int64), bags, count)
    else:
        result = _totals(bags, rows, count)
        result = result / _divisors(sizes, result) if mode == MEAN else result
    kind = torch.promote_types(ids.dtype, offsets.dtype)
    return ops.reshape(result, (count, width)), bags.to(kind), sizes.to(kind), winners.to(kind)


def _divisors(sizes: Value, like: Value) -> Value:
    return ops.unsqueeze(larger(sizes, 1).to(like.dtype), 1)


def _bag_maxima(rows: Value, ids: Value, bags: Value, count: int) -> tuple[Value, Value]:
    """Each bag's maxima, and the ids that gave them first. An empty bag has zeros."""
    graph, width = rows.graph, rows.shape[1]
    cells = ops.flatten(ops.unsqueeze(bags, 1) * width + graph.iota(width))
    values, zeros = ops.flatten(rows), graph.full((count * width,), 0, rows.dtype)
    peaks = combine(zeros, cells, values, "amax", with_old=False)
    places = ops.flatten(ops.broadcast(ops.unsqueeze(graph.iota(ids.size), 1), rows.shape))
    places = where(values.eq(ops.gather(peaks, cells)), places, ids.size)
    first = combine(graph.full(zeros.shape, ids.size, torch.int64), cells, places, "amin", True)
    winners = where(first < ids.size, ops.gather(ids, first), 0)
    return peaks, ops.reshape(winners, (count, width))


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Value,
    ids: Value,
    offsets: Value,
    saved_bags: Value,
    saved_sizes: Value,
    winners: Value,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int = -1,
) -> Value | Sparse:
    if by_frequency:
        raise Unsupported("EmbeddingBag can't be compiled with scale_grad_by_freq. Turn it off.")
    # What torch saves differs between its paths, so the bags are found anew.
    (bags, sizes), width = _bags(ids, offsets, grad.shape[0], padding), grad.shape[1]
    if mode == MAX:
        cells = winners.to(torch.int64) * width + grad.graph.iota(width)
        cells = ops.flatten(where(ops.unsqueeze(sizes, 1) > 0, cells, -1))
        return ops.reshape(_totals(cells, ops.flatten(grad), count * width), (count, width))
    rows = ops.gather(grad / _divisors(sizes, grad) if mode == MEAN else grad, bags)
    rows = rows if weights is None else rows * ops.unsqueeze(weights, 1)
    result = Sparse((count, width), where(bags < 0, -1, ids.to(torch.int64)), rows)
    return result if sparse else result.dense()


@lowers("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    grad: Value,
    table: Value,
    ids: Value,
    offsets: Value,
    saved_bags: Value,
    mode: int,
    padding: int = -1,
) -> Value:
    bags, _ = _bags(ids, offsets, grad.shape[0], padding)
    return where(bags < 0, 0, sum_(ops.gather(grad, bags) * embedding(table, ids), 1))
