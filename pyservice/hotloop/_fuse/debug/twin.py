"""A float64 twin of a step, which shows how far rounding alone can move its outcome.

No fixed tolerance can: rounding may flip a ReLU, and Adam scales a gradient that is all rounding up
to the learning rate. A step's tensors can't simply be made float64, since the user's code holds
them. So the twin computes each operation in float64, from inputs that are off by a few units in
their last place, as another order of summation would leave them, and rounds the result back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from hotloop._fuse.capture.aten import Operation, tensors_in
from hotloop._fuse.capture.draws import PrivateDraws
from hotloop._fuse.capture.memory import storage_id

_EXACT = ("clone", "copy_", "_to_copy", "detach", "lift_fresh", "lift_fresh_copy")


class Twin:
    """`ulps` is the size of the disturbance, and with 0 the step runs as it is.

    `draws` are the results to give its random operations, in order.
    """

    def __init__(self, ulps: int, draws: Iterable[torch.Tensor]) -> None:
        self._ulps, self._draws = ulps, iter(draws)
        self._private, self._signs = PrivateDraws(), torch.Generator().manual_seed(ulps)

    def run(self, operation: Operation) -> object:
        if operation.is_random:
            result = self._private.run(operation)
            for tensor, draw in zip(tensors_in(result), self._draws, strict=False):
                tensor.copy_(draw)
            return result
        if self._ulps and len(parts := list(operation.per_tensor())) > 1:
            for part in parts:
                self.run(part)
            return None
        if not self._ulps or not _may_round(operation):
            return operation.run()
        try:
            exact = _in_float64(operation, lambda x: x.to(torch.float64, copy=True))
            moved = _in_float64(operation, self._disturb)
        except RuntimeError:  # it has no float64 kernel, or an input left its domain
            return operation.run()
        result = operation.run()
        outputs = [*operation.written(), *tensors_in(result)]
        for real, wide, other in zip(outputs, exact, moved, strict=True):
            if real.is_floating_point() and not real.is_sparse and real.shape == other.shape:
                # What is exact, such as a count or a maximum, is so in any implementation.
                is_rounded = (real != wide) | (wide != wide.float())
                real.copy_(torch.where(is_rounded & other.isfinite(), other, real))
        return result

    def _disturb(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, size = tensor.shape, self._ulps * torch.finfo(tensor.dtype).eps
        signs = torch.randint(2, shape, generator=self._signs, dtype=torch.float64, device="cpu")
        return tensor.double() * (1 + size * (2 * signs.to(tensor.device) - 1))


def _may_round(operation: Operation) -> bool:
    tensors, name = list(operation.tensors()), operation.name
    if not all(x.layout == torch.strided and not x._is_zerotensor() for x in tensors):
        return False
    # The twin's copies would not be aliases, and that difference must not pass for rounding.
    uses = Counter(map(storage_id, tensors))
    return (
        not (operation.is_view or name in _EXACT or "empty" in name)
        and all(uses[storage_id(x)] == 1 for x in operation.written())
        and any(x.is_floating_point() for x in tensors)
    )


def _in_float64(
    operation: Operation, widen: Callable[[torch.Tensor], torch.Tensor]
) -> list[torch.Tensor]:
    """Run an operation on copies, and return what it wrote and what it returned."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return widen(value) if value.is_floating_point() else value.clone()
        return torch.float64 if value is torch.float32 else value

    wide = Operation(operation.op, *tree_map(convert, (operation.args, operation.kwargs)))
    result = wide.op(*wide.args, **wide.kwargs)
    return [*wide.written(), *tensors_in(result)]
