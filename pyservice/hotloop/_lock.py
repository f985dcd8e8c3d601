"""Keeping a model whole: a lock that a forked child can't hang on, and writes that finish."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hotloop._errors import HotloopError

_locks: weakref.WeakSet[ModelLock] = weakref.WeakSet()

WITH_CAN_LEAK = sys.version_info >= (3, 14)
"""Whether Ctrl-C can come between an `__enter__` written in C and its block, skipping `__exit__`.

That is CPython's issue gh-148874. An `__enter__` written in Python can catch that Ctrl-C itself.
`__exit__` must stay in C, since Ctrl-C can come as any Python function begins.
"""


class _LeakproofLock(_thread.RLock):  # type: ignore[misc]
    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise


def reentrant_lock() -> _thread.RLock:
    """Return a lock that no Ctrl-C in a `with` statement leaves held."""
    return _LeakproofLock() if WITH_CAN_LEAK else threading.RLock()


def to_completion(write: Callable[..., None], *arguments: Any) -> None:
    """Call `write`, which must be safe to repeat, so that Ctrl-C can't leave it half done."""
    try:
        write(*arguments)
    except BaseException:
        write(*arguments)
        raise


class ModelLock:
    """Re-entrant, so that a signal handler, which runs between steps, can save the model."""

    def __init__(self) -> None:
        self._lock = reentrant_lock()
        self._orphaned = False
        _locks.add(self)

    def held(self) -> AbstractContextManager[object]:
        """The lock, for a `with` statement."""
        if self._orphaned:
            raise HotloopError(
                "This process was forked while another thread was using the model, so its copy "
                "may be half updated. Use the 'spawn' start method."
            )
        return self._lock

    def _after_fork(self) -> None:
        self._orphaned = not self._lock.acquire(blocking=False)
        if not self._orphaned:
            self._lock.release()


def _after_fork() -> None:
    for lock in _locks:
        lock._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
