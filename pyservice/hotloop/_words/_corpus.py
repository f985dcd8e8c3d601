"""Telling the kinds of corpus apart, and cutting any of them into pieces to train on."""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._arrays import Array, as_array
from hotloop._checkpoint import as_path
from hotloop._errors import InputError, InputTypeError
from hotloop._words import _ids
from hotloop._words._files import corpus_files
from hotloop._words._settings import Settings
from hotloop._words._text import TextCorpus
from hotloop._words._tokens import TokenCorpus, lines_of
from hotloop._words._vocabulary import Corpus

_PATH = (str, os.PathLike)


def open_corpus(corpus: Any, settings: Settings, outputs: Collection[Path]) -> Corpus:
    opened = _by_kind(corpus, settings, outputs)
    if not isinstance(opened, TextCorpus) and (settings.lowercase or settings.encoding):
        raise InputError("lowercase and encoding are for text files. Leave them out.")
    for name in ("vocab", "separator"):
        if not isinstance(opened, _ids.IdCorpus) and getattr(settings, name) is not None:
            raise InputError(f"{name} is for token ids, but the corpus holds words. Leave it out.")
    return opened


def _by_kind(corpus: Any, settings: Settings, outputs: Collection[Path]) -> Corpus:
    if isinstance(corpus, _PATH):
        corpus = [corpus]
    listed = isinstance(corpus, list | tuple) and len(corpus) > 0
    if listed and all(isinstance(path, _PATH) for path in corpus):
        return _from_files(corpus_files([as_path(path) for path in corpus], outputs), settings)
    holds_objects = isinstance(corpus, np.ndarray) and corpus.dtype.kind in "OU"
    is_array = hasattr(corpus, "__dlpack__") and not holds_objects
    if is_array or (listed and isinstance(corpus[0], numbers.Number)):
        return _ids.IdCorpus(_ids.from_array(as_array("corpus", corpus)), settings)
    if isinstance(corpus, Iterator):
        raise InputTypeError(
            "corpus is an iterator, which can be read only once, but each epoch reads it again. "
            "Pass a path, a list, or an object whose __iter__ starts from the beginning."
        )
    if isinstance(corpus, bytes) or not np.iterable(corpus):
        raise InputTypeError(
            f"corpus is of type {type(corpus).__name__}, but it must be paths, lists of words, or "
            "token ids."
        )
    first = next((next(iter(line)) for line in lines_of(corpus) if len(line)), "")
    if isinstance(first, numbers.Number) or hasattr(first, "__dlpack__"):
        return _ids.IdCorpus(_ids.from_lines(corpus), settings)
    return TokenCorpus(corpus, settings)


def _from_files(files: Sequence[Path], settings: Settings) -> Corpus:
    arrays = [path for path in files if path.suffix.lower() == ".npy"]
    if not arrays:
        return TextCorpus(files, settings)
    if len(arrays) < len(files):
        text = next(path for path in files if path not in arrays)
        raise InputError(f"{arrays[0]} holds token ids, but {text} does not. Name one kind only.")
    return _ids.IdCorpus(_ids.from_files(files), settings)


def pieces(parts: Iterable[Array], size: int) -> Iterator[Array]:
    """The ids in arrays of at most `size`, cut at line ends unless a line is longer than that.

    The cuts depend on the words and lines alone: not on empty lines, or on how `parts` are divided.
    """
    held = np.zeros(0, np.int32)
    for part in parts:
        held = np.concatenate((held, part))
        is_word = held >= 0
        held = held[is_word | np.concatenate(([False], is_word))[:-1]]
        while len(held) > size:
            ends = np.flatnonzero(held[: size + 1] < 0)
            cut = ends[-1] if len(ends) else size
            yield held[:cut]
            held = held[cut + bool(len(ends)) :]
    if len(held):
        yield held
