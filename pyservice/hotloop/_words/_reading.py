"""Read a file of vectors: word2vec's text or binary format, or GloVe's, which has no header."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hotloop._errors import InputError
from hotloop._words._binary_format import is_binary, read_binary
from hotloop._words._files import blocks, decoded
from hotloop._words._records import HEADER, Records
from hotloop._words._text_format import read_text

_PLAIN_RECORD = re.compile(rb"[^ \n]*(?: [-+.0-9eE]+)+\n")


def read_vectors(path: Path, encoding: str | None, errors: str) -> Records:
    """Read a file in any of the formats. Of a word that is given twice, keep the first vector."""
    source: Iterator[bytes] = blocks(path)
    head = next(source, b"")
    header = re.match(HEADER.encode() + b"\n", head)
    if header and is_binary(head[header.end() :], int(header[2])):
        source = itertools.chain([head[header.end() :]], source)
        count, dim = int(header[1]), int(header[2])
        records = read_binary(path, source, count, dim, encoding or "utf-8", errors)
    else:
        # Once a file is known to hold vectors, odd characters in it are parts of its words.
        verbatim = bool(header or _PLAIN_RECORD.match(head))
        source = itertools.chain([head], source)
        records = read_text(path, decoded(path, source, encoding, errors, verbatim=verbatim))
    words, table, warnings = records
    if not (finite := np.isfinite(table).all(axis=1)).all():
        found = f"In {path}, the vector of {words[finite.argmin()]!r} is not finite."
        # gensim writes and reads such vectors, but they are also a sign of a misread file.
        if warnings:
            raise InputError(f"{found} {warnings[0]}")
        warnings.append(f"{found} most_similar leaves out such words, {(~finite).sum():,} in all.")
    first = dict(zip(reversed(words), reversed(range(len(words))), strict=True))
    if len(first) == len(words):
        return records
    rows = sorted(first.values())
    return Records([words[row] for row in rows], table[rows], warnings)
