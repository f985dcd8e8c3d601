"""The package's safetensors writer, for checkpoints, journal records and HTTP replies.

A file is the length of a JSON header (8 bytes, little-endian), the header, and the arrays' bytes.
The `safetensors` library reads what this writes. Its own writer either copies every array, which a
replay buffer may not leave room for, or needs a path, so it can't append to a journal.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop._arrays import Array

Part = bytes | memoryview
_Spec = tuple[str, np.dtype[Any], tuple[int, ...]]


def type_name(dtype: np.dtype[Any]) -> str:
    """Return the format's name for a NumPy type, such as "F32"."""
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


def bytes_of(array: Array) -> memoryview:
    """Return an array's bytes in row-major order. A contiguous array is not copied."""
    return array.ravel().view(np.uint8).data


def serialise(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Part]:
    """Return a file as parts to be written in order. They share memory with `arrays`."""
    header, order = _layout(tuple([(name, x.dtype, x.shape) for name, x in arrays.items()]))
    if metadata:
        header = b'{"__metadata__":' + _compact(metadata) + b"," * bool(order) + header[1:]
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little") + header, *[bytes_of(arrays[x]) for x in order]]


@functools.lru_cache(maxsize=256)  # A service sends the same shapes again and again.
def _layout(specs: tuple[_Spec, ...]) -> tuple[bytes, list[str]]:
    """Return the header and the arrays' order. Widest first keeps each aligned, with no gaps."""
    entries, start = {}, 0
    for name, dtype, shape in sorted(specs, key=lambda spec: (-spec[1].itemsize, spec[0])):
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": type_name(dtype), "shape": shape, "data_offsets": (start, end)}
        start = end
    return _compact(entries), list(entries)


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
