"""An `Embedding`'s arrays, by the names that checkpoints give them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hotloop._arrays import Array, aligned_zeros
from hotloop._backend import Backend, Stored
from hotloop._embedding._options import SLOTS, Options
from hotloop._errors import InputError
from hotloop._memory import require_memory

_TABLES = ("center", "context")


class _Entry(NamedTuple):
    port: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _layout(options: Options) -> dict[str, _Entry]:
    like_table = (options.vocab, options.dim), np.dtype(options.dtype)
    layout = {}
    for table in _TABLES:
        optimiser = f"state.optimisers.{table}"
        layout[table] = _Entry(f"state.tables.{table}", *like_table)
        layout[f"{table}.steps"] = _Entry(f"{optimiser}.steps", (), np.dtype(np.int64))
        for slot in SLOTS[options.optimizer]:
            layout[f"{table}.{slot}"] = _Entry(f"{optimiser}.slots.{slot}", *like_table)
    return layout


def initial_state(options: Options, seed: int | None, backend: Backend) -> dict[str, Stored]:
    """Tables uniform within ±0.5 / dim, as word2vec's input vectors are, and a fresh optimiser."""
    layout = _layout(options)
    what = f"vocab {options.vocab} and dim {options.dim} with {options.optimizer}"
    require_memory(sum(math.prod(x.shape) * x.dtype.itemsize for x in layout.values()), what)
    try:
        state = {name: aligned_zeros(x.shape, x.dtype) for name, x in layout.items()}
    except MemoryError as error:
        raise InputError(f"{what} need more memory than is free. Use a smaller size.") from error
    generator = np.random.default_rng(seed)
    for name in _TABLES:
        table = state[name]
        generator.random(dtype=table.dtype, out=table)
        table -= 0.5
        table /= options.dim
    return {name: backend.place(array) for name, array in state.items()}


def restored_state(
    options: Options, saved: Mapping[str, Array], backend: Backend
) -> dict[str, Stored]:
    """Copies of saved arrays, which must be those that `options` call for."""
    layout, state = _layout(options), {}
    if saved.keys() != layout.keys():
        raise InputError(f"Its arrays are {sorted(saved)}, not {sorted(layout)}.")
    for name, (_, shape, dtype) in layout.items():
        array = saved[name]
        if array.shape != shape or array.dtype != dtype:
            raise InputError(f"{name} is {array.dtype} {array.shape}, not {dtype} {shape}.")
        state[name] = backend.zeros(shape, dtype)
        state[name][...] = array
    return state


def by_port(options: Options, state: Mapping[str, Stored]) -> dict[str, Stored]:
    """The same arrays, by the names that the training program gives them."""
    return {entry.port: state[name] for name, entry in _layout(options).items()}
