"""Counted loops, and functions of values that can be applied again to other values."""

from collections.abc import Callable, Mapping, Sequence

from . import ops
from ._encode import reachable
from ._value import Value

Body = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


def counted_loop(
    body: Body, initial: Sequence[Value], sequences: Sequence[Value], *, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Repeat `body(carried, rows) -> (carried, outputs)` along the first axis of `sequences`.

    Returns the last carried values and the stacked outputs. With `reverse` the loop starts at the
    last row, and outputs still line up with their rows. `body` is called once, and may use any
    other value of the graph.
    """
    graph, count = sequences[0].graph, sequences[0].shape[0]

    def in_order(matrix: Value) -> Value:
        return ops.narrow(matrix, 0, count - 1, count, -1) if reverse else matrix

    carried = [graph.placeholder(x.shape, x.dtype) for x in initial]
    rows = [graph.placeholder(x.shape[1:], x.dtype) for x in sequences]
    following, outputs = body(carried, rows)
    args = [x for triple in zip(carried, initial, following, strict=True) for x in triple]
    for row, sequence in zip(rows, sequences, strict=True):
        args += [row, in_order(ops.reshape(sequence, (count, row.size)))]
    stacks = [graph.full((count, y.size), 0, y.dtype) for y in outputs]
    attrs = (count, len(carried), len(rows))
    results = graph.results("loop", (*args, *outputs), [*initial, *stacks], attrs)
    stacked = zip(results[len(initial) :], outputs, strict=True)
    return results[: len(initial)], [
        ops.reshape(in_order(x), (count, *y.shape)) for x, y in stacked
    ]


def dependents(roots: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    """What `roots` need that depends on `sources`, arguments first."""
    found, values = set(sources), []
    for value in reachable(roots):
        if value in found or not found.isdisjoint(value.args):
            found.add(value)
            values.append(value)
    return values


def substitute(roots: Sequence[Value], replaced: Mapping[Value, Value]) -> list[Value]:
    """Build `roots` again, with other values in place of some of those below them."""
    new = dict(replaced)
    for value in dependents(roots, list(replaced)):
        if value not in new:
            new[value] = value.with_args(tuple(new.get(arg, arg) for arg in value.args))
    return [new.get(root, root) for root in roots]
