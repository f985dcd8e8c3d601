"""Read word2vec's text format, in which a line is a word and its numbers, with or without a header.

A line with single spaces is split as gensim splits it, so its word may be empty or hold a tab. Any
other line is read from the right: its last `dim` fields are the numbers, and the rest is the word.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._words._files import is_json
from hotloop._words._records import HEADER, LONGEST_RECORD, Records, require_count

_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf)", re.I)
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]")
_GAP = re.compile(r"([ \t]+)")
_LINES_AT_ONCE = 2048


class _Line(NamedTuple):
    number: int
    text: str
    is_ended: bool
    """Whether a line end, or at least a space, shows that its last number is whole."""


def read_text(path: Path, texts: Iterator[str]) -> Records:
    """Read the decoded `texts` of the file `path`."""
    lines = _lines(path, texts)
    batch = list(itertools.islice(lines, _LINES_AT_ONCE))
    stated = None
    if batch and (header := re.fullmatch(HEADER, batch[0].text)):
        stated, dim, previous = int(header[1]), int(header[2]), batch.pop(0)
    elif batch and _numbers_columns(batch[0].text):
        raise InputError(f"The first line of {path} numbers the columns. Delete that line.")
    else:
        dim, previous = _guess_dim([line.text for line in batch[:32]]), _Line(0, "", True)
    first_row = _split(batch[0].text, dim)[1].split() if batch else []

    words: list[str] = []
    tables = []
    while batch:
        spellings, rows = zip(*(_split(line.text, dim) for line in batch), strict=True)
        if (table := _numbers(rows, dim)) is None:
            wrong = next(i for i, row in enumerate(rows) if _numbers((row,), dim) is None)
            raise InputError(_bad_line(path, batch[wrong], dim))
        for line, word in zip(batch, spellings, strict=True):
            if not word and line.number > previous.number + 1:
                raise InputError(
                    f"Line {line.number:,} of {path} has no word and follows an empty line, as "
                    "when a word is a line break. Such a word needs the binary format."
                )
            previous = line
        words += spellings
        tables.append(table)
        batch = list(itertools.islice(lines, _LINES_AT_ONCE))
    require_count(path, stated, len(words))

    warnings = []
    if not previous.is_ended:
        warnings.append(
            f"{path} does not end with a line end, so it may be cut short within the last number "
            f"of {words[-1]!r}. If it is whole, add one."
        )
    if _lacks_words(words, first_row, has_header=stated is not None):
        warnings.append(
            f"{path} seems to be a table with no words: its first column, which starts with "
            f"{words[0]!r}, was read as the words. If so, use WordVectors(words, table)."
        )
    if padded := next((word for word in words if word != word.strip(" ") != ""), None):
        is_layout = _is_layout(words)
        words = [word.strip(" ") for word in words] if is_layout else words
        outcome = "were taken for layout and dropped" if is_layout else "were kept as part of them"
        warnings.append(f"In {path}, the spaces around words such as {padded!r} {outcome}.")
    return Records(words, np.concatenate(tables), warnings)


def _lines(path: Path, texts: Iterator[str]) -> Iterator[_Line]:
    """Yield the lines that aren't blank, without the white space at their ends."""
    rest, numbers = "", itertools.count(1)
    for text in itertools.chain(texts, [None]):
        *lines, rest = (rest + (text or "")).split("\n")
        lines = [part for line in lines for part in _at_carriage_returns(line.rstrip("\r"))]
        if text is None or len(rest) > LONGEST_RECORD // 16:
            *more, rest = _at_carriage_returns(rest)
            lines += more
        for line, number in zip(lines, numbers, strict=False):
            if kept := line.rstrip(" \t\x1a"):
                yield _Line(number, kept, True)
        if len(rest) > LONGEST_RECORD:
            raise InputError(f"{path} has a line of over 16 MB, so it is not a file of vectors.")
    if kept := rest.rstrip(" \t\x1a"):
        yield _Line(next(numbers), kept, kept != rest)


def _at_carriage_returns(line: str) -> list[str]:
    """Split at the line ends of old Macs. A carriage return before any space is part of a word."""
    return [line] if line.rfind("\r") < line.find(" ") else line.split("\r")


def _numbers_columns(line: str) -> bool:
    """Whether a line is the header that pandas writes: no word, and then 0, 1, 2 and so on."""
    fields = _fields(line)
    return line[0] in " \t" and fields == list(map(str, range(len(fields))))


def _guess_dim(lines: Sequence[str]) -> int:
    """Return how many numbers most lines of a file with no header have."""
    plain = [line.split(" ") for line in lines]
    words = [fields[0] for fields in plain]
    is_regular = len(set(map(len, plain))) == 1 and len(plain[0]) > 1
    if is_regular and all(_NUMBER.fullmatch(x) for fields in plain for x in fields[1:]):
        follows_tab = all("\t" in x and _NUMBER.fullmatch(x.rpartition("\t")[2]) for x in words)
        if not follows_tab and (len(words) == 1 or any(words)):
            return len(plain[0]) - 1
    counts = Counter(
        len(list(itertools.takewhile(_NUMBER.fullmatch, _fields(line)[:0:-1]))) for line in lines
    )
    return next((dim for dim, _ in counts.most_common() if dim), 0)


def _fields(text: str) -> list[str]:
    return _GAP.split(text.strip(" \t"))[::2]


def _split(line: str, dim: int) -> tuple[str, str]:
    """Return a line's word, and the text of its `dim` numbers, or "" if it can't have those."""
    for gap, other in (" \t", "\t "):
        word, _, row = line.partition(gap)
        is_single = row[:1] != gap and gap * 2 not in row and other not in row
        if row and is_single and row.count(gap) == dim - 1:
            return (word if gap == " " else word.strip(" ")), row
    parts = _GAP.split(line)
    if not 0 < 2 * dim < len(parts):
        return line, ""
    word, gap, row = "".join(parts[: -2 * dim]), parts[-2 * dim], "".join(parts[1 - 2 * dim :])
    # A phrase may hold spaces, as GloVe's ". . ." does. A surplus number is still an error.
    later = _fields(word)[1:]
    if later and (_NUMBER.fullmatch(later[-1]) or any(map(_FRACTION.match, later))):
        return line, ""
    if "\t" in gap + row or "  " in row:
        return word.strip(" \t"), row
    return word + gap[1:], row


def _numbers(rows: Sequence[str], dim: int) -> Array | None:
    if not all(map(str.strip, rows)):
        return None
    try:
        table = np.loadtxt(rows, np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(rows), dim) else None


def _lacks_words(words: Sequence[str], first_row: Sequence[str], *, has_header: bool) -> bool:
    """Whether the first column looks like one more column of numbers, and not like token ids."""
    if len(words) > 1 and not any(words):
        return True
    if has_header or not all(_NUMBER.fullmatch(word.strip()) for word in words):
        return False
    are_ids = all(word.strip().isdecimal() for word in words) and len(set(words)) == len(words)
    return not are_ids or all(number.lstrip("-").isdecimal() for number in first_row)


def _is_layout(words: Sequence[str]) -> bool:
    """Whether the spaces around words indent or align them all, and tell no two of them apart."""
    is_uniform = (
        all(word.startswith(" ") for word in words)
        or all(word.endswith(" ") for word in words)
        or len(set(map(len, words))) == 1
    )
    return is_uniform and len({word.strip(" ") for word in words}) == len(set(words))


def _bad_line(path: Path, line: _Line, dim: int) -> str:
    if line.number == 1 and is_json(line.text):
        return f"{path} is JSON, not word2vec's format. Parse it, for WordVectors(words, table)."
    word, *fields = _fields(line.text)
    wrong = next((field for field in fields if _numbers((field,), 1) is None), None)
    found = f"{len(fields)} numbers" if wrong is None else f"{wrong[:40]!r} in place of a number"
    if not line.is_ended and len(fields) < dim:
        found += " and no line end, so the file seems cut short"
    elif wrong is None and len(fields) == dim - 1 and _FRACTION.match(word):
        found = f"{dim} numbers but no word"
    elif 0 < dim < len(fields) and _numbers((" ".join(fields[-dim:]),), dim) is not None:
        found += ", or a word with a space and then digits in it"
    expected = f"{dim} numbers" if dim else "its numbers"
    return (
        f"Line {line.number:,} of {path} has {found}. In word2vec's format a line is a word and "
        f"then {expected}, with spaces between them and '.' as the decimal point."
    )
