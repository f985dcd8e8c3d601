"""Small files in the cache that let a later start skip finished work."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import SetupError
from ._steps import announce


def digest(*parts: object) -> str:
    """A short name for a combination of values."""
    return hashlib.sha256(json.dumps([str(part) for part in parts]).encode()).hexdigest()[:16]


def file_state(path: str | Path) -> str:
    """Text that changes when a small file is edited, replaced or removed."""
    # Not by its time of change, which an image's layers and most archives round.
    try:
        with open(path, "rb") as file:
            return f"{path} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError:
        return f"{path} missing"


def read_record(path: Path) -> dict[str, Any]:
    """The record at `path`; empty if it is missing or damaged, so that the work is done again."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Replace the record in one step. A cache that can't take it costs only time."""
    draft = path.with_name(f"{path.name}.{os.urandom(6).hex()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=2))
        draft.replace(path)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder`, and keep other processes out of it. The lock dies with its holder."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        announce(f"waiting for another process that is working in {folder}")
        lock.acquire()
    except OSError as error:
        raise SetupError(
            f"Can't write to {folder} ({error.strerror}). Set HOTLOOP_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()
