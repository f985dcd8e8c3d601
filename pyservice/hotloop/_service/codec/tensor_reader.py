"""Reading safetensors from memory, as views of the bytes that were received.

The `safetensors` library would copy every tensor, and it gives the metadata only of a file.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic_core import from_json

from hotloop._arrays import Array
from hotloop._safetensors import type_name

MOST_AXES = 8

_CODES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_DTYPES = {type_name(dtype): dtype for dtype in map(np.dtype, _CODES)}
_LONGEST_HEADER, _LONGEST_CACHED = 2**20, 2**12

_Entry = tuple[int, int, str, np.dtype[Any], tuple[int, ...]]


def _header_of(data: bytes, longest: int = _LONGEST_HEADER) -> bytes:
    size = int.from_bytes(data[:8], "little")
    if size > min(len(data) - 8, longest):
        raise ValueError("its header is cut short, or longer than 1 MiB")
    return data[8 : 8 + size]


def _entry(name: str, fields: object) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if code not in _DTYPES:
                raise ValueError(f"{name} has dtype {code}, not one of {', '.join(_DTYPES)}")
            if len(shape) > MOST_AXES or any(
                type(n) is not int or not 0 <= n < 2**31 for n in shape
            ):
                raise ValueError(f"{name} has an impossible shape")
            if end - start != math.prod(shape) * _DTYPES[code].itemsize:
                raise ValueError(f"the shape of {name} disagrees with its data_offsets")
            return start, end, name, _DTYPES[code], tuple(shape)
    raise ValueError(f"{name} needs a dtype, a shape and data_offsets")


def _parse(header: bytes) -> tuple[list[_Entry], dict[str, str], int]:
    fields = from_json(header)
    if not isinstance(fields, dict):
        raise ValueError("its header is not an object")
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(type(x) is str for x in metadata.values()):
        raise ValueError("__metadata__ must hold only strings")
    entries, size = sorted(_entry(*item) for item in fields.items()), 0
    for start, end, name, *_ in entries:
        if start != size:
            raise ValueError(f"{name} overlaps another tensor, or leaves a gap")
        size = end
    return entries, metadata, size


_parse_cached = functools.lru_cache(maxsize=256)(_parse)


def signature(data: bytes) -> bytes | None:
    """Return the header and the scalars' values, or `None` if the header is long or malformed."""
    try:
        if len(header := _header_of(data)) > _LONGEST_CACHED:
            return None
        entries, base = _parse_cached(header)[0], 8 + len(header)
    except ValueError:
        return None
    return header + b"".join([data[base + e[0] : base + e[1]] for e in entries if not e[4]])


def load(
    data: bytes, longest_header: int = _LONGEST_HEADER
) -> tuple[dict[str, Array], Mapping[str, str]]:
    """Return read-only views of the tensors, and the metadata. Raises `ValueError`."""
    header = _header_of(data, longest_header)
    entries, metadata, size = (_parse if len(header) > _LONGEST_CACHED else _parse_cached)(header)
    base, arrays = 8 + len(header), {}
    if base + size != len(data):
        raise ValueError(f"it has {len(data)} bytes, but its header calls for {base + size}")
    for start, _, name, dtype, shape in entries:
        array: Array = np.ndarray(shape, dtype, data, base + start)
        if dtype.kind == "b":
            array = np.asarray(array.view(np.uint8) != 0)
        arrays[name] = array.copy() if (base + start) % dtype.itemsize else array
    return arrays, metadata
