"""Turns a `DataLoader` over tensors in memory into stacks of the very batches that it would give.

Any other source of batches may depend on the steps taken so far, or reuse its memory, so it is read
one batch at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

# These choose their ids with no regard to the model.
_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)
_STACK_BYTES = 4 << 20  # so that a stack is still in the cache when the steps read it


class _Ids(data.Dataset[int]):
    def __getitems__(self, ids: list[int]) -> list[int]:
        return ids


class InMemoryEpoch:
    """One pass over `loader`, whose dataset's rows number `rows` of `tensors`, or all of them."""

    def __init__(
        self, loader: data.DataLoader[Any], tensors: tuple[torch.Tensor, ...], rows: Any
    ) -> None:
        self.tensors = tensors
        batches: Any = loader.batch_sampler
        # A real DataLoader draws the ids, so that it uses the generators just as `loader` would.
        whole = data.BatchSampler(batches.sampler, len(batches.sampler) + 1, drop_last=False)
        drawing = data.DataLoader(
            _Ids(), batch_sampler=whole, generator=loader.generator, collate_fn=np.array
        )
        ids = np.concatenate([np.zeros(0, np.int64), *drawing])
        self._ids = torch.from_numpy(ids if rows is None else rows[ids])
        self._size = batches.batch_size
        self._end = len(ids) - len(ids) % self._size * batches.drop_last
        self._taken = 0

    @classmethod
    def of(cls, loader: object) -> InMemoryEpoch | None:
        """Begin an epoch, if all of `loader`'s parts are torch's own."""
        if type(loader) is not data.DataLoader or loader.collate_fn is not data.default_collate:
            return None
        batches: Any = loader.batch_sampler
        if type(batches) is not data.BatchSampler or type(batches.sampler) not in _SAMPLERS:
            return None
        dataset: Any = loader.dataset
        rows = None
        while type(dataset) is data.Subset:
            indices = np.asarray(dataset.indices, np.int64)
            dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
        if type(dataset) is not data.TensorDataset or loader.num_workers or not dataset.tensors:
            return None
        if not all(map(_is_plain, dataset.tensors)):
            return None
        return cls(loader, dataset.tensors, rows)

    def stacks(self) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield the batches that `advance` has not passed, some at a time, the ragged one last."""
        batch_bytes = self._size * sum(x[:1].nbytes for x in self.tensors)
        while (left := self._end - self._taken * self._size) > 0:
            size = min(left, self._size)
            steps = min(left // size, max(_STACK_BYTES // max(batch_bytes, 1), 1))
            ids = self._ids[self._taken * self._size :][: steps * size]
            yield tuple(_rows(x, ids).reshape(steps, size, *x.shape[1:]) for x in self.tensors)

    def advance(self, steps: int) -> None:
        self._taken += steps


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    )


def _rows(tensor: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    ids = ids.to(tensor.device)
    return tensor[ids] if ids.min() < 0 else tensor.index_select(0, ids)  # the second is faster
