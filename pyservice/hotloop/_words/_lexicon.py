"""Splitting text into words and numbering them, in Julia, on NumPy's memory."""

from __future__ import annotations

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._memory import require_memory
from hotloop._words import _native

LONGEST_WORD = 1000
"""In bytes of UTF-8. What is longer is no word, and is skipped."""

_MOST_WORDS = 2**30
_PADDING = b" " * 8  # Julia reads eight bytes at a time
_BYTES_PER_SLOT = 40
_REMEDY = "Remove what is not words, such as numbers and addresses, from the corpus."


class Lexicon:
    """Words, numbered from 0 in the order in which they were first learnt, with their counts."""

    def __init__(self) -> None:
        self._size = np.zeros(1, np.int64)
        self._allocate(16, 0)

    @property
    def counts(self) -> Array:
        return self._counts[: self._size[0]]

    def spell(self, ids: Array) -> list[str]:
        spellings, ends = self._spellings.data, self._starts[ids + 1] - 1
        spans = zip(self._starts[ids].tolist(), ends.tolist(), strict=True)
        return [str(spellings[start:end], "utf-8") for start, end in spans]

    def learn(self, text: bytes) -> Array:
        """Add and count the words of `text`, and return their ids and its line ends."""
        self._make_room(len(text) // 2 + 1, len(text) + 1)
        return self._scan(text, learns=True)

    def look_up(self, text: bytes) -> Array:
        """The ids of the known words of `text`, and its line ends."""
        return self._scan(text, learns=False)

    def _scan(self, text: bytes, learns: bool) -> Array:
        ids = np.empty(len(text) + 1, np.int32)
        return ids[
            : _native.call("scan_words", ids, self._table, text + _PADDING, len(text), learns)
        ]

    def _allocate(self, slots: int, letters: int) -> None:
        self._words_room = slots * 3 // 4
        self._spellings = np.zeros(letters, np.uint8)
        self._starts, self._counts = np.zeros((2, self._words_room + 1), np.int64)
        self._size[0] = 0
        self._table = _native.filled(
            _native.Lexicon,
            slots=np.zeros((slots, 2), np.int64),
            capacity=slots,
            spellings=self._spellings,
            starts=self._starts,
            counts=self._counts,
            size=self._size,
            longest=LONGEST_WORD,
        )

    def _make_room(self, words: int, letters: int) -> None:
        counts = self.counts
        known = self._spellings[: self._starts[len(counts)]]
        words, letters = words + len(counts), letters + len(known)
        if words <= self._words_room and letters <= len(self._spellings):
            return
        if words > _MOST_WORDS:
            raise InputError(f"The corpus has over {_MOST_WORDS:,} distinct words. {_REMEDY}")
        slots = 1 << (words * 4 // 3 + 1).bit_length()
        what = f"Counting over {len(counts):,} distinct words"
        require_memory(slots * _BYTES_PER_SLOT + 3 * letters, what, _REMEDY)
        self._allocate(slots, 2 * letters)
        # Learnt again in the same order, the words get the same ids.
        self._scan(known.tobytes(), learns=True)
        self._counts[: len(counts)] = counts
