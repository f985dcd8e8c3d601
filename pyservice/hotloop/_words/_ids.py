"""A corpus of token ids: an array, `.npy` files, or lists. An id is its own row of the table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._arrays import Array, as_array
from hotloop._errors import InputError, InputTypeError
from hotloop._memory import require_memory
from hotloop._words._native import LINE_END
from hotloop._words._settings import MAX_VOCAB, Settings
from hotloop._words._tokens import lines_of
from hotloop._words._vocabulary import Vocabulary, frequent, has_neighbours

_BATCH = 1 << 18
_END = np.array([LINE_END], np.int32)

Source = Callable[[Settings], Iterator[Array]]
"""Gives checked ids and line ends, as int32."""


class IdCorpus:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._settings = source, settings

    def count(self) -> Vocabulary:
        settings, paired, previous = self._settings, False, LINE_END
        rows = settings.vocab or 0
        counts = self._grown(np.zeros(0, np.int64), rows)
        for ids in self._source(settings):
            rows = max(rows, int(ids.max()) + 1)
            counts = self._grown(counts, rows)
            ids = self._separated(ids)
            np.add.at(counts, ids[ids >= 0], 1)
            paired, previous = paired or has_neighbours(ids, previous), ids[-1]
        kept = frequent(counts, paired, settings)
        kept = kept[np.argsort(-counts[kept], kind="stable")[: settings.max_vocab]]
        trained = np.zeros(rows, np.int64)
        trained[kept] = counts[kept]
        return Vocabulary(None, trained)

    def read(self, vocabulary: Vocabulary) -> Iterator[Array]:
        # The extra entry, at index -1, keeps line ends.
        is_kept = np.append(vocabulary.counts > 0, True)
        for ids in self._source(self._settings._replace(vocab=len(vocabulary.counts))):
            ids = self._separated(ids)
            yield ids[is_kept[ids]]

    def _separated(self, ids: Array) -> Array:
        separator = self._settings.separator
        return ids if separator is None else np.where(ids == separator, _END, ids)

    def _grown(self, counts: Array, rows: int) -> Array:
        if rows <= len(counts):
            return counts
        what = f"Tables for ids up to {rows - 1:,}"
        require_memory(rows * (8 * self._settings.dim + 64), what, "Number the tokens from 0.")
        return np.concatenate((counts, np.zeros(max(rows - len(counts), len(counts)), np.int64)))


def _checked(name: str, ids: Array, corner: tuple[int, ...], settings: Settings) -> Array:
    """Check ids and return them as int32. In errors they are the part of `name` from `corner`."""
    if ids.dtype.kind not in "iu":
        raise InputTypeError(f"{name} holds {ids.dtype}, but token ids are integers.")
    rows = settings.vocab or MAX_VOCAB
    if ids.min() < 0 or int(ids.max()) >= rows:
        index = np.argwhere((ids < 0) | (ids.astype(np.float64) >= rows))[0]
        place = ", ".join(map(str, (index + corner)))
        raise InputError(
            f"{name}[{place}] is {ids[tuple(index)]}, but ids must be from 0 to {rows - 1:,}. "
            "Leave padding out, or give it an id and name that as the separator."
        )
    return ids.astype(np.int32)


def _in_parts(name: str, opened: Callable[[], Array], settings: Settings) -> Iterator[Array]:
    """Yield an array's ids in parts, with a line end after a vector or each row of a matrix."""
    shape = opened().shape
    if len(shape) not in (1, 2):
        raise InputError(f"{name} has shape {shape}, but it must be [ids] or [lines, ids].")
    height, width = (1, *shape)[-2:]
    step = max(1, _BATCH // max(1, width))
    for top in range(0, height, step):
        for left in range(0, width, _BATCH):
            spans = (slice(top, top + step), slice(left, left + _BATCH))[-len(shape) :]
            ids = np.atleast_2d(
                _checked(name, opened()[spans], (top, left)[-len(shape) :], settings)
            )
            if left + _BATCH >= width:
                ids = np.hstack((ids, np.full((len(ids), 1), LINE_END, np.int32)))
            yield ids.ravel()


def from_array(array: Array) -> Source:
    return lambda settings: _in_parts("corpus", lambda: array, settings)


def from_files(files: Sequence[Path]) -> Source:
    def source(settings: Settings) -> Iterator[Array]:
        for path in files:
            # Mapped anew for each part, since pages that stay mapped count as our memory.
            yield from _in_parts(str(path), lambda path=path: _mapped(path), settings)  # type: ignore[misc]

    return source


def _mapped(path: Path) -> Array:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} is cut short, or is not an array of ids that numpy.save wrote ({error})."
        ) from error


def from_lines(lines: Iterable[Any]) -> Source:
    def source(settings: Settings) -> Iterator[Array]:
        held, size = [], 0
        for index, line in enumerate(lines_of(lines)):
            if not len(line):
                continue
            name = f"corpus[{index}]"
            if (ids := as_array(name, line)).ndim != 1:
                raise InputError(f"{name} has shape {ids.shape}, but a line is a list of ids.")
            held += [_checked(name, ids, (0,), settings), _END]
            if (size := size + len(ids)) >= _BATCH:
                yield np.concatenate(held)
                held, size = [], 0
        if held:
            yield np.concatenate(held)

    return source
