"""Tells whether a tensor shares memory with any of a fixed set, in logarithmic time."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

import torch


class AddressRanges:
    """The memory of some tensors' storages."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = (x.untyped_storage() for x in tensors)
        self._edges: list[int] = []  # starts and ends in turn, with overlapping ranges merged
        for start, size in sorted((x.data_ptr(), x.nbytes()) for x in storages if x.nbytes()):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], start + size)
            else:
                self._edges += [start, start + size]

    def edges_for(self, size: int) -> list[int]:
        """Return edges among which `bisect` gives an odd place to `size` bytes that overlap."""
        edges: list[int] = []
        for start, end in zip(self._edges[::2], self._edges[1::2], strict=True):
            if edges and start - size < edges[-1]:
                edges[-1] = end
            else:
                edges += [start - size + 1, end]
        return edges

    def overlap(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        at = bisect.bisect(self._edges, start)
        return at % 2 == 1 or (at < len(self._edges) and self._edges[at] < start + storage.nbytes())
