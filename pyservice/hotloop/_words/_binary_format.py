"""Read word2vec's binary format. A record is a word, a space and `dim` float32s.

The format ends a word at its first space, but gensim writes phrases such as "new york" all the
same. Read by the rule, "york " then starts the vector, whose bytes are shifted into numbers such
as 1e26. So when the rule gives a broken file, or such a vector, we search for the one way to divide
the file into the stated number of records in which every number is of an ordinary size.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotloop._errors import InputError
from hotloop._words._records import LONGEST_RECORD, Records, require_count

_CONTROL = rb"\0-\x08\x0e-\x19\x1c-\x1f"
_HAS_CONTROL = re.compile(rb"[%s]" % _CONTROL)
_REST_OF_PHRASE = re.compile(rb"[^ %s]{0,1000} " % _CONTROL)
_NUMBER = re.compile(rb"[-+.,0-9eE]+|-?nan|-?inf")
# The bits of 2^-50 and 2^20. Text that ends in a space reads as about 2^-62.
_SMALLEST, _LARGEST = (127 - 50) << 23, (127 + 20) << 23
_MOST_READINGS = 64


class _Division(NamedTuple):
    """One way to divide a file into records. A spelling includes any line end before it."""

    spellings: list[bytes]
    numbers: bytearray
    rest: bytes


class _Reading(NamedTuple):
    """The last record of a partial division, linked to the records before it."""

    start: int
    space: int
    before: _Reading | None
    is_ambiguous: bool


def is_binary(records: bytes, dim: int) -> bool:
    """Whether the bytes that follow a file's header are in the binary format, and not text."""
    lines = [line for line in records.split(b"\n", 64)[:64] if line.strip()]
    numbers = list(map(_last_numbers, lines))
    # A short line of numbers may be spelled by chance, but not a long one, nor most lines.
    if 2 * np.count_nonzero(numbers) > len(lines) or max(numbers, default=0) >= max(dim, 3):
        return False
    after_word = records.partition(b" ")[2]
    first, first_line = after_word[: 4 * dim], after_word.partition(b"\n")[0]
    if _HAS_CONTROL.search(records) or not first.isascii() or not _is_text(first_line):
        return True
    # Some numbers are printable: the bytes of 0.7 are "333?".
    fits = len(first) == 4 * dim and not any(map(_NUMBER.fullmatch, first.split()))
    return fits and bool(re.fullmatch(rb"(?:[^ ]* [^\n]{%d})+\n?" % (4 * dim), records))


def _last_numbers(line: bytes) -> int:
    """Count the numbers that end a line of text. A line of binary data has none."""
    fields = re.split(rb"[ \t]+", line.rstrip(b" \t\r"))[1:]
    count = len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(fields))))
    return count if count >= 3 or _is_text(line.partition(b" ")[2]) else 0


def _is_text(data: bytes) -> bool:
    return not _HAS_CONTROL.search(data) and "\ufffd" not in data.decode(errors="replace")


def read_binary(
    path: Path, source: Iterator[bytes], count: int, dim: int, encoding: str, errors: str
) -> Records:
    """Read the records that follow a header, which stated `count` and `dim`."""
    if not dim:
        raise InputError(f"{path} holds no vectors: its first line says that each has 0 numbers.")
    division = _at_first_spaces(source, 4 * dim)
    suspect = _first_suspect(division, 4 * dim)
    try:
        records = _records(path, division, count, dim, encoding, errors)
    except InputError as error:
        if other := _with_phrases(division, count, 4 * dim, encoding, errors):
            return _records(path, other, count, dim, encoding, errors)
        if suspect is None:
            raise
        raise InputError(
            f"{_phrase_advice(path, suspect)} If not, the file is cut short or damaged, or its "
            "--encoding is another."
        ) from error
    if suspect is not None:
        if other := _with_phrases(division, count, 4 * dim, encoding, errors):
            return _records(path, other, count, dim, encoding, errors)
        records.warnings.append(_phrase_advice(path, suspect))
    return records


def _phrase_advice(path: Path, spelling: bytes) -> str:
    word = spelling.decode(errors="replace").lstrip("\n")[:40]
    return (
        f"In {path}, the word that starts with {word!r} may hold a space, which the binary format "
        "takes for its end. If so, write the file again with '_' for spaces, or as text."
    )


def _at_first_spaces(source: Iterator[bytes], size: int) -> _Division:
    """Divide the file by the format's rule, as gensim does. A vector has `size` bytes."""
    spellings, numbers, held = [], bytearray(), b""
    for block in source:
        held, start = held + block, 0
        while (space := held.find(b" ", start)) >= 0 and (end := space + 1 + size) <= len(held):
            spellings.append(held[start:space])
            numbers += held[space + 1 : end]
            start = end
        if len(held := held[start:]) > LONGEST_RECORD:
            break
    return _Division(spellings, numbers, held)


def _line_ends(division: _Division) -> int:
    """Count the vectors that a line end follows. word2vec's tool writes them, and gensim not."""
    return sum(x.startswith(b"\n") for x in [*division.spellings[1:], division.rest])


def _first_suspect(division: _Division, size: int) -> bytes | None:
    """Find a word whose vector starts like the rest of a phrase, and has unlikely numbers."""
    spellings, numbers, _ = division
    if _line_ends(division) < len(spellings):
        for spelling, start in zip(spellings, range(0, len(numbers), size), strict=True):
            is_text = _REST_OF_PHRASE.match(numbers, start, start + size)
            if is_text and not _is_ordinary(numbers[start : start + size]):
                return spelling
    return None


def _is_ordinary(vector: bytearray) -> bool:
    bits = np.frombuffer(vector, "<u4") & 0x7FFFFFFF
    return bool(((bits == 0) | ((bits >= _SMALLEST) & (bits <= _LARGEST))).all())


def _with_phrases(
    division: _Division, count: int, size: int, encoding: str, errors: str
) -> _Division | None:
    """Divide the file anew into `count` records of ordinary numbers, if just one way does.

    The search is breadth-first. After each record it keeps one reading for each offset reached.
    """
    data = bytearray()
    for index, spelling in enumerate(division.spellings):
        data += spelling + b" " + division.numbers[index * size : (index + 1) * size]
    data += division.rest

    readings: dict[int, _Reading | None] = {0: None}
    for _ in range(count):
        longer: dict[int, _Reading | None] = {}
        for start, before in readings.items():
            for space in _word_ends(data, start, encoding, errors):
                if (end := space + 1 + size) <= len(data) and _is_ordinary(data[space + 1 : end]):
                    is_ambiguous = end in longer or (before is not None and before.is_ambiguous)
                    longer[end] = _Reading(start, space, before, is_ambiguous)
        if not 0 < len(readings := longer) <= _MOST_READINGS:
            return None
    ends = [end for end in readings if not data[end:].strip()]
    if len(ends) != 1 or (last := readings[ends[0]]) is None or last.is_ambiguous:
        return None

    spans = []
    while last is not None:
        spans.append((last.start, last.space))
        last = last.before
    spellings, numbers = [], bytearray()
    for start, space in reversed(spans):
        spellings.append(bytes(data[start:space]))
        numbers += data[space + 1 : space + 1 + size]
    return _Division(spellings, numbers, bytes(data[ends[0] :]))


def _word_ends(data: bytearray, start: int, encoding: str, errors: str) -> Iterator[int]:
    """Yield each space at which a word or phrase that begins at `start` could end."""
    space = data.find(b" ", start)
    while 0 <= space <= start + 1000:
        try:
            data[start:space].decode(encoding, errors)
        except UnicodeError:
            return
        yield space
        more = _REST_OF_PHRASE.match(data, space + 1)
        space = more.end() - 1 if more else -1


def _records(
    path: Path, division: _Division, count: int, dim: int, encoding: str, errors: str
) -> Records:
    spellings, numbers, rest = division
    if rest.strip():
        raise InputError(
            f"{path} is cut short or damaged after {len(spellings):,} vectors. Use another copy."
        )
    require_count(path, count, len(spellings))
    # Where line ends don't separate the records, one is part of a word.
    if rest or 2 * _line_ends(division) >= count:
        spellings = [spelling.lstrip(b"\n") for spelling in spellings]
    try:
        words = [spelling.decode(encoding, errors) for spelling in spellings]
    except UnicodeError as error:
        raise InputError(
            f"A word in {path} is not {encoding} ({error}). Name its encoding with --encoding, "
            "or pass over such bytes with --encoding-errors replace."
        ) from error
    return Records(words, np.frombuffer(numbers, "<f4").reshape(count, dim), [])
