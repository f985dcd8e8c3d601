"""Lowers a scan, which repeats a cell along sequences, to a forward loop and a backward loop.

The cell is torch code. It runs once, on symbols, and torch's autograd derives its backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from typing_extensions import NamedTuple  # Python 3.10's own can't be generic.

from ..graph import Graph, Value, loops
from ._decompose import on_symbols, symbol_for
from ._lower import lower

T = TypeVar("T")
U = TypeVar("U")
_VIEWS = ("reshape", "permute", "broadcast")


class Operands(NamedTuple, Generic[T]):
    """A scan's carried states, its sequences or one row of each, and what every step shares."""

    states: Sequence[T]
    rows: Sequence[T]
    weights: Sequence[T]

    def flat(self) -> list[T]:
        return [*self.states, *self.rows, *self.weights]

    def like(self, items: Sequence[U]) -> Operands[U]:
        """Divide `items` as these are divided."""
        first, second = len(self.states), len(self.states) + len(self.rows)
        return Operands(items[:first], items[first:second], items[second:])


Cell = Callable[[Operands[torch.Tensor]], Sequence[torch.Tensor]]
"""Returns the next states. The first of them is also the step's output."""


class Scan:
    """One scan in a graph. `learns` says which operands need gradients, if any do."""

    def __init__(
        self, cell: Cell, operands: Operands[Value], learns: Sequence[bool], reverse: bool
    ) -> None:
        graph: Graph = operands.states[0].graph
        self._reverse = reverse
        self._inputs = inputs = Operands(
            [graph.placeholder(x.shape, x.dtype) for x in operands.states],
            [graph.placeholder(x.shape[1:], x.dtype) for x in operands.rows],
            [graph.placeholder(x.shape, x.dtype) for x in operands.weights],
        )
        # A state passes gradients to earlier steps, even if its first value takes none.
        count = len(inputs.states)
        wanted = [any(learns)] * count + list(learns[count:])
        self._learners = [
            x for x, is_wanted in zip(inputs.flat(), wanted, strict=True) if is_wanted
        ]
        self._seeds = [graph.placeholder(x.shape, x.dtype) for x in inputs.states]
        following, self._grads = self._trace(graph, cell)
        saved = self._needed_later(following)

        def step(states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            given = dict(zip(inputs.flat(), [*states, *rows, *operands.weights], strict=True))
            values = loops.substitute([*following, following[0], *saved], given)
            return values[:count], values[count:]

        final, stacks = loops.counted_loop(step, operands.states, operands.rows, reverse=reverse)
        self.results = [stacks[0], *final]
        """The stacked outputs, and then the last states."""
        self._saved = dict(zip(saved, stacks[1:], strict=True))

    def _trace(self, graph: Graph, cell: Cell) -> tuple[list[Value], dict[Value, Value]]:
        """The next states, and each learner's gradient given those of the next states."""
        inputs, learners = self._inputs, self._learners
        # The hooks replace any of the step's own, such as those of checkpointing.
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
        with on_symbols(graph, lower, "scan") as value_of, graph.fixed_numbers(), hooks:
            symbols = {x: symbol_for(x).requires_grad_(x in learners) for x in inputs.flat()}
            with torch.set_grad_enabled(bool(learners)):
                states = cell(inputs.like(list(symbols.values())))
            seeds = [symbol_for(x) for x in self._seeds]
            grads = gradients(states, seeds, [symbols[x] for x in learners]) if learners else []
            return list(map(value_of, states)), dict(
                zip(learners, map(value_of, grads), strict=True)
            )

    def _needed_later(self, following: list[Value]) -> list[Value]:
        """The values of a forward step that its backward step reads."""
        varying = set(loops.dependents(following, [*self._inputs.states, *self._inputs.rows]))
        saved, seen, stack = [], set(), list(self._grads.values())
        while stack:
            if (value := stack.pop()) not in seen:
                seen.add(value)
                if value in varying and value.op not in _VIEWS:
                    saved.append(value)
                else:
                    stack.extend(value.args)
        return saved

    def backward(self, grads: Sequence[Value], weights: Sequence[Value]) -> list[Value | None]:
        """Each operand's gradient, given those of the `results`."""
        inputs, count = self._inputs, len(self._seeds)
        summed = [x for x in inputs.weights if x in self._grads]
        stacked = [x for x in inputs.rows if x in self._grads]
        learners = [*inputs.states, *summed, *stacked]

        def step(carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            given = dict(zip([*inputs.weights, *self._saved], [*weights, *rows[1:]], strict=True))
            given.update(zip(self._seeds, [carried[0] + rows[0], *carried[1:count]], strict=True))
            found = loops.substitute([self._grads[x] for x in learners], given)
            totals = [total + x for total, x in zip(carried[count:], found[count:], strict=False)]
            return [*found[:count], *totals], found[len(carried) :]

        initial = [*grads[1:], *(x.graph.full(x.shape, 0, x.dtype) for x in summed)]
        sequences = [grads[0], *self._saved.values()]
        final, stacks = loops.counted_loop(step, initial, sequences, reverse=not self._reverse)
        results = dict(zip(learners, [*final, *stacks], strict=True))
        return [results.get(x) for x in inputs.flat()]


def gradients(
    outputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """`torch.autograd.grad`, which a recording would take for a backward pass of the step's own.

    The result can be differentiated again if gradients are enabled.
    """
    keeps = torch.is_grad_enabled()
    run = torch.autograd.graph._engine_run_backward
    return run(
        tuple(outputs), tuple(seeds), keeps, keeps, tuple(inputs), False, accumulate_grad=False
    )
