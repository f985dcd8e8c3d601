"""safetensors in memory. The library copies every tensor and hides the metadata of bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from hotloop._arrays import Array

_CODES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_DTYPES = {f"{c[0].upper()}{8 * int(c[1])}".replace("B8", "BOOL"): np.dtype(c) for c in _CODES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LONGEST_HEADER, _LONGEST_CACHED = 2**20, 2**12

_Entry = tuple[int, int, str, np.dtype[Any], tuple[int, ...]]


def header_of(data: bytes, longest: int = _LONGEST_HEADER) -> bytes:
    size = int.from_bytes(data[:8], "little")
    if size > min(len(data) - 8, longest):
        raise ValueError("its header is cut short, or longer than 1 MiB")
    return data[8 : 8 + size]


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if code not in _DTYPES:
                raise ValueError(f"{name} has dtype {code}, not one of {', '.join(_DTYPES)}")
            if len(shape) > 8 or any(type(n) is not int or not 0 <= n < 2**31 for n in shape):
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
    """All but the arrays' values, if that is short and well formed."""
    try:
        if len(header := header_of(data)) > _LONGEST_CACHED:
            return None
        entries, base = _parse_cached(header)[0], 8 + len(header)
    except ValueError:
        return None
    return header + b"".join([data[base + e[0] : base + e[1]] for e in entries if not e[4]])


def load(
    data: bytes, longest_header: int = _LONGEST_HEADER
) -> tuple[dict[str, Array], Mapping[str, str]]:
    """Read-only views of the tensors, and the metadata. Raises `ValueError`."""
    header = header_of(data, longest_header)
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


@functools.lru_cache(maxsize=256)
def _layout(
    specs: tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...],
) -> tuple[bytes, list[str]]:
    fields, start = {}, 0
    for name, dtype, shape in sorted(specs, key=lambda spec: -spec[1].itemsize):
        end = start + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
        start = end
    return to_json(fields), list(fields)


def dump(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Any]:
    """The parts of a file, which are bytes or contiguous arrays."""
    text, order = _layout(tuple([(name, x.dtype, x.shape) for name, x in arrays.items()]))
    if metadata:
        text = b'{"__metadata__":' + to_json(metadata) + b"," * bool(order) + text[1:]
    header = text + b" " * (-len(text) % 8)
    parts = [np.ascontiguousarray(arrays[name]) for name in order]
    return [len(header).to_bytes(8, "little") + header, *parts]
