"""Small files in the cache that let a later start skip finished work."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import SetupError
from .._lock import to_completion
from ._folders import unwritable
from ._steps import announce


def digest(*parts: object) -> str:
    """Return a short hash of the values, for use as a cache key."""
    return _sha256(json.dumps([str(part) for part in parts]).encode())[:16]


def _sha256(data: bytes) -> str:
    # Imported late: hashlib loads OpenSSL, which can break a later `import juliacall`.
    import hashlib

    return hashlib.sha256(data).hexdigest()


def file_state(path: str | Path) -> str:
    """Return a cache key that changes when a small file is edited, replaced or removed."""
    # By content, since container images and most archives round modification times.
    try:
        return f"{path} {_sha256(Path(path).read_bytes())}"
    except OSError:
        return f"{path} missing"


def read_record(path: Path) -> dict[str, Any]:
    """Return the record at `path`. A missing or damaged one is empty, so its work is redone."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Store a record. If the cache can't be written, the only cost is that the work is repeated."""
    with contextlib.suppress(SetupError):
        replace_file(path, json.dumps(record, indent=2))


def replace_file(path: Path, text: str) -> None:
    """Write a file atomically, so that other processes read either the old text or the new."""
    draft = path.with_name(f"{path.name}.{os.urandom(6).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")
        draft.replace(path)
    except OSError as error:
        raise unwritable(path.parent, error) from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold its file lock, which the system releases if the process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        announce(f"waiting for another process that is working in {folder}")
        lock.acquire()
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        to_completion(lock.release)
