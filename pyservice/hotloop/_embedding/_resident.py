"""`embedding_grad` on a back end with memory of its own, where tensors stay on their device."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from hotloop._arrays import empty_like, is_tensor, padded_size
from hotloop._backend import Backend
from hotloop._embedding._pairs import NAMES, Pairs, changed_during_call, pad
from hotloop._xla.resident import Resident

_TABLES = ("hyper.tables.center", "hyper.tables.context")
_PAIRS = tuple(f"hyper.pairs.{name}" for name in NAMES)
_GRADIENTS = ("output.grads.center", "output.grads.context")


def gradient(
    backend: Backend, center: Any, context: Any, dtype: np.dtype[Any], pairs: Pairs, sparse: bool
) -> tuple[Any, Any, Any]:
    """The results, as tensors if `center` is one, for checked tables and pairs."""
    count = len(pairs[0])
    size = padded_size(count)
    key = (len(center), len(context), center.shape[1], size, dtype, sparse)
    # A model's own tables are guarded by its own lock, which a call is made with.
    idle = [] if isinstance(center, Resident) else _idle_calls(backend.device, key)
    try:
        call = idle.pop()
    except IndexError:
        sizes = dict(zip(("centers", "contexts", "dim", "size"), key[:4], strict=True))
        program = backend.compile("embedding_grad", None, dtype=dtype.name, sparse=sparse, **sizes)
        call = program.bind()
    call[_TABLES[0]], call[_TABLES[1]] = center, context
    call["hyper.count"] = np.array(count, np.int64)
    for port, array in zip(_PAIRS, pairs, strict=True):
        padded = array
        if count < size:
            pad(padded := empty_like(array, (size,)), array)
        call[port] = padded
    if call.run():
        raise changed_during_call()
    call.unbind(*_TABLES, *_PAIRS)
    tensor = is_tensor(center)
    loss, grads = call.take("output.loss", tensor=tensor)[()], []
    for name, ids in zip(_GRADIENTS, pairs, strict=False):
        rows = call.take(name, tensor=tensor)
        grads.append(distinct(ids, rows) if sparse else rows)
    idle.append(call)
    return loss, grads[0], grads[1]


@functools.lru_cache(maxsize=64)
def _idle_calls(device: str | None, key: tuple[object, ...]) -> list[Any]:
    """The pool of unused calls for one shape. `pop` and `append` are atomic, so it has no lock."""
    return []


def distinct(ids: Any, rows: Any) -> tuple[Any, Any]:
    """Return the distinct ids and their gradient rows. Each pair's row is already its id's sum."""
    if isinstance(rows, np.ndarray):
        found, first = np.unique(ids.cpu().numpy() if is_tensor(ids) else ids, return_index=True)
        return found, rows[first]
    ids = ids if is_tensor(ids) else sys.modules["torch"].from_numpy(ids.copy())
    found, places = ids.to(rows.device).unique(return_inverse=True)
    summed = empty_like(rows, (len(found), rows.shape[1]))
    return found, summed.index_copy_(0, places, rows[: len(ids)])
