"""The vocabulary, which the first pass over a corpus counts, and what any corpus provides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._words._settings import Settings


class Vocabulary(NamedTuple):
    words: list[str] | None
    """`None` for token ids, which are their own rows."""
    counts: Array
    """For each row. An id that is not trained has 0."""


class Corpus(Protocol):
    def count(self) -> Vocabulary:
        """Read the corpus once, and return its vocabulary."""

    def read(self, vocabulary: Vocabulary) -> Iterator[Array]:
        """Yield the corpus in int32 arrays of rows and `LINE_END`s, without unknown words."""


def has_neighbours(ids: Array, previous: int) -> bool:
    """Whether a line has two words. `previous` is the id that came before these."""
    is_word = np.concatenate(([previous], ids)) >= 0
    return bool((is_word[1:] & is_word[:-1]).any())


def frequent(counts: Array, paired: bool, settings: Settings) -> Array:
    """Return the indices of the `counts` that reach `min_count`. Refuse a corpus with no pairs."""
    if not counts.any():
        raise InputError("The corpus is empty: it has no words.")
    if not paired:
        raise InputError(
            "No line of the corpus has two words, and windows stop at line ends. Put a sentence "
            "or a document on each line, with spaces between its words."
        )
    if counts.max() < settings.min_count:
        raise InputError(
            f"No word occurs {settings.min_count} times: the commonest occurs {counts.max()}. "
            "Lower --min-count. Words are split at spaces, so segment text that has none."
        )
    return np.flatnonzero(counts >= max(1, settings.min_count))


def ranked(words: Iterable[str], counts: Array, settings: Settings) -> Vocabulary:
    """Sort words by falling count, and then by spelling, so that line order plays no part."""
    pairs = sorted(zip((-counts).tolist(), words, strict=True))[: settings.max_vocab]
    return Vocabulary([word for _, word in pairs], np.array([-n for n, _ in pairs], np.int64))
