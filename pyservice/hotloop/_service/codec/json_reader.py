"""JSON to plain values and arrays, with a bound on the memory that this takes.

Parsed JSON is far larger than its text: `[]` becomes a list of 56 bytes. So the text's lists,
numbers and names are counted before it is parsed. NumPy never sees a list until every item is known
to be a number, because one long string would make it pad all the others to that length.

The lists of a long text never become Python lists at all. They are cut out before the rest is
parsed. A list's shape is then read from its brackets and commas, and its numbers a piece at a time.
"""

from __future__ import annotations

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from hotloop._arrays import Array
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

_PIECE_BYTES, _MOST_AXES = 2**16, 32
_STRING_OR_LIST = re.compile(rb'"[^"]*"?|(\[[^"{}:]*)')
_LIST_OF_NAMES = re.compile(rb'\[\s*"[^"\\]{0,200}"\s*(?:,\s*"[^"\\]{0,200}"\s*){0,1000}\]')
_SPACE = b" \t\r\n"
_ITEMS_TO_ZEROS = bytes(x if x in b"[]," else ord("0") for x in range(256))
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NUMBERS = frozenset({int, float, bool})
_JSON_NAMES = {str: "text", dict: "an object", type(None): "null"}


class UnparsedList(NamedTuple):
    """The text of a list, which `as_numbers` reads."""

    text: bytes


def parse(text: bytes, what: str, limits: Limits) -> Any:
    """Return the value of `text`, which errors call `what`. Its lists may be `UnparsedList`s."""
    _require_bounded(text, limits)
    try:
        if len(text) <= _PIECE_BYTES:
            return from_json(text)
        rest, lists = _cut_out_lists(text)
        return _put_back(_parse_part(rest), lists)
    except ValueError as error:
        raise ApiError(400, "malformed", f"{what} is not JSON in UTF-8: {error}.") from error


def _parse_part(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError as error:  # Its line and column are not those of the body.
        raise ValueError(str(error).partition(" at line ")[0]) from error


def _cut_out_lists(text: bytes) -> tuple[bytes, list[UnparsedList]]:
    """Return `text` with `[i]` in place of its i-th outermost list, and those lists.

    A list of names, such as `wrt`, stays where it is.
    """
    rest, end = bytearray(), 0
    lists: list[UnparsedList] = []
    # With its escapes masked, a string ends at the next quote. Every offset stays as it is.
    masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    for found in _STRING_OR_LIST.finditer(masked):
        if found.lastindex is None or _LIST_OF_NAMES.match(text, found.start()):
            continue
        rest += text[end : found.start()] + b"[%d]" % len(lists)
        listed = found[1].rstrip(b"," + _SPACE)
        end = found.start() + len(listed)
        if listed.count(b"[") > listed.count(b"]"):
            # It holds text or an object. That dooms the request, so nothing after it is read.
            stand_in = {b'"': b'[""]', b"{": b"[{}]"}.get(text[found.end() : found.end() + 1])
            if stand_in is None:
                raise ValueError("a list is not closed")
            closing = b"}" * (rest.count(b"{") - rest.count(b"}"))
            return bytes(rest) + closing, [*lists, UnparsedList(stand_in)]
        lists.append(UnparsedList(listed))
    return bytes(rest) + text[end:], lists


def _put_back(value: Any, lists: list[UnparsedList]) -> Any:
    if isinstance(value, dict):
        return {name: _put_back(x, lists) for name, x in value.items()}
    return lists[value[0]] if isinstance(value, list) and type(value[0]) is int else value


def _require_bounded(text: bytes, limits: Limits) -> None:
    # No string in a valid body holds punctuation, so it can be counted without parsing.
    brackets = text.translate(None, _NOT_BRACKETS)
    names = max(text.count(b'"') // 4, text.count(b":"), brackets.count(b"{"))
    limits.require("max_names", names, "body", "Send arrays as lists of numbers.")
    # At their shortest, `[0],` takes four bytes and `0,` two. A state's JSON may be longer than
    # max_json_bytes, but it holds no more items than this.
    most = limits.max_json_bytes // 2 + 4 * limits.max_names
    if len(brackets) > most or (len(text) > most and text.count(b",") > most):
        message = "The body has too many lists or numbers for JSON. Send application/x-safetensors."
        raise ApiError(422, "limit", message, "body")
    if len(brackets) > limits.max_nesting:
        opens = np.frombuffer(brackets, np.int8) & 2  # set in [ and {, but not in ] and }
        depth = np.cumsum(opens - 1, dtype=np.int32).max()
        limits.require("max_nesting", int(depth), "body", "Flatten it.")


def as_numbers(value: object) -> Array:
    """Return a number, or nested lists of numbers, as an array. Raises `ValueError` otherwise."""
    if isinstance(value, UnparsedList):
        return _read_in_pieces(value.text)
    shape: list[int] = []
    items: list[Any] = [value]
    while (types := set(map(type, items))) == {list}:
        lengths = set(map(len, items))
        if len(lengths) > 1:
            raise ValueError(f"its rows differ in length, from {min(lengths)} to {max(lengths)}")
        shape += lengths
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
    if others := sorted(_JSON_NAMES[x] for x in types - _NUMBERS - {list}):
        raise ValueError(f"it must hold only numbers, but it holds {others[0]}")
    if list in types:
        raise ValueError("it has numbers and lists side by side, so it is not rectangular")
    array = np.array(items).reshape(shape)
    if array.dtype.kind == "O":
        raise ValueError("it holds an integer of more than 64 bits")
    return array


def _read_in_pieces(text: bytes) -> Array:
    shape = _shape_of(text)
    if 0 in shape:
        return np.empty(shape)
    pieces, start = [], 0
    while start < len(text):
        end = comma if (comma := text.find(b",", start + _PIECE_BYTES)) >= 0 else len(text)
        pieces.append(as_numbers(_parse_part(b"[%b]" % text[start:end].translate(None, b"[]"))))
        start = end + 1
    return np.concatenate(pieces).reshape(shape)


def _shape_of(text: bytes) -> list[int]:
    """Return the shape of nested lists, or raise `ValueError` if they are not rectangular.

    With every item written as `0`, each shape has just one text. So this measures the first list
    at each depth, from the inside out, and compares the text of that shape with the whole.
    """
    outline = text.translate(_ITEMS_TO_ZEROS, _SPACE)
    while b"00" in outline:
        outline = outline.replace(b"0000", b"0").replace(b"00", b"0")
    rank = len(outline) - len(outline.lstrip(b"["))
    if rank > _MOST_AXES:  # Brackets in a string can hide such a list from `max_nesting`.
        raise ValueError(f"it has {rank:,} axes, but an array has at most {_MOST_AXES}")
    shape: list[int] = []
    expected = b"0"
    for depth in range(1, rank + 1):
        first_list_bytes = outline.find(b"]" * depth) + depth - (rank - depth)
        shape.insert(0, (first_list_bytes - 1) // (len(expected) + 1))
        expected = b"[%b]" % ((expected + b",") * shape[0])[:-1]
    if outline != expected:
        raise ValueError("its rows differ in length or depth, or a comma is misplaced")
    return shape
