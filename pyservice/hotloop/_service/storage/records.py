"""The bytes of a journal file. All integers are little-endian.

    "hotloop journal 2\\n"
    commit mark   the length of the file when it was last synced (8 bytes), and a CRC-32 of that (4)
    records       each: the payload's length (8), its CRC-32 (4), a CRC-32 of those 12 bytes (4),
                  and the payload, which is safetensors with JSON under the metadata key "note"

The second CRC of a record starts from the record's offset, so a record in the wrong place fails it.
Format 1 has no commit mark, and starts that CRC from 0.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import to_json

from hotloop._arrays import Array
from hotloop._safetensors import Part, serialise
from hotloop._service.codec import tensor_reader

VERSION = 2
MAGIC = {1: b"hotloop journal 1\n", 2: b"hotloop journal 2\n"}
MARK_OFFSET, MARK_BYTES = len(MAGIC[VERSION]), 12

_HEAD, _HEAD_BYTES = struct.Struct("<QI"), 16


class Record(NamedTuple):
    """A whole model, or what one request changed in it."""

    note: dict[str, Any]
    arrays: Mapping[str, Array]


def _with_crc(data: bytes, start: int = 0) -> bytes:
    return data + zlib.crc32(data, start % 2**32).to_bytes(4, "little")


def encode_mark(length: int) -> bytes:
    """Return the commit mark which says that the file's first `length` bytes are synced."""
    return _with_crc(length.to_bytes(8, "little"))


def decode_mark(mark: bytes) -> int | None:
    """Return the length that a commit mark holds, or `None` if the mark is damaged."""
    length = int.from_bytes(mark[:8], "little")
    return length if mark == encode_mark(length) else None


def encode(record: Record, offset: int, version: int) -> list[Part]:
    """Return the parts of a record that will start at `offset`."""
    parts, crc = serialise(record.arrays, {"note": to_json(record.note).decode()}), 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    head = _HEAD.pack(sum(map(len, parts)), crc)
    return [_with_crc(head, offset if version > 1 else 0), *parts]


class BadRecordError(Exception):
    """The bytes at some offset are not a record. `is_cut` if the file ends before they would."""

    def __init__(self, *, is_cut: bool) -> None:
        super().__init__()
        self.is_cut = is_cut


def read(file: BinaryIO, file_bytes: int, version: int) -> Record:
    """Read the record at the file's position, or raise `BadRecordError`."""
    offset, head = file.tell(), file.read(_HEAD_BYTES)
    if len(head) < _HEAD_BYTES:
        raise BadRecordError(is_cut=True)
    if head != _with_crc(head[: _HEAD.size], offset if version > 1 else 0):
        raise BadRecordError(is_cut=False)
    size, crc = _HEAD.unpack_from(head)
    if file.tell() + size > file_bytes:
        raise BadRecordError(is_cut=True)
    if zlib.crc32(payload := file.read(size)) != crc:
        raise BadRecordError(is_cut=False)
    arrays, metadata = tensor_reader.load(payload, longest_header=size)
    return Record(json.loads(metadata["note"]), arrays)
