"""One model's file: a whole state, and then what each request changed.

After the line `hotloop journal 1`, each record is its length (8 bytes), the CRC-32 of its payload
and that of those 12 bytes (4 each, little-endian), and a safetensors payload with JSON under the
metadata key "note". Only the last record can be unfinished, and it was never acknowledged.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import to_json

from hotloop._arrays import Array
from hotloop._errors import CheckpointError
from hotloop._service import tensors

Record = tuple[dict[str, Any], Mapping[str, Array]]

_MAGIC = b"hotloop journal 1\n"
_HEAD, _HEAD_SIZE = struct.Struct("<QI"), 16
# Small models would otherwise be rewritten at every other request.
_SLACK = 2**22


def _write(file: BinaryIO, record: Record) -> int:
    parts, crc = tensors.dump(record[1], {"note": to_json(record[0]).decode()}), 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    size = len(parts[0]) + sum([array.nbytes for array in parts[1:]])
    head = _HEAD.pack(size, crc)
    file.writelines([head, zlib.crc32(head).to_bytes(4, "little"), *parts])
    file.flush()
    return _HEAD_SIZE + size


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Journal:
    """A write that raises `OSError` leaves the file meaning what it did."""

    def __init__(self, folder: Path) -> None:
        self._path, self._draft = folder / "journal", folder / "journal.partial"
        self._file: BinaryIO | None = None
        self._size = self._base = 0

    @property
    def overgrown(self) -> bool:
        return self._size > 2 * self._base + _SLACK

    @property
    def nearly_overgrown(self) -> bool:
        return self._size > 2 * self._base + _SLACK - 2**17

    def read(self) -> Iterator[Record]:
        self.close()
        self._draft.unlink(missing_ok=True)
        self._size = self._base = 0
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise CheckpointError(
                    f"{self._path} is not a journal, or is of a newer format. Upgrade hotloop."
                )
            while (payload := self._next(file)) is not None:
                self._size = file.tell()
                self._base = self._base or self._size
                arrays, metadata = tensors.load(payload, longest_header=len(payload))
                yield json.loads(metadata["note"]), arrays

    def _next(self, file: BinaryIO) -> bytes | None:
        start, head = file.tell(), file.read(_HEAD_SIZE)
        if len(head) == _HEAD_SIZE and zlib.crc32(head[:12]) == int.from_bytes(head[12:], "little"):
            size, crc = _HEAD.unpack(head[:12])
            if len(payload := file.read(size)) == size and zlib.crc32(payload) == crc:
                return payload
        # A power cut may leave zeros at the end. The first record was whole before it was named.
        if not self._base or file.read().strip(b"\0"):
            raise CheckpointError(
                f"{self._path} is damaged at byte {start}. Restore it from a copy, or cut it "
                "there to give up the later requests."
            )
        return None

    def append(self, record: Record, *, sync: bool) -> None:
        try:
            if self._file is None:
                os.truncate(self._path, self._size)
                self._file = self._path.open("ab")
            size = _write(self._file, record)
            if sync:
                os.fsync(self._file.fileno())
        except OSError:
            self.close()
            with contextlib.suppress(OSError):
                os.truncate(self._path, self._size)
            raise
        self._size += size

    def rewrite(self, record: Record) -> None:
        """Replace the file, in one step, by one whole state."""
        self.close()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._draft.open("wb") as file:
                size = file.write(_MAGIC) + _write(file, record)
                os.fsync(file.fileno())
            os.replace(self._draft, self._path)
        except OSError:
            self._base = self._size  # so that it isn't tried again at every request
            with contextlib.suppress(OSError):
                self._draft.unlink()
            raise
        self._size = self._base = size
        for folder in self._path.parents[:2]:
            _sync_folder(folder)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # it flushes what a failed write left
                file.close()
