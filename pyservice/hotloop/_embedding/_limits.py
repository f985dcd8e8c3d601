"""Sizes that are refused before anything is allocated or compiled."""

from hotloop._errors import InputError

MAX_DIM = 2**16
MAX_PAIRS = 2**24
MAX_BATCH_ELEMENTS = 2**27


def require_batch(pairs: int, dim: int) -> None:
    """Refuse a batch whose gathered rows, of which the engine keeps a few sets, are too large."""
    most = min(MAX_PAIRS, MAX_BATCH_ELEMENTS // dim)
    if pairs > most:
        raise InputError(
            f"center_ids has {pairs} pairs in one batch, but the most at dim {dim} is {most}. "
            "Split the batch."
        )
