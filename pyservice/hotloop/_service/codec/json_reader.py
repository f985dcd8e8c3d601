"""JSON to plain values and arrays, with a bound on the memory that this takes.

Parsed JSON is far larger than its text: `[]` becomes a list of 56 bytes. So the text's lists,
numbers and names are counted before it is parsed. NumPy never sees a list until every item is known
to be a number, because one long string would make it pad all the others to that length.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from pydantic_core import from_json

from hotloop._arrays import Array
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NUMBERS = frozenset({int, float, bool})
_JSON_NAMES = {str: "text", dict: "an object", type(None): "null"}


def parse(text: bytes, what: str, limits: Limits) -> Any:
    """Return the value of `text`, which errors call `what`."""
    _require_bounded(text, limits)
    try:
        return from_json(text)
    except ValueError as error:
        raise ApiError(400, "malformed", f"{what} is not JSON in UTF-8: {error}.") from error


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
