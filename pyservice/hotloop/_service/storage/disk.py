"""The state folder: one server at a time, and whether its disk takes writes."""

from __future__ import annotations

import fcntl
import logging
import math
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hotloop._errors import HotloopError

_log = logging.getLogger("hotloop.service")
_PROBE_BYTES = 2**18
_RECENT_SECONDS = 60


def lock_folder(folder: Path) -> BinaryIO:
    """Lock `folder` until the returned file is closed, or the process ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / "lock").open("ab")
    except OSError as error:
        raise HotloopError(f"{folder} can't be the state folder: {error.strerror}.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        message = f"Another server is using {folder}. Stop it, or choose another folder."
        raise HotloopError(message) from error
    return file


class _Failure(NamedTuple):
    reason: str
    size: int
    time: float


class DiskHealth:
    """Logs failed writes, and remembers the latest until the disk works again.

    A server that is not ready gets no requests, so it can't wait for one to succeed. Instead,
    `problem` tries a small write of its own.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failure: _Failure | None = None
        self._logged_at = -math.inf

    @property
    def is_suspect(self) -> bool:
        """Whether a write has failed since `problem` last found the disk working."""
        return self._failure is not None

    def failed(self, path: Path, error: OSError, size: int = 0) -> None:
        """Report a failed write. `size` is the free space that a model needs in order to go on."""
        now, reason = time.monotonic(), error.strerror or str(error)
        if self._failure is None or now - self._logged_at > _RECENT_SECONDS:
            self._logged_at = now
            _log.error("Could not write %s: %s. The disk is full or failing.", path, reason)
        self._failure = _Failure(reason, size, now)

    def freed(self) -> None:
        """Report that a model was deleted, so that the space which it needed is no longer due."""
        if (failure := self._failure) is not None:
            self._failure = failure._replace(size=0)

    def problem(self) -> str | None:
        """Return why changes can't be stored, or `None` if they can. It may block on the disk."""
        if (failure := self._failure) is None:
            return None
        # One oversized request must not keep the server unready for ever.
        needed = failure.size if time.monotonic() - failure.time < _RECENT_SECONDS else 0
        if not self._has_room(needed):
            return (
                f"The state folder's disk is full or failing: {failure.reason}. "
                "Free some space on it, or delete a model."
            )
        if self._failure is failure:
            self._failure = None
            _log.warning("The disk of %s takes writes again.", self._folder)
        return None

    def _has_room(self, size: int) -> bool:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                file.write(os.urandom(_PROBE_BYTES))  # A file system might compress zeros away.
                file.flush()
                os.fsync(file.fileno())
            return shutil.disk_usage(self._folder).free >= size
        except OSError:
            return False
