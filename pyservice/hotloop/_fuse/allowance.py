"""A bound on the programs of a fused function, for a caller whose arguments come from strangers."""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar

from hotloop._errors import HotloopError

most_programs: ContextVar[int | None] = ContextVar("most_programs", default=None)
"""How many programs each function that is called in this context may have."""


class TooManyProgramsError(HotloopError):
    """A step needs a new program, and its function has `most_programs` already."""


def require_room(program: int, programs: Collection[int]) -> None:
    """Refuse a `program` that would be one too many beside a function's other `programs`."""
    most = most_programs.get()
    if most is not None and len(programs) >= most and program not in programs:
        raise TooManyProgramsError(f"The function has {most} programs, and may have no more.")
