"""A corpus of lists of words, which are taken exactly as they are."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputTypeError
from hotloop._words._native import LINE_END
from hotloop._words._settings import Settings
from hotloop._words._vocabulary import Vocabulary, frequent, ranked

_BATCH = 1 << 16
_END = object()
_UNKNOWN = LINE_END - 1


def lines_of(corpus: Iterable[Any]) -> Iterator[Any]:
    """The corpus's lines, each of which has a length."""
    for index, line in enumerate(corpus):
        if type(line) is list:
            yield line
        elif isinstance(line, str | bytes | Mapping | Set) or not np.iterable(line):
            hint = " Split it, as in line.split()." if isinstance(line, str) else ""
            raise InputTypeError(
                f"corpus[{index}] is of type {type(line).__name__}, but each line must be a list "
                f"of words or of ids.{hint}"
            )
        else:
            yield line if hasattr(line, "__len__") else list(line)


class TokenCorpus:
    def __init__(self, lines: Iterable[Any], settings: Settings) -> None:
        self._lines, self._settings = lines, settings
        self._paired = False

    def count(self) -> Vocabulary:
        found: Counter[Any] = Counter()
        for batch in self._batches():
            try:
                found.update(batch)
            except TypeError as error:
                raise InputTypeError(f"A word of the corpus is not a str ({error}).") from error
        del found[_END]
        for word in found:
            if not isinstance(word, str):
                raise InputTypeError(f"The corpus has words, but also {word!r}, which is no str.")
        words, counts = list(found), np.fromiter(found.values(), np.int64, len(found))
        kept = frequent(counts, self._paired, self._settings)
        return ranked((str(words[i]) for i in kept), counts[kept], self._settings)

    def read(self, vocabulary: Vocabulary) -> Iterator[Array]:
        rows: dict[object, int] = dict(zip(vocabulary.words or (), itertools.count()))
        rows[_END] = LINE_END
        for batch in self._batches():
            ids = np.fromiter(
                map(rows.get, batch, itertools.repeat(_UNKNOWN)), np.int32, len(batch)
            )
            yield ids[ids != _UNKNOWN]

    def _batches(self) -> Iterator[list[Any]]:
        words = itertools.chain.from_iterable(self._ended_lines())
        while batch := list(itertools.islice(words, _BATCH)):
            yield batch

    def _ended_lines(self) -> Iterator[Any]:
        for line in lines_of(self._lines):
            self._paired = self._paired or len(line) > 1
            yield line
            yield (_END,)
