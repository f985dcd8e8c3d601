"""Refusing what the machine can't hold. The system would grant it, and kill us as it filled."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotloop._arrays import aligned_zeros
from hotloop._errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache  # it reads files, and every conversion of ids asks
def machine_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    if os.name != "posix":  # the first program to be compiled says that this is unsupported
        return sys.maxsize
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(size: int, what: str, remedy: str = "Use a smaller size.") -> None:
    if size > (limit := machine_bytes()):
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, but this machine has "
            f"{limit / 2**30:,.1f} GiB of memory. {remedy}"
        )


def reserve(
    shape: tuple[int, ...],
    dtype: str,
    what: str,
    remedy: str,
    zeros: Callable[[tuple[int, ...], str], Any] = aligned_zeros,
) -> Any:
    """Zeros, or an `InputError` if the system refuses them."""
    try:
        return zeros(shape, dtype)
    except MemoryError as error:
        raise InputError(f"There is not enough memory for {what}. {remedy}") from error
