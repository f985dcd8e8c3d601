"""`embedding_grad`. A small call takes microseconds, so bound programs are pooled and reused."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hotloop._arrays import (
    Array,
    as_array,
    as_floats,
    converted,
    is_dense,
    kind_of,
    padded_size,
    unchanged,
)
from hotloop._backend import Backend, select
from hotloop._embedding import _resident
from hotloop._embedding._limits import MAX_DIM, require_batch
from hotloop._embedding._pairs import (
    NAMES,
    Pairs,
    as_held_pairs,
    as_pairs,
    changed_during_call,
    pad,
)
from hotloop._errors import InputError, InputTypeError
from hotloop._memory import require_memory
from hotloop._settings import check_threads
from hotloop._xla.resident import Resident

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_PAIR_PORTS = tuple(f"hyper.pairs.{name}" for name in NAMES)
_CENTER, _CONTEXT = "hyper.tables.center", "hyper.tables.context"
_AUTO = select()
_D_CENTER, _D_CONTEXT = "output.grads.center", "output.grads.context"


def embedding_grad(
    center: object,
    context: object,
    center_ids: object,
    context_ids: object,
    labels: object,
    *,
    sparse: bool = False,
    backend: str = "auto",
    device: Any = None,
    threads: int | None = None,
) -> tuple[Any, Any, Any]:
    """The mean skip-gram logistic loss of some pairs, and its gradient in both tables.

    The loss is `mean(softplus(z) - labels * z)`, where
    `z = sum(center[center_ids] * context[context_ids], -1)`.

    Args:
        center, context: `[rows, dim]` tables. Their numbers of rows may differ.
        center_ids, context_ids: `[pairs]` row numbers, from 0.
        labels: `[pairs]` numbers in [0, 1], or bools.
        sparse: give each gradient as `(ids, rows)`: distinct ids in order, and their summed rows.
        backend: "auto", "native", "xla" or "reactant". "auto" is XLA on a GPU, and else native.
        device: "cpu", "cuda" or such as "cuda:1". By default that of any CUDA tensor, or the CPU.
        threads: the most threads that the native engine uses.

    Returns:
        `(loss, d_center, d_context)`, of the tables' kind and precision.

    Example:
        >>> center = context = np.zeros((10, 4), np.float32)
        >>> loss, d_center, d_context = hotloop.embedding_grad(center, context, [3], [5], [1])
        >>> print(f"{loss:.3f}", d_center.shape)
        0.693 (10, 4)
    """
    chosen = _AUTO
    if backend != "auto" or device is not None or threads is not None:
        chosen, threads = select(backend, device), check_threads(threads)
    if not isinstance(sparse, bool | np.bool_):
        raise InputTypeError(f"sparse is {sparse!r}, but it must be True or False.")
    convert = kind_of(center, context, center_ids, context_ids, labels)
    if convert is not unchanged:
        pairs_named = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        chosen = chosen.following(center=center, context=context, **pairs_named)
    if not chosen.on_host:
        loss, *grads = _on_device(
            chosen, center, context, (center_ids, context_ids, labels), sparse
        )
        d = [tuple(map(convert, x)) if sparse else convert(x) for x in grads]
        return convert(loss), d[0], d[1]
    center, context = _as_tables(center, context)
    (centers, dim), contexts, dtype = center.shape, len(context), center.dtype
    pairs = as_pairs(center_ids, context_ids, labels, 1, centers, contexts, dtype)
    count = len(pairs[0])
    size = padded_size(count)

    key = (centers, contexts, dim, dtype, size, bool(sparse), threads)
    idle = _idle_workers(key, chosen.name, chosen.device)
    try:
        worker = idle.pop()
    except IndexError:
        require_batch(count, dim)
        if not sparse:
            require_memory(center.nbytes + context.nbytes, "Dense gradients (sparse=False)")
        worker = _Worker(chosen, *key)
    # One block for both: malloc would return two to the system, and fault them in on each call.
    split = size if sparse else centers
    block = np.empty((2 * size if sparse else centers + contexts, dim), dtype)
    d_center, d_context = block[:split], block[split:]
    loss = worker.run(center, context, pairs, d_center, d_context)
    idle.append(worker)

    if sparse:
        return (
            convert(loss),
            tuple(map(convert, _resident.distinct(pairs[0], d_center))),
            tuple(map(convert, _resident.distinct(pairs[1], d_context))),
        )
    return convert(loss), convert(d_center), convert(d_context)


def _on_device(
    backend: Backend, center: Any, context: Any, given: tuple[object, ...], sparse: bool
) -> tuple[Any, Any, Any]:
    if backend.holds(center, context) and is_dense(center) and is_dense(context):
        dtype = _common_type(center, context)
        center, context = converted(center, dtype), converted(context, dtype)
    elif isinstance(center, Resident) and isinstance(context, Resident):  # an `Embedding`'s own
        dtype = center.dtype
    else:
        center, context = _as_tables(center, context)
        dtype = center.dtype
    i, j, labels = given
    checked = as_held_pairs if backend.holds(*given) else as_pairs
    pairs = checked(i, j, labels, 1, len(center), len(context), dtype)
    require_batch(len(pairs[0]), center.shape[1])
    if not sparse:
        require_memory(center.nbytes + context.nbytes, "Dense gradients (sparse=False)")
    return _resident.gradient(backend, center, context, dtype, pairs, bool(sparse))


class _Worker:
    """One compiled gradient program, bound to small reusable buffers for its pairs and loss."""

    def __init__(
        self,
        backend: Backend,
        centers: int,
        contexts: int,
        dim: int,
        dtype: np.dtype[Any],
        size: int,
        sparse: bool,
        threads: int | None,
    ) -> None:
        sizes = {"centers": centers, "contexts": contexts, "dim": dim, "size": size}
        program = backend.compile(
            "embedding_grad", threads, dtype=dtype.name, sparse=sparse, **sizes
        )
        self._size = size
        self._count, self._loss = np.zeros((), np.int64), np.zeros((), dtype)
        self._padded = (np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, dtype))
        self._padded_is_bound = False
        self._call = program.bind({"hyper.count": self._count, "output.loss": self._loss})

    def run(
        self, center: Array, context: Array, pairs: Pairs, d_center: Array, d_context: Array
    ) -> Any:
        """Fill the gradients and return the loss. None of the caller's arrays is kept."""
        call, count = self._call, len(pairs[0])
        self._count[()] = count
        is_full = count == self._size
        if not is_full:
            for padded, given in zip(self._padded, pairs, strict=True):
                pad(padded, given)
        if is_full or not self._padded_is_bound:
            for port, array in zip(_PAIR_PORTS, pairs if is_full else self._padded, strict=True):
                call[port] = array
            self._padded_is_bound = not is_full
        call[_CENTER], call[_CONTEXT] = center, context
        call[_D_CENTER], call[_D_CONTEXT] = d_center, d_context
        if call.run():
            raise changed_during_call()
        call.unbind(_CENTER, _CONTEXT, _D_CENTER, _D_CONTEXT, *(_PAIR_PORTS if is_full else ()))
        return self._loss[()]


@functools.lru_cache(maxsize=64)
def _idle_workers(key: tuple[object, ...], backend: str, device: str | None) -> list[_Worker]:
    """Return the unused workers for one shape. `pop` and `append` are atomic, so need no lock."""
    return []


def _as_tables(center: object, context: object) -> tuple[Array, Array]:
    a, b = as_array("center", center), as_array("context", context)
    dtype = _common_type(a, b)
    return _as_table("center", a, dtype), _as_table("context", b, dtype)


def _common_type(a: Any, b: Any) -> np.dtype[Any]:
    """Check the shapes of two arrays or tensors, and give the precision to work in."""
    for name, table in ("center", a), ("context", b):
        if table.ndim != 2 or 0 in table.shape or table.shape[1] > MAX_DIM:
            raise InputError(
                f"{name} has shape {tuple(table.shape)}, but a table is [rows, dim], "
                f"with at least one row and a dim from 1 to {MAX_DIM}."
            )
    if a.shape[1] != b.shape[1]:
        raise InputError(
            f"context has shape {tuple(b.shape)}, but center has {tuple(a.shape)}. "
            "Both need the same dim."
        )
    return _FLOAT64 if a.itemsize > 4 or b.itemsize > 4 else _FLOAT32


def _as_table(name: str, table: Array, dtype: np.dtype[Any]) -> Array:
    if table.dtype == dtype and table.flags.c_contiguous:
        return table
    require_memory(table.size * dtype.itemsize, f"A contiguous copy of {name}")
    return as_floats(name, table, dtype)
