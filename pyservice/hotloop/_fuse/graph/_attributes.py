"""An operation's static parameters, and their encoding as the integers that Julia reads.

Julia's arrays are column-major and its axes count from 1, so a parameter that speaks of axes has a
class that converts it. The encoder then needs to know no operation by name.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from hotloop._bridge import NativeProgram


class Axes(tuple[int, ...]):
    """Axes of a node's result, from 0, such as a permutation or the axes of a reduction."""

    __slots__ = ()

    def integers(self, rank: int) -> list[int]:
        return [rank - axis for axis in reversed(self)]


class Window(NamedTuple):
    """A strided window's first index and step along each axis."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def integers(self, rank: int) -> list[int]:
        pairs = list(zip(self.starts, self.steps, strict=True))
        return [n for pair in reversed(pairs) for n in pair]


class Number(NamedTuple):
    """A constant. A float is encoded by its bits, so that nothing is rounded."""

    value: float
    sign: float

    def integers(self, rank: int) -> list[int]:
        if isinstance(self.value, float):
            return list(struct.unpack("q", struct.pack("d", self.value)))
        return [int(self.value)]


class InputName(NamedTuple):
    """The name of a graph input, which stays in Python."""

    name: str

    def integers(self, rank: int) -> list[int]:
        return []


class Callee(NamedTuple):
    """A program that Julia holds, and will copy into the graph. This keeps it loaded.

    Another program may get the same handle later, so the serial number tells the two apart.
    """

    program: NativeProgram
    serial: int

    def integers(self, rank: int) -> list[int]:
        return [self.program.handle, self.serial]


def words(items: Iterable[object]) -> str:
    return " ".join(map(str, items))


def encoded(attrs: tuple[object, ...], rank: int) -> str:
    """The last two fields of a node's line: its integers, and the names of its arguments."""
    if isinstance(attrs, Axes | Window | Number | InputName | Callee):
        return f"{words(attrs.integers(rank))};"
    names = [x for x in attrs if isinstance(x, str)]
    return f"{words(x for x in attrs if not isinstance(x, str))};{words(names)}"
