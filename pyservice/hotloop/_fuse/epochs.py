"""Turns a `DataLoader` over tensors in memory into stacks of the very batches that it would give.

Any other source of batches may depend on the steps taken so far, or reuse its memory, so it is read
one batch at a time.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.utils import data

from hotloop._fuse.source import origin

# These choose their ids with no regard to the model.
_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)
_IN_NUMPY = (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8)
_STACK_BYTES = 2 << 20  # so that a stack is still in the cache when the steps read it
# Each stack has a fixed cost, so one of wide batches may be larger, until it has so many steps.
_ENOUGH_STEPS, _MOST_BYTES = 64, 8 << 20


class _Ids(data.Dataset[int]):
    def __getitems__(self, ids: list[int]) -> list[int]:
        return ids


class InMemoryEpoch:
    """One pass over `loader`, whose own rows are number `rows` of `dataset`, or all of them."""

    def __init__(
        self, loader: data.DataLoader[Any], dataset: data.TensorDataset, rows: Any
    ) -> None:
        self._dataset = dataset
        batches: Any = loader.batch_sampler
        ids = _draw_ids(batches.sampler, loader.generator)
        self._ids = torch.from_numpy(ids if rows is None else rows[ids])
        self._size = batches.batch_size
        self._end = len(ids) - len(ids) % self._size * batches.drop_last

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
        while _is_torchs(dataset, data.Subset):
            indices = np.asarray(dataset.indices, np.int64)
            dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
        if not _is_torchs(dataset, data.TensorDataset) or loader.num_workers or not dataset.tensors:
            return None
        if not all(map(_is_plain, dataset.tensors)):
            return None
        return cls(loader, dataset, rows)

    def sources(self) -> list[object]:
        """Return all that the batches are read from."""
        return [vars(self._dataset), *self._dataset.tensors]

    def stack(self, done: int, one_batch: bool) -> tuple[torch.Tensor, ...]:
        """Return some of the batches after the first `done`, all of one size, or () at the end."""
        tensors, left = self._dataset.tensors, self._end - done * self._size
        if left <= 0:
            return ()
        size, batch_bytes = min(left, self._size), self._size * sum(x[:1].nbytes for x in tensors)
        room = min(max(_STACK_BYTES, _ENOUGH_STEPS * batch_bytes), _MOST_BYTES)
        steps = 1 if one_batch else min(left // size, max(room // max(batch_bytes, 1), 1))
        ids = self._ids[done * self._size :][: steps * size]
        return tuple(_rows(x, ids).reshape(steps, size, *x.shape[1:]) for x in tensors)


def _draw_ids(sampler: Any, generator: torch.Generator | None) -> Any:
    """Return an epoch's ids, and use the generators just as a loader with these parts would."""
    in_bulk = _is_familiar(sampler) and _bulk_draws_agree()
    return (_ids_in_bulk if in_bulk else _ids_one_by_one)(sampler, generator)


def _ids_one_by_one(sampler: Any, generator: torch.Generator | None) -> Any:
    whole = data.BatchSampler(sampler, len(sampler) + 1, drop_last=False)
    drawing = data.DataLoader(_Ids(), batch_sampler=whole, generator=generator, collate_fn=np.array)
    return np.concatenate([np.zeros(0, np.int64), *drawing])


def _ids_in_bulk(sampler: Any, generator: torch.Generator | None) -> Any:
    torch.empty((), dtype=torch.int64).random_(generator=generator)  # the workers' seed
    size = len(sampler.data_source)
    if type(sampler) is data.SequentialSampler:
        return np.arange(size)
    if (own := sampler.generator) is None:
        own = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    whole, rest = divmod(sampler.num_samples, size)
    # torch draws one more permutation, even if it needs none of it. That shows only in a generator
    # that outlives the epoch.
    count = whole + (rest > 0 or own is sampler.generator)
    ids = torch.cat([torch.randperm(size, generator=own) for _ in range(count)])
    return ids[: sampler.num_samples].numpy()


def _is_familiar(sampler: Any) -> bool:
    """Whether `_ids_in_bulk` knows what it does."""
    kind = type(sampler)
    file = getattr(getattr(kind.__iter__, "__code__", None), "co_filename", "")
    shuffles = kind is data.RandomSampler and not sampler.replacement and len(sampler.data_source)
    return bool(shuffles or kind is data.SequentialSampler) and origin(file) == "library"


@functools.cache
def _bulk_draws_agree() -> bool:
    """Try both ways on a small case, since another release of torch may draw differently."""
    outcomes = []
    for draw in (_ids_one_by_one, _ids_in_bulk):
        generator = torch.Generator().manual_seed(0)
        samplers = [data.RandomSampler(range(7), False, count, generator) for count in (7, 17)]
        ids = [draw(x, generator).tolist() for x in samplers]
        outcomes.append((ids, generator.get_state().tolist()))
    return outcomes[0] == outcomes[1]


def _is_torchs(dataset: object, kind: type) -> bool:
    """Whether it is of that very class, with no method of its own or patched in."""
    methods = (getattr(dataset, name, None) for name in ("__getitem__", "__getitems__"))
    files = (getattr(getattr(x, "__code__", None), "co_filename", "") for x in methods if x)
    return type(dataset) is kind and all(origin(x) == "library" for x in files)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    )


def _rows(tensor: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if (
        tensor.is_cpu
        and tensor.dtype in _IN_NUMPY
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        # NumPy copies short rows faster. `Tensor.numpy` would stop the dataset from being resized.
        return torch.from_numpy(np.from_dlpack(tensor).take(ids.numpy(), 0))
    ids = ids.to(tensor.device)
    return tensor[ids] if ids.min() < 0 else tensor.index_select(0, ids)  # the second is faster
