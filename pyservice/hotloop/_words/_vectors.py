"""`hotloop.WordVectors`: look words up, and find their nearest neighbours."""

from __future__ import annotations

import numbers
import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hotloop._arrays import Array, as_array, as_floats, require_finite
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
Term = Word | ArrayLike
"""A word or a vector."""


class _UnknownWordError(InputError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


def _composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)


class WordVectors:
    """A table with a vector for each word. `vectors[word]` and `word in vectors` look one up.

    Wherever a word is asked for, an integer names a row.

    Args:
        words: Distinct words, or token ids.
        vectors: `[words, dim]` finite numbers, which are held as float32.
        counts: How often the corpus has each word, if that is known.
        losses: The mean loss of each epoch of training, if that is known.

    Example:
        >>> vectors = hotloop.WordVectors(["cat", "dog", "car"], [[3, 4], [4, 3], [-1, 0]])
        >>> vectors["cat"].tolist()
        [3.0, 4.0]
    """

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
        """Open word2vec's text or binary format, GloVe's, or a checkpoint of `embed`.

        The format and any compression are told from the content. A file that can be read but is in
        doubt, such as one that may be cut short, gives a `UserWarning`.

        Args:
            path: The file.
            encoding: That of a file with no byte-order mark. By default it is UTF-8.
            encoding_errors: "strict", "replace" or "ignore", for bytes that don't fit the encoding.

        Example:
            >>> vectors.save("vectors.bin")
            >>> hotloop.WordVectors.load("vectors.bin").words
            ['cat', 'dog', 'car']
        """
        source, encoding = as_path(path), check_encoding(encoding)
        errors = choice("encoding_errors", encoding_errors, ENCODING_ERRORS)
        if not _is_safetensors(source):
            records = read_vectors(source, encoding, errors)
            for message in records.warnings:
                warnings.warn(message, stacklevel=2)
            # The constructor refuses numbers that are not finite, but a file's are kept.
            loaded = cls(records.words, np.zeros((len(records.words), 1), np.float32))
            loaded.vectors = records.table
            return loaded
        model = load_model(source)
        words, counts = model.vocabulary
        return cls(range(len(counts)) if words is None else words, model.center, counts)

    def save(self, path: StrPath, binary: bool | None = None) -> None:
        """Write word2vec's format, atomically.

        Args:
            path: The file. It is compressed if its name ends in .gz, .bz2 or .xz.
            binary: Whether to write the binary format. By default, a name ending in .bin decides.

        Example:
            >>> vectors.save("vectors.txt.gz")
        """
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
        """Return a word's row. An unknown word raises an `InputError` that is also a `KeyError`.

        Args:
            word: The word, whose accents may be composed or decomposed.

        Example:
            >>> vectors.index("dog")
            1
        """
        if (row := self._find(word)) is not None:
            return row
        if not isinstance(word, str):
            raise _UnknownWordError(f"There is no row {word}: the table has {len(self):,}, from 0.")
        folded = _composed(word.strip()).casefold()
        alike = next((known for known in self._rows if known.casefold() == folded), None)
        hint = f"Try {alike!r}." if alike else "It may be rarer in the corpus than --min-count."
        raise _UnknownWordError(f"{word!r} is not among the {len(self):,} words. {hint}")

    def similarity(self, first: Word, second: Word) -> float:
        """Return the cosine similarity of two words.

        Args:
            first, second: The words.

        Example:
            >>> round(vectors.similarity("cat", "dog"), 2)
            0.96
        """
        return float(self._direction(self.index(first)) @ self._direction(self.index(second)))

    def most_similar(
        self,
        positive: Term | Iterable[Term],
        negative: Term | Iterable[Term] = (),
        topn: int = 10,
    ) -> list[tuple[Word, float]]:
        """Return the words nearest to the sum of `positive` less `negative`, with their cosines.

        As in gensim, a word counts as its unit vector and is left out of the result, while a vector
        counts as it is.

        Args:
            positive: A word, a vector of floats, or a list of either, to add up.
            negative: The same, to subtract.
            topn: The most words to return.

        Example:
            >>> [word for word, _ in vectors.most_similar("cat")]
            ['dog', 'car']
            >>> vectors.most_similar([-2.0, 0.0], topn=1)
            [('car', 1.0)]
        """
        topn = whole("topn", topn, 1, 2**62)
        added, added_rows = self._sum("positive", positive)
        taken, taken_rows = self._sum("negative", negative)
        if not (query := added - taken).any():
            raise InputError(
                "The query adds up to nothing. Give a word or a vector in positive only."
            )
        norms = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors, dtype=np.float64))
        norms[added_rows + taken_rows] = 0
        rows = np.flatnonzero(np.isfinite(norms) & (norms > 0))
        unit = (query / np.linalg.norm(query)).astype(np.float32)
        with np.errstate(invalid="ignore"):  # in the rows that are left out
            cosines = (self.vectors @ unit)[rows] / norms[rows]
        best = np.argsort(-cosines, kind="stable")[:topn]
        return [(self.words[rows[i]], float(cosines[i])) for i in best]

    def to_torch(self, freeze: bool = True) -> torch.nn.Embedding:
        """Return a copy of the table as a torch layer. `index` gives a word's id in it.

        Args:
            freeze: Whether the layer's weights are left out of training.

        Example:
            >>> vectors.to_torch()
            Embedding(3, 2)
        """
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

    def _sum(self, name: str, terms: Any) -> tuple[Array, list[int]]:
        """Add up words' unit vectors and other vectors as they are. Return the words' rows too."""
        if _is_sequence(terms) and not hasattr(terms, "ndim"):
            terms = list(terms)
        total, rows = np.zeros(self.vectors.shape[1]), []
        for term in terms if _is_sequence(terms) and not _is_vector(terms) else [terms]:
            if _is_sequence(term):
                vector = as_floats(name, as_array(name, term), np.float32)
                if vector.shape != total.shape:
                    raise InputError(
                        f"{name} has a vector of shape {vector.shape}, but the table's have "
                        f"{len(total)} numbers."
                    )
                require_finite(name, vector)
                total += vector
            else:
                rows.append(self.index(term))
                total += self._direction(rows[-1])
        return total, rows

    def _direction(self, row: int) -> Array:
        vector: Array = self.vectors[row].astype(np.float64)
        require_finite(f"vectors[{self.words[row]!r}]", vector)
        if not vector.any():
            raise InputError(
                f"The vector of {self.words[row]!r} is zero, as that of an id which was too rare "
                "to train is, so nothing is similar to it."
            )
        vector /= np.linalg.norm(vector)
        return vector


def _is_sequence(value: object) -> bool:
    return np.iterable(value) and not isinstance(value, str | bytes)


def _is_vector(values: Any) -> bool:
    """Whether a sequence holds floats. One of integers names rows."""
    if hasattr(values, "ndim"):
        return bool(values.ndim == 1) and "float" in str(values.dtype)
    is_numeric = all(isinstance(x, numbers.Real) for x in values)
    return is_numeric and not all(isinstance(x, numbers.Integral) for x in values)


def _is_safetensors(path: Path) -> bool:
    try:
        if not os.path.isfile(path):  # a pipe would lose what is read here
            return False
        with path.open("rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False
