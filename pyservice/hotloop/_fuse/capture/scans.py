"""Records a cell that is repeated along sequences as a loop, whatever their length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.graph import Value
from hotloop._fuse.lowering import Cell, Operands, Scan, gradients

SHORTEST_LOOP = 4  # a shorter sequence is unrolled, which saves storing each step's values


def can_loop(length: int) -> bool:
    """Whether a loop will do. It has no rules for `torch.func`'s transforms or forward mode."""
    return (
        length >= SHORTEST_LOOP
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.is_anomaly_enabled()
    )


def scan(recorder: Recorder, cell: Cell, operands: Operands[Tensor], reverse: bool) -> list[Tensor]:
    """Return the cell's stacked outputs, and then its last states."""
    if not can_loop(len(operands.rows[0])):
        return _unrolled(cell, operands, reverse)
    learns = [torch.is_grad_enabled() and x.requires_grad for x in operands.flat()]
    call = _Call(recorder, cell, operands.like(learns), reverse)
    return list(_Loop.apply(call, *operands.flat()))  # type: ignore[no-untyped-call]


def _unrolled(cell: Cell, operands: Operands[Tensor], reverse: bool) -> list[Tensor]:
    states, outputs = operands.states, []
    steps = list(zip(*(x.unbind() for x in operands.rows), strict=True))
    for rows in reversed(steps) if reverse else steps:
        states = cell(Operands(states, rows, operands.weights))
        outputs.append(states[0])
    return [torch.stack(outputs[::-1] if reverse else outputs), *states]


class _Call(NamedTuple):
    recorder: Recorder
    cell: Cell
    learns: Operands[bool]
    reverse: bool

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _unrolled(self.cell, self.learns.like(tensors), self.reverse)

    def run_backward(self, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the operands that learn, by running the steps again."""
        pairs = list(zip(tensors, self.learns.flat(), strict=True))
        with torch.enable_grad():
            # An alias of each keeps apart the gradients of a tensor that is passed twice.
            aliases = [x.view_as(x) if learns else x for x, learns in pairs]
            results = self.run(aliases)
        learners = [x for x, (_, learns) in zip(aliases, pairs, strict=True) if learns]
        return list(gradients(results, grads, learners))


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        def lowered(values: list[Value]) -> list[Value]:
            ctx.scan = Scan(call.cell, call.learns.like(values), call.learns.flat(), call.reverse)
            return list(ctx.scan.results)

        ctx.call = call
        ctx.save_for_backward(*tensors)
        return tuple(
            call.recorder.record_whole("scan", tensors, lambda: call.run(tensors), lowered)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        tensors, learns = ctx.saved_tensors, call.learns.flat()

        def run() -> list[Tensor]:
            leaves = [x.detach().requires_grad_(y) for x, y in zip(tensors, learns, strict=True)]
            return call.run_backward(leaves, grads)

        def lowered(values: list[Value]) -> list[Value]:
            found = ctx.scan.backward(values[: len(grads)], values[len(grads) :])
            return [x for x, is_wanted in zip(found, learns, strict=True) if is_wanted]

        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, grads))
        if torch.is_grad_enabled() or is_batched or not can_loop(SHORTEST_LOOP):
            results = call.run_backward(tensors, grads)  # recorded step by step
        else:
            read = [*grads, *call.learns.like(tensors).weights]
            results = call.recorder.record_whole("scan_backward", read, run, lowered)
        return None, *(results.pop(0) if is_wanted else None for is_wanted in learns)
