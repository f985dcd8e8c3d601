"""Keeping a model whole: a lock that a forked child can't hang on, and writes that finish."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hotloop._errors import HotloopError

_locks: weakref.WeakSet[ModelLock] = weakref.WeakSet()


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
        self._lock = threading.RLock()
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
