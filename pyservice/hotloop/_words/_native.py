"""The C functions of `julia/src/bridge/skipgram.jl`, and the structures that they take.

They trust every address, size and id that they are given.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_double, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from hotloop import _host
from hotloop._arrays import address_of

LINE_END = -1
"""Stands between the ids of two lines."""


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Lexicon(ctypes.Structure):
    _fields_ = _fields(
        slots=c_void_p,
        capacity=c_int64,
        spellings=c_void_p,
        starts=c_void_p,
        counts=c_void_p,
        size=c_void_p,
        longest=c_int64,
    )


class Sampler(ctypes.Structure):
    _fields_ = _fields(
        keep=c_void_p,
        noise=c_void_p,
        vocab=c_int64,
        window=c_int64,
        negative=c_int64,
        top_noise=c_double,
    )


class Blocks(ctypes.Structure):
    _fields_ = _fields(
        center_ids=c_void_p,
        context_ids=c_void_p,
        weights=c_void_p,
        lr=c_void_p,
        centers=c_int64,
        contexts=c_int64,
        capacity=c_int64,
    )


class Trainer(ctypes.Structure):
    _fields_ = _fields(
        sampler=Sampler,
        blocks=Blocks,
        windows=c_void_p,
        call=c_void_p,
        loss=c_void_p,
        losses=c_void_p,
        abandoned=c_void_p,
    )


class Piece(ctypes.Structure):
    _fields_ = _fields(
        ids=c_void_p,
        length=c_int64,
        seed=c_int64,
        position=c_int64,
        first_lr=c_double,
        last_lr=c_double,
    )


_SIGNATURES = {
    "scan_words": ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p, c_int64, c_int64),
    "fill_buckets": ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64),
    "train_piece": ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p),
    "print_rows": ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, c_int64, c_int64),
}


@functools.cache
def _function(name: str) -> Callable[..., int]:
    return _SIGNATURES[name](_host.start().functions[name])


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return address_of(value)
    return ctypes.addressof(value) if isinstance(value, ctypes.Structure) else value


def filled(kind: type[ctypes.Structure], **fields: object) -> ctypes.Structure:
    """A structure that points at the arrays among `fields`, and keeps them alive."""
    addresses = {name: address_of(x) for name, x in fields.items() if isinstance(x, np.ndarray)}
    structure = kind(**(fields | addresses))
    structure.__dict__["referents"] = fields
    return structure


def call(name: str, *arguments: object) -> int:
    """Call a function with the GIL released. Arrays and structures go by their address."""
    _host.start().guard()
    return _function(name)(*map(_plain, arguments))
