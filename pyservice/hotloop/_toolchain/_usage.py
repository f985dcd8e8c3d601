"""Marking a folder of the cache as in use, and removing one that is not.

A process holds a shared lock on a file in each folder that it uses, until it ends. Removal takes
the same lock exclusively. The file's modification time tells when the folder was last used.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_MARK = "in-use"
DISCARDED = ".discarded"
"""The ending of a folder whose removal has begun."""

_held: dict[Path, int] = {}


def hold(folder: Path, *, create: bool = False) -> None:
    """Keep `folder` from being removed while this process lives. Look at its contents afterwards.

    A missing folder is left missing, unless `create` is set. Where a lock can't be had, as in a
    read-only cache, this does nothing.
    """
    import fcntl

    mark = folder / _MARK
    with contextlib.suppress(OSError):
        # A removal may have taken the folder away while this waited for the lock.
        while folder not in _held or not _is_same_file(_held[folder], mark):
            if create:
                folder.mkdir(parents=True, exist_ok=True)
            _held[folder] = descriptor = os.open(mark, os.O_RDONLY | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(mark)


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def last_use(folder: Path) -> float:
    """Return when a process last started with `folder`, or else when it was last changed."""
    try:
        return (folder / _MARK).stat().st_mtime
    except OSError:
        return folder.lstat().st_mtime


def is_in_use(folder: Path) -> bool:
    """Return whether a running process uses `folder`, or is filling it."""
    with _claimed(folder, create=False) as is_free:
        return not is_free


def remove(folder: Path) -> bool:
    """Remove `folder` unless it is in use, and return whether it is gone."""
    if folder.is_symlink():  # What it points to may belong to another cache.
        folder.unlink()
        return True
    discarded = folder.with_name(f"{folder.name}.{os.urandom(6).hex()}{DISCARDED}")
    with _claimed(folder, create=True) as is_free:
        if not is_free:
            return False
        # In one step, so that nobody finds half a folder if the rest is interrupted.
        with contextlib.suppress(FileNotFoundError):
            folder.rename(discarded)
    shutil.rmtree(discarded, ignore_errors=True)
    return True


@contextlib.contextmanager
def _claimed(folder: Path, *, create: bool) -> Iterator[bool]:
    """Try to take the users' lock and the installer's, and yield whether both were free."""
    import fcntl

    locks = {
        folder.with_name(f"{folder.name}.lock"): 0,
        folder / _MARK: os.O_CREAT if create else 0,
    }
    is_free = True
    with contextlib.ExitStack() as stack:
        for path, flags in locks.items():
            try:
                descriptor = os.open(path, os.O_RDWR | flags, 0o666)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_free = False
                break
            except OSError as error:
                if create and not isinstance(error, FileNotFoundError):
                    raise
        yield is_free
