"""Writing word2vec's text and binary formats."""

from __future__ import annotations

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._arrays import Array
from hotloop._checkpoint import replace_file
from hotloop._errors import InputError
from hotloop._words import _native

_NUMBERS_AT_ONCE = 1 << 16
_NUMBER_BYTES = 24  # as in julia/src/bridge/skipgram.jl
_UNSPELLABLE = re.compile("[ \t\n\r\0\ud800-\udfff]")
# gensim unpacks a file by its suffix.
_COMPRESSORS: dict[str, Callable[[], Any]] = {
    ".gz": lambda: zlib.compressobj(wbits=31),
    ".bz2": bz2.BZ2Compressor,
    ".xz": lzma.LZMACompressor,
}


def require_spellable(words: Sequence[str]) -> None:
    for word in words:
        if not word or _UNSPELLABLE.search(word):
            raise InputError(
                f"The word {word!r} can't be stored in word2vec's formats, whose words are UTF-8 "
                "and end at a space. Join phrases with '_', or keep the vectors in a checkpoint."
            )


def write_vectors(path: Path, words: Sequence[str], table: Array, binary: bool | None) -> None:
    require_spellable(words)
    suffix = path.suffix.lower()
    if binary is None:
        binary = (path.stem if suffix in _COMPRESSORS else path.name).lower().endswith(".bin")
    parts = _records(words, table, _binary_rows if binary else _text_rows)
    replace_file(
        path, _compressed(parts, _COMPRESSORS[suffix]()) if suffix in _COMPRESSORS else parts
    )


def _records(
    words: Sequence[str], table: Array, spell: Callable[[Array], list[bytes]]
) -> Iterator[bytes]:
    yield b"%d %d\n" % table.shape
    step = max(1, _NUMBERS_AT_ONCE // table.shape[1])
    for start in range(0, len(words), step):
        rows = spell(np.ascontiguousarray(table[start : start + step], "<f4"))
        pairs = zip(words[start : start + step], rows, strict=True)
        yield b"".join(b"%s %s\n" % (word.encode(), row) for word, row in pairs)


def _binary_rows(rows: Array) -> list[bytes]:
    return [row.tobytes() for row in rows]


def _text_rows(rows: Array) -> list[bytes]:
    text = np.empty(rows.size * _NUMBER_BYTES, np.uint8)
    length = _native.call("print_rows", text, rows, *rows.shape)
    return text[: length - 1].tobytes().split(b"\n")


def _compressed(parts: Iterator[bytes], compressor: Any) -> Iterator[bytes]:
    yield from map(compressor.compress, parts)
    yield compressor.flush()
