"""What the readers of word2vec's text and binary formats have in common."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hotloop._arrays import Array
from hotloop._errors import InputError

HEADER = r"[ \t]*([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t\r]*"
"""The first line: how many vectors follow, and how many numbers each has."""
LONGEST_RECORD = 1 << 24


class Records(NamedTuple):
    """A file's words and their vectors, with a message for each doubt about the reading."""

    words: list[str]
    table: Array
    warnings: list[str]


def require_count(path: Path, stated: int | None, found: int) -> None:
    """Refuse a file that has no vectors, or not as many as its header states."""
    if stated not in (None, found):
        raise InputError(
            f"{path} has {found:,} whole vectors, but its first line says {stated:,}. "
            "It is cut short or was edited: use a whole copy, or correct that line."
        )
    if not found:
        raise InputError(f"{path} holds no vectors.")
