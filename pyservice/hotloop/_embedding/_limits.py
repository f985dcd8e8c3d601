"""Sizes that are refused before anything is allocated or compiled."""

import functools

from hotloop._errors import InputError
from hotloop._sac.memory import machine_bytes

MAX_DIM = 2**16
MAX_PAIRS = 2**24
MAX_BATCH_ELEMENTS = 2**27

_machine_bytes = functools.cache(machine_bytes)  # it reads files, and every conversion asks


def require_batch(pairs: int, dim: int) -> None:
    """Refuse a batch whose gathered rows, of which the engine keeps a few sets, are too large."""
    most = min(MAX_PAIRS, MAX_BATCH_ELEMENTS // dim)
    if pairs > most:
        raise InputError(
            f"center_ids has {pairs} pairs in one batch, but the most at dim {dim} is {most}. "
            "Split the batch."
        )


def require_memory(what: str, size: int) -> None:
    """Refuse `size` bytes if they exceed the machine's memory."""
    if size > (limit := _machine_bytes()):
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, but this machine has "
            f"{limit / 2**30:.1f} GiB. Use a smaller size."
        )
