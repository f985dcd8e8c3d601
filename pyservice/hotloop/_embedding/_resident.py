"""`embedding_grad` on a back end with memory of its own, where tensors stay on their device."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from hotloop._arrays import empty_like, is_tensor, padded_size
from hotloop._backend import Backend
from hotloop._embedding._pairs import NAMES, Pairs, changed_during_call, pad

_GRADIENTS = ("output.grads.center", "output.grads.context")


def gradient(
    backend: Backend, center: Any, context: Any, dtype: np.dtype[Any], pairs: Pairs, sparse: bool
) -> tuple[Any, Any, Any]:
    """The results, as tensors if `center` is one, for checked tables and pairs."""
    count = len(pairs[0])
    size = padded_size(count)
    sizes = {"centers": len(center), "contexts": len(context), "dim": center.shape[1], "size": size}
    program: Any = backend.compile("embedding_grad", None, dtype=dtype.name, sparse=sparse, **sizes)
    given = {"hyper.tables.center": center, "hyper.tables.context": context}
    for name, array in zip(NAMES, pairs, strict=True):
        given[f"hyper.pairs.{name}"] = padded = (
            array if count == size else empty_like(array, (size,))
        )
        if count < size:
            pad(padded, array)
    call = program.bind(given | {"hyper.count": np.array(count, np.int64)})
    if call.run():
        raise changed_during_call()
    tensor = is_tensor(center)
    loss, grads = call.take("output.loss", tensor=tensor)[()], []
    for name, ids in zip(_GRADIENTS, pairs, strict=False):
        rows = call.take(name, tensor=tensor)
        grads.append(distinct(ids, rows) if sparse else rows)
    return loss, grads[0], grads[1]


def distinct(ids: Any, rows: Any) -> tuple[Any, Any]:
    """The program gives each pair the summed row of its id, so any one pair per id will do."""
    if isinstance(rows, np.ndarray):
        found, first = np.unique(ids.cpu().numpy() if is_tensor(ids) else ids, return_index=True)
        return found, rows[first]
    ids = ids if is_tensor(ids) else sys.modules["torch"].from_numpy(ids.copy())
    found, places = ids.to(rows.device).unique(return_inverse=True)
    summed = empty_like(rows, (len(found), rows.shape[1]))
    return found, summed.index_copy_(0, places, rows[: len(ids)])
