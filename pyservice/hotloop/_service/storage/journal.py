"""A model's write-ahead log: a checkpoint of the whole model, then what each request changed.

A crash can leave the last write unfinished, or torn. That request was never acknowledged, so it is
safe to drop. Damage looks much the same, but dropping it would lose acknowledged work. The commit
mark at the start of the file tells the two apart. It is written after each sync, and so never
claims more than the disk holds: a fault before the mark is damage, and one after it a torn write.

The mark needs no sync of its own. If a power cut loses its last update, the record that it would
have covered is on the disk all the same, and is read like any other.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hotloop._checkpoint import sync_folder
from hotloop._errors import CheckpointError
from hotloop._service.storage import records
from hotloop._service.storage.disk import DiskHealth
from hotloop._service.storage.records import MAGIC, MARK_BYTES, MARK_OFFSET, VERSION, Record

_log = logging.getLogger("hotloop.service")
# Without this slack, a small model would be compacted at every other request.
_SLACK_BYTES = 2**22
_SMALL_RECORD_BYTES = 2**17


class DamagedJournalError(CheckpointError):
    """A journal lacks data that was acknowledged. The message names no path, for clients' sake."""


class Journal:
    """The file `journal` in a model's folder. A write that raises `OSError` changes nothing."""

    def __init__(self, folder: Path, disk: DiskHealth) -> None:
        self.path, self._partial, self._disk = folder / "journal", folder / "journal.partial", disk
        self._file: BinaryIO | None = None
        self._version = VERSION
        self._size = self._marked = 0
        self._compact_at = _SLACK_BYTES

    @property
    def needs_compaction(self) -> bool:
        """Whether it is time to replace the file by one checkpoint."""
        return self._size > self._compact_at

    @property
    def compacts_soon(self) -> bool:
        """Whether even a small record might bring on a compaction."""
        return self._size + _SMALL_RECORD_BYTES > self._compact_at

    def read(self, *, up_to_damage: bool = False) -> Iterator[Record]:
        """Yield the records in order, and cut off a torn last write.

        Damage raises `DamagedJournalError`, and leaves the file as it is. With `up_to_damage`,
        the records before it are yielded instead, and the caller must then `rewrite` the file.
        """
        self.close()
        with contextlib.suppress(OSError):
            self._partial.unlink()
        self._size = self._marked = 0
        self._version, self._compact_at = VERSION, _SLACK_BYTES
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file_bytes = os.fstat(file.fileno()).st_size
            mark, count, fault = self._read_header(file), 0, None
            while fault is None and (file.tell() < file_bytes or not count):
                try:
                    record = records.read(file, file_bytes, self._version)
                except records.BadRecordError as error:
                    fault = error
                    continue
                self._size, count = file.tell(), count + 1
                if count == 1 and self._version == VERSION:
                    self._compact_at += 2 * self._size
                yield record
            if not count:
                raise DamagedJournalError("its checkpoint, the first record, is cut or altered")
            if damage := self._damage(file, mark, fault):
                if up_to_damage:
                    return
                raise DamagedJournalError(
                    f"{damage}. Its checkpoint is intact, with {count - 1:,} of the later changes"
                )
        self._repair(mark, file_bytes)

    def _read_header(self, file: BinaryIO) -> int | None:
        """Read the format's version, and return the commit mark if there is a valid one."""
        line = file.read(MARK_OFFSET)
        versions = [version for version, magic in MAGIC.items() if line == magic]
        if not versions:
            if any(magic.startswith(line) for magic in MAGIC.values()):
                raise DamagedJournalError(f"it is cut short, to {len(line)} bytes")
            if line.startswith(b"hotloop journal ") and line[16:17].isdigit():
                raise DamagedJournalError(
                    "it is of a newer format, which needs a newer hotloop, or its first line is "
                    "altered"
                )
            raise DamagedJournalError("its first line is not a journal's")
        (self._version,) = versions
        if self._version < VERSION:
            self._compact_at = 0  # The first change upgrades the file.
            return None
        return records.decode_mark(file.read(MARK_BYTES))

    def _damage(
        self, file: BinaryIO, mark: int | None, fault: records.BadRecordError | None
    ) -> str | None:
        """Say how the file is damaged after its last good record, or `None` if at worst torn."""
        if mark is not None:
            if self._size >= mark:
                return None
            if fault is None or fault.is_cut:
                return f"it is cut short of the {mark:,} bytes that were acknowledged"
        elif fault is None:
            return None
        elif self._version == 1:
            # With no mark, only the fault's look can tell: a crash leaves a short or blank tail.
            file.seek(self._size)
            blocks = iter(lambda: file.read(2**20), b"")
            if fault.is_cut or not any(block.strip(b"\0") for block in blocks):
                return None
        return f"the record at byte {self._size:,} fails its checksum"

    def _repair(self, mark: int | None, file_bytes: int) -> None:
        """Log and cut off a torn write, and bring the commit mark up to date."""
        torn = file_bytes - self._size
        self._marked = mark or 0
        if mark is None and (torn or self._version > 1):
            found = (
                f"its last {torn:,} bytes are not a whole record, and were dropped. A crash during "
                "a write does that, but in format 1 so does a file that was cut short"
                if torn
                else "its commit mark is damaged, but every record is intact"
            )
            try:
                kept = f"The file is kept as {self.keep_copy().name}."
            except OSError as error:
                kept = f"The file could not be copied: {error.strerror}."
            _log.warning("%s: %s. %s", self.path, found, kept)
        elif torn:
            _log.warning(
                "%s: dropped a torn last write of %d bytes, which was never synced.",
                self.path,
                torn,
            )
        if torn or (self._version > 1 and self._marked != self._size):
            with contextlib.suppress(OSError):  # The model can still be read from a failing disk.
                self._commit(self._opened())

    def _opened(self) -> BinaryIO:
        if self._file is None:
            os.truncate(self.path, self._size)
            self._file = self.path.open("r+b")
            self._file.seek(self._size)
        return self._file

    def append(self, record: Record, *, sync: bool) -> None:
        """Add a record. Without `sync`, it survives a kill but perhaps not a power cut."""
        parts = records.encode(record, self._size, self._version)
        before, size = self._size, sum(map(len, parts))
        try:
            file = self._opened()
            file.writelines(parts)
            file.flush()
            self._size += size
            if sync:
                self._commit(file)
        except OSError as error:
            self._size = before
            self._close_file()
            with contextlib.suppress(OSError):
                os.truncate(self.path, before)
            self._disk.failed(self.path, error, size)
            raise

    def _commit(self, file: BinaryIO) -> None:
        os.fsync(file.fileno())
        if self._version > 1:
            with contextlib.suppress(OSError):  # The records are safe, and a mark may lag.
                os.pwrite(file.fileno(), records.encode_mark(self._size), MARK_OFFSET)
                self._marked = self._size

    def rewrite(self, checkpoint: Record) -> None:
        """Replace the file atomically by one that holds only `checkpoint`."""
        parts = records.encode(checkpoint, MARK_OFFSET + MARK_BYTES, VERSION)
        size = MARK_OFFSET + MARK_BYTES + sum(map(len, parts))
        self.close()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._partial.open("wb") as file:
                file.writelines([MAGIC[VERSION], records.encode_mark(size), *parts])
                file.flush()
                os.fsync(file.fileno())
            os.replace(self._partial, self.path)
        except OSError as error:
            self._compact_at = 2 * self._size + _SLACK_BYTES  # or every request would try again
            with contextlib.suppress(OSError):
                self._partial.unlink()
            self._disk.failed(self._partial, error)
            raise
        self._version, self._size, self._marked = VERSION, size, size
        self._compact_at = 2 * size + _SLACK_BYTES
        for folder in self.path.parents[:3]:
            sync_folder(folder)

    def remove(self) -> None:
        """Delete the file, which needs no free space."""
        self._close_file()
        self.path.unlink(missing_ok=True)
        self._size = self._marked = 0
        sync_folder(self.path.parent)
        self._disk.freed()

    def keep_copy(self) -> Path:
        """Copy a damaged file to a name that the server never deletes, and return that."""
        kept = self._name_to_keep()
        try:
            shutil.copyfile(self.path, self._partial)
            with self._partial.open("rb") as file:
                os.fsync(file.fileno())
            os.replace(self._partial, kept)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._partial.unlink()
            self._disk.failed(kept, error)
            raise
        return kept

    def set_aside(self) -> Path:
        """Rename a damaged file likewise, which needs no free space."""
        kept = self.path.replace(self._name_to_keep())
        self._size = self._marked = 0
        sync_folder(self.path.parent)
        return kept

    def _name_to_keep(self) -> Path:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
        return self.path.with_name(f"journal.damaged-{stamp}.{nanoseconds:09}Z")

    def close(self) -> None:
        """Sync what was appended without a sync, and close the file."""
        if self._file is not None and self._marked != self._size:
            with contextlib.suppress(OSError):
                self._commit(self._file)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # Closing flushes what a failed write left.
                file.close()
