"""Words and their vectors."""

from __future__ import annotations

import numbers
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop._arrays import Array, as_floats, require_finite
from hotloop._checkpoint import StrPath, as_path
from hotloop._errors import InputError, InputTypeError, SetupError
from hotloop._settings import choice, flag, whole
from hotloop._words._files import ENCODING_ERRORS, check_encoding
from hotloop._words._model import load_model
from hotloop._words._reading import read_vectors
from hotloop._words._writing import write_vectors

if TYPE_CHECKING:
    import torch

Word = str | int


class _UnknownWordError(InputError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


def _composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)


class WordVectors:
    """A table with a row for each word. Wherever a word is asked for, an integer names a row."""

    def __init__(
        self,
        words: Iterable[Word],
        vectors: Any,
        counts: Array | None = None,
        losses: Sequence[float] = (),
    ) -> None:
        self.words: list[Word] = list(words)
        """In the table's order. For token ids, the ids."""
        self.vectors: Array = as_floats("vectors", vectors, np.float32)
        """`[words, dim]`, float32."""
        self.counts = counts
        """How often the corpus has each word, if that is known."""
        self.losses = list(losses)
        """The mean loss of each epoch of the call that trained them."""
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.words) or not self.vectors.size:
            raise InputError(
                f"vectors has shape {self.vectors.shape}, but it must be [{len(self.words)}, dim]: "
                "a row for each word, and at least one."
            )
        require_finite("vectors", self.vectors)
        self._rows = {str(word): row for row, word in enumerate(self.words)}
        if len(self._rows) < len(self.words):
            twice = next(x for row, x in enumerate(self.words) if self._rows[str(x)] != row)
            raise InputError(f"words has {twice!r} twice, but each must be there once.")
        for word, row in list(self._rows.items()):
            if not word.isascii():
                self._rows.setdefault(_composed(word), row)

    @classmethod
    def load(
        cls, path: StrPath, *, encoding: str | None = None, encoding_errors: str = "strict"
    ) -> WordVectors:
        """Open word2vec's text or binary format, GloVe's, or a checkpoint of `embed`."""
        source, encoding = as_path(path), check_encoding(encoding)
        errors = choice("encoding_errors", encoding_errors, ENCODING_ERRORS)
        if not _is_safetensors(source):
            return cls(*read_vectors(source, encoding, errors))
        model = load_model(source)
        words, counts = model.vocabulary
        return cls(range(len(counts)) if words is None else words, model.center, counts)

    def save(self, path: StrPath, binary: bool | None = None) -> None:
        """Write word2vec's format, in one step. By default it is binary if `path` ends in .bin."""
        binary = None if binary is None else flag("binary", binary)
        write_vectors(as_path(path), [str(word) for word in self.words], self.vectors, binary)

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[Word]:
        return iter(self.words)

    def __contains__(self, word: Word) -> bool:
        return self._find(word) is not None

    def __getitem__(self, word: Word) -> Array:
        row: Array = self.vectors[self.index(word)]
        return row

    def __repr__(self) -> str:
        return f"<WordVectors: {len(self):,} words, dim {self.vectors.shape[1]}>"

    def index(self, word: Word) -> int:
        """The row of a word, whichever Unicode form its accents have."""
        if (row := self._find(word)) is not None:
            return row
        if not isinstance(word, str):
            raise _UnknownWordError(f"There is no row {word}: the table has {len(self):,}, from 0.")
        folded = _composed(word.strip()).casefold()
        alike = next((known for known in self._rows if known.casefold() == folded), None)
        hint = f"Try {alike!r}." if alike else "It may be rarer in the corpus than --min-count."
        raise _UnknownWordError(f"{word!r} is not among the {len(self):,} words. {hint}")

    def similarity(self, first: Word, second: Word) -> float:
        """The cosine of the angle between two words' vectors."""
        return float(self._direction(self.index(first)) @ self._direction(self.index(second)))

    def most_similar(
        self,
        positive: Word | Iterable[Word],
        negative: Word | Iterable[Word] = (),
        topn: int = 10,
    ) -> list[tuple[Word, float]]:
        """The other words nearest to the sum of `positive` less `negative`, with their cosines."""
        topn = whole("topn", topn, 1, 2**62)
        added, taken = self._indices(positive), self._indices(negative)
        query = np.zeros(self.vectors.shape[1])
        query += sum(map(self._direction, added)) - sum(map(self._direction, taken))
        if not query.any():
            raise InputError(
                "The words add up to nothing. Name one in positive, and not in negative."
            )
        norms = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors, dtype=np.float64))
        norms[added + taken] = 0
        rows = np.flatnonzero(norms)
        unit = (query / np.linalg.norm(query)).astype(np.float32)
        cosines = (self.vectors @ unit)[rows] / norms[rows]
        best = np.argsort(-cosines, kind="stable")[:topn]
        return [(self.words[rows[i]], float(cosines[i])) for i in best]

    def to_torch(self, freeze: bool = True) -> torch.nn.Embedding:
        """A copy of the table as a layer. `index` gives a word's id in it."""
        try:
            import torch
        except ImportError as error:
            raise SetupError("torch is not installed. Run: pip install torch") from error
        layer: torch.nn.Embedding = torch.nn.Embedding.from_pretrained(  # type: ignore[no-untyped-call]
            torch.from_numpy(self.vectors.copy()), freeze=flag("freeze", freeze)
        )
        return layer

    def _find(self, word: object) -> int | None:
        if isinstance(word, str):
            return self._rows.get(word, self._rows.get(_composed(word)))
        if isinstance(word, bool) or not isinstance(word, numbers.Integral):
            raise InputTypeError(f"A word is a str, or an integer for its row, not {word!r}.")
        return int(word) if 0 <= int(word) < len(self) else None

    def _indices(self, words: Any) -> list[int]:
        several = np.iterable(words) and not isinstance(words, str | bytes)
        return [self.index(word) for word in (words if several else [words])]

    def _direction(self, row: int) -> Array:
        vector: Array = self.vectors[row].astype(np.float64)
        if not vector.any():
            raise InputError(
                f"The vector of {self.words[row]!r} is zero, as that of an id which was too rare "
                "to train is, so nothing is similar to it."
            )
        vector /= np.linalg.norm(vector)
        return vector


def _is_safetensors(path: Path) -> bool:
    try:
        if not os.path.isfile(path):  # a pipe would lose what is read here
            return False
        with path.open("rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False
