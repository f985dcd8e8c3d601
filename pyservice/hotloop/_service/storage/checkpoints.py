"""Whole models as files: named snapshots, and checkpoints on their way to or from a client.

They have the format that `save` writes. A transfer goes through a file so that its size doesn't
count against memory, and so that a slow client never keeps a model waiting.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hotloop import _checkpoint
from hotloop._arrays import Array
from hotloop._service.codec import tensor_reader
from hotloop._service.messages import ApiError

TRANSFERS = "transfers"
"""The folder of a `Spool`, within the state folder."""
LONGEST_HEADER = 2**22
_SUFFIX = ".safetensors"
_ABANDONED_SECONDS = 3600


class Checkpoint(NamedTuple):
    """All that is needed to make a model again."""

    options: Mapping[str, Any]
    arrays: Mapping[str, Array]


def read(path: Path, kind: str, field: str) -> Checkpoint:
    """Return a file's contents, as views that take no memory, or raise a 422 for `field`."""

    def refuse(fault: str) -> ApiError:
        return ApiError(422, "invalid", f"{field} {fault}. Nothing was changed.", field)

    try:
        with path.open("rb") as file:
            data: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        arrays, metadata = tensor_reader.load(data, LONGEST_HEADER)
        if metadata["format"] != _checkpoint.FORMAT:
            raise KeyError("format")
        if int(metadata["version"]) > _checkpoint.VERSION:
            raise refuse("is of a newer format, which needs a newer hotloop")
        if metadata["crc32"] != _checkpoint.checksum(metadata, arrays):
            raise refuse("is damaged: its checksum is wrong")
        if metadata["kind"] != kind:
            raise refuse(f"holds a model of kind {metadata['kind'][:40]!r}, not {kind!r}")
        return Checkpoint(dict(json.loads(metadata["options"])), arrays)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise refuse("is cut short, or is not a hotloop checkpoint") from error


class Spool:
    """A folder for the files that are in transit. Whoever reads one deletes it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def new_file(self) -> Iterator[tuple[BinaryIO, Path]]:
        """Give a file to fill, which is deleted if that fails."""
        if self._folder is not None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.sweep(_ABANDONED_SECONDS)
        descriptor, name = tempfile.mkstemp(_SUFFIX, "hotloop-", self._folder)
        try:
            with open(descriptor, "wb") as file:
                yield file, Path(name)
        except BaseException:
            os.unlink(name)
            raise

    def sweep(self, seconds: float = 0) -> None:
        """Delete the files that a crash left, which are those unchanged for so many `seconds`."""
        for path in self._folder.glob(f"hotloop-*{_SUFFIX}") if self._folder else ():
            with contextlib.suppress(OSError):
                if not seconds or time.time() - path.stat().st_mtime > seconds:
                    path.unlink()


class Archive:
    """One model's files besides its journal. Its snapshots are in `folder`."""

    def __init__(self, folder: Path, spool: Spool) -> None:
        self._folder, self._spool = folder, spool

    def export(self, kind: str, saved: Checkpoint) -> Path:
        """Write a checkpoint for a client to download."""
        with self._spool.new_file() as (file, path):
            file.writelines(_checkpoint.parts_of(kind, *saved))
        return path

    def names(self) -> list[str]:
        """Return the snapshots' names, in order."""
        return sorted(x.name.removesuffix(_SUFFIX) for x in self._folder.glob(f"*{_SUFFIX}"))

    def path_of(self, name: str) -> Path:
        """Return a snapshot's file, or raise a 404."""
        if not (path := self._folder / (name + _SUFFIX)).is_file():
            message = f"There is no snapshot named {name!r}. GET the model's /snapshots lists them."
            raise ApiError(404, "not_found", message, "snapshot")
        return path

    def describe(self, name: str) -> dict[str, Any]:
        """Return a snapshot's name, size and time."""
        status = self.path_of(name).stat()
        taken = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
        return {"name": name, "bytes": status.st_size, "taken": taken}

    def save(self, name: str, kind: str, saved: Checkpoint) -> None:
        """Write a snapshot atomically, in place of any with its name."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._folder / "partial"
        try:
            with partial.open("wb") as file:
                file.writelines(_checkpoint.parts_of(kind, *saved))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._folder / (name + _SUFFIX))
        finally:
            partial.unlink(missing_ok=True)
        _checkpoint.sync_folder(self._folder)
        _checkpoint.sync_folder(self._folder.parent)

    def delete(self, name: str) -> None:
        """Delete a snapshot, or raise a 404."""
        self.path_of(name).unlink()
        _checkpoint.sync_folder(self._folder)

    def clear(self) -> None:
        """Delete every snapshot."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def set_aside(self, journal: Path) -> None:
        """Keep the snapshots of a damaged model beside its `journal`, which has been set aside."""
        with contextlib.suppress(FileNotFoundError):
            self._folder.rename(journal.with_name(f"{journal.name}.snapshots"))
