"""The safetensors layout: the header's length, a JSON header, then little-endian data."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop_client._arrays import Array

MEDIA_TYPE = "application/x-safetensors"

_CODES = {"|b1": "BOOL", "|i1": "I8", "|u1": "U8", "<f4": "F32", "<f8": "F64"} | {
    f"<{kind}{size}": f"{kind.upper()}{8 * size}" for kind in "iu" for size in (2, 4, 8)
}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()} | {"F16": np.dtype("<f2")}


def encode(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    chunks, start = [], 0
    # Widest first, which keeps every array aligned without gaps.
    for name, given in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        array = np.asarray(given, given.dtype.newbyteorder("<"), order="C")
        header[name] = {
            "dtype": _CODES[array.dtype.str],
            "shape": array.shape,
            "data_offsets": (start, start + array.nbytes),
        }
        chunks.append(array.reshape(-1).data)
        start += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *chunks])


def decode(body: bytes) -> dict[str, Array]:
    """Return writable copies of the arrays in `body`. A malformed one raises `ValueError`."""
    base = 8 + int.from_bytes(body[:8], "little")
    arrays = {}
    try:
        for name, entry in json.loads(body[8:base]).items():
            if name == "__metadata__":
                continue
            dtype, count = _DTYPES[entry["dtype"]], math.prod(entry["shape"])
            start, stop = entry["data_offsets"]
            if start < 0 or stop - start != count * dtype.itemsize:
                raise ValueError(f"the offsets of {name} don't fit its shape")
            flat = np.frombuffer(body, dtype, count, base + start)
            arrays[name] = flat.reshape(entry["shape"]).copy()
    except (AttributeError, KeyError, OverflowError, TypeError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from error
    return arrays
