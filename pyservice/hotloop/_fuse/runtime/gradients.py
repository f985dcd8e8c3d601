"""Gives each step the tensors for its gradients, reusing earlier ones that nobody can see.

Making and assigning new `.grad` tensors costs a small model as much as its step does. But eager
torch makes new ones, so whoever has kept an old gradient, a view of it or its storage must go on
seeing the old values. Reference counts tell whether anyone has.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch

from hotloop._fuse.host import codegen
from hotloop._fuse.host.tensor_words import tensor_fields
from hotloop._fuse.host.words import Words

_MOST_BYTES = 4 << 20  # beyond this, the memory matters more than the microseconds


class FreshGradient(NamedTuple):
    """A dense `.grad` that each step makes afresh. Most slots are, so they get a short way."""

    parameter: torch.Tensor
    port: str
    like: torch.Tensor


class Buffers:
    """A tensor for each gradient. Whoever uses one keeps no reference to it after the step."""

    __slots__ = ("addresses", "is_assigned", "is_free", "tensors")
    is_free: Callable[[], object]  # whether nothing else refers to them
    is_assigned: Callable[[], object]  # whether only their parameters do

    def __init__(self, likes: Sequence[torch.Tensor]) -> None:
        self.tensors = list(map(torch.empty_like, likes))
        self.addresses = list(map(torch.Tensor.data_ptr, self.tensors))


class GradientPool:
    """A program that `may_fail` must not write over the gradients that the parameters have."""

    def __init__(self, gradients: Sequence[FreshGradient], may_fail: bool) -> None:
        self._parameters = [x.parameter for x in gradients]
        self._likes = [x.like for x in gradients]
        self.ports, self._may_fail = [x.port for x in gradients], may_fail
        self._kept: list[Buffers] = []
        self._misses, self._patience = 0, codegen.HOT
        self._may_reuse = 0 < sum(x.nbytes for x in self._likes) <= _MOST_BYTES

    def take(self) -> tuple[Buffers, bool]:
        """Return buffers for a step to write, and whether it must then `assign` them."""
        for buffers in () if self._may_fail else self._kept:
            if buffers.is_assigned():
                return buffers, False
        return self.spare(), True

    def spare(self) -> Buffers:
        """Return buffers that nothing else refers to."""
        for buffers in self._kept:
            if buffers.is_free():
                return buffers
        buffers = Buffers(self._likes)
        self._misses += 1
        # Watching is slow to set up, so it is tried ever less often for a caller who keeps them.
        if self._may_reuse and self._misses >= self._patience and self._watch(buffers):
            self._kept = [buffers, *self._kept[:1]]
            if len(self._kept) == 2:
                self._patience = 2 * self._misses
        return buffers

    def assign(self, buffers: Buffers) -> None:
        deque(map(setattr, self._parameters, repeat("grad"), buffers.tensors), 0)

    def _watch(self, buffers: Buffers) -> bool:
        """Note the reference counts, while no other code can have seen the tensors."""
        fields, free, assigned = tensor_fields(), Words(), Words()
        self._may_reuse = (
            fields is not None
            and not any(map(torch.Tensor.is_inference, buffers.tensors))
            and all(map(fields.add_users, repeat(free), buffers.tensors))
            and all(map(fields.add_users, repeat(assigned), buffers.tensors))
            and all(map(fields.expect_grad, repeat(assigned), self._parameters, buffers.tensors))
        )
        if self._may_reuse:
            buffers.is_free = free.check()
            stand_ins = list(map(torch.Tensor.detach, self._likes))
            deque(map(setattr, stand_ins, repeat("grad"), buffers.tensors), 0)
            buffers.is_assigned = assigned.check()
        return self._may_reuse
