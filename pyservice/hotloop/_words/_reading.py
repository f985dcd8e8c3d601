"""Reading word2vec's text and binary formats, and GloVe's, which is the text without a header."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._words._files import blocks, decoded

_HEADER = r"[ \t]*([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t\r]*"
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_RECORD = re.compile(r"[ \t]*([^ \t]+)[ \t]*(.*)", re.DOTALL)
_LONGEST_RECORD = 1 << 24
_LINES_AT_ONCE = 2048


def read_vectors(path: Path, encoding: str | None, errors: str) -> tuple[list[str], Array]:
    """The words and their table. Of a word that is given twice, the first vector is kept."""
    source: Iterator[bytes] = blocks(path)
    head = next(source, b"")
    header = re.match(_HEADER.encode() + b"\n", head)
    if header and _is_binary(head[header.end() :], int(header[2])):
        source = itertools.chain([head[header.end() :]], source)
        words, table = _read_binary(path, source, int(header[2]), encoding or "utf-8", errors)
        _require_count(path, int(header[1]), len(words))
    else:
        texts = decoded(path, itertools.chain([head], source), encoding, errors)
        words, table = _read_text(path, _lines(path, texts))
    if not (finite := np.isfinite(table).all(axis=1)).all():
        raise InputError(f"In {path}, the vector of {words[finite.argmin()]!r} is not finite.")
    first = dict(zip(reversed(words), reversed(range(len(words))), strict=True))
    if len(first) == len(words):
        return words, table
    rows = sorted(first.values())
    return [words[row] for row in rows], table[rows]


def _is_binary(records: bytes, dim: int) -> bool:
    fields = re.split(rb"[\r\n]", records.lstrip(), maxsplit=1)[0].split()[1:]
    if len(fields) == dim and all(re.fullmatch(rb"[-+.0-9eE]+", field) for field in fields):
        # A number or two may be spelled by chance.
        return dim <= 2 and bool(_CONTROL.search(records))
    return bool(_CONTROL.search(records)) or not records.partition(b" ")[2][: 4 * dim].isascii()


def _require_count(path: Path, stated: int | None, found: int) -> None:
    if stated not in (None, found):
        raise InputError(
            f"{path} has {found:,} whole vectors, but its first line says {stated:,}. "
            "It is cut short or was edited: use a whole copy, or correct that line."
        )
    if not found:
        raise InputError(f"{path} holds no vectors.")


def _read_binary(
    path: Path, source: Iterator[bytes], dim: int, encoding: str, errors: str
) -> tuple[list[str], Array]:
    spellings, numbers, held = [], bytearray(), b""
    for block in source:
        held, start = held + block, 0
        while (space := held.find(b" ", start)) >= 0 and (end := space + 1 + 4 * dim) <= len(held):
            spellings.append(held[start:space].lstrip(b"\n"))
            numbers += held[space + 1 : end]
            start = end
        if len(held := held[start:]) > _LONGEST_RECORD:
            break
    if held.strip() or not dim:
        raise InputError(
            f"{path} is cut short or damaged after {len(spellings):,} vectors. Use another copy."
        )
    try:
        words = [spelling.decode(encoding, errors) for spelling in spellings]
    except UnicodeError as error:
        raise InputError(
            f"A word in {path} is not {encoding} ({error}). Name its encoding with --encoding, "
            "or pass over such bytes with --encoding-errors replace."
        ) from error
    return words, np.frombuffer(numbers, "<f4").reshape(len(words), dim)


def _lines(path: Path, texts: Iterator[str]) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank, with their numbers."""
    rest, numbers = "", itertools.count(1)
    for text in itertools.chain(texts, ["\n"]):
        # A carriage return at the end may be half of a line end.
        text, cut = (rest + text).removesuffix("\r"), text.endswith("\r")
        *lines, rest = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        rest += "\r" * cut
        for line, number in zip(lines, numbers, strict=False):
            if line.strip(" \t\x1a"):
                yield number, line
        if len(rest) > _LONGEST_RECORD:
            raise InputError(f"{path} has a line of over 16 MB, so it is not a file of vectors.")


def _read_text(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[str], Array]:
    words: list[str] = []
    stated, dim, tables = None, 0, []
    if first := next(lines, None):
        if header := re.fullmatch(_HEADER, first[1]):
            stated, dim = int(header[1]), int(header[2])
        else:
            dim, lines = len(_split(first[1])[1].split()), itertools.chain([first], lines)
    while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
        spellings, rows = zip(*(_split(line) for _, line in batch), strict=True)
        table = _numbers(rows, dim)
        if table is None and stated is None:
            spellings, rows = zip(*(_split_phrase(line, dim) for _, line in batch), strict=True)
            table = _numbers(rows, dim)
        if table is None:
            wrong = next(i for i, row in enumerate(rows) if _numbers((row,), dim) is None)
            raise InputError(_bad_line(path, *batch[wrong], dim))
        words += spellings
        tables.append(table)
    _require_count(path, stated, len(words))
    return words, np.concatenate(tables)


def _split(line: str) -> tuple[str, str]:
    match = _RECORD.match(line)
    return (match[1], match[2]) if match else (line, "")


def _split_phrase(line: str, dim: int) -> tuple[str, str]:
    """Some of GloVe's words hold spaces, as ". . ." does. A surplus number is still an error."""
    word, *fields = line.strip(" \t").rsplit(" ", dim)
    if len(fields) == dim and " " in word and _numbers((word.rpartition(" ")[2],), 1) is None:
        return word, " ".join(fields)
    return _split(line)


def _numbers(rows: tuple[str, ...], dim: int) -> Array | None:
    if not all(map(str.strip, rows)):
        return None
    try:
        table = np.loadtxt(rows, np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(rows), dim) else None


def _bad_line(path: Path, number: int, line: str, dim: int) -> str:
    fields = _split(line)[1].split()
    wrong = next((field for field in fields if _numbers((field,), 1) is None), None)
    found = f"{len(fields)} numbers" if wrong is None else f"{wrong[:40]!r} in place of a number"
    expected = f"{dim} numbers" if dim else "its numbers"
    return (
        f"Line {number:,} of {path} has {found}. In word2vec's format a line is a word and then "
        f"{expected}, with spaces between them and '.' as the decimal point."
    )
