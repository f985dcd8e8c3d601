"""Bodies to checked arguments, and results and errors to replies."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from hotloop._arrays import Array
from hotloop._errors import DivergenceError, HotloopError, InputError, InputTypeError
from hotloop._service import tensors
from hotloop._service.messages import JSON, Call, Refusal, Reply
from hotloop._service.settings import Limits

Body = TypeVar("Body", bound=BaseModel)

_log = logging.getLogger("hotloop.service")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_FIELD = re.compile(r"([a-z][\w.]*)")


def decode(call: Call, limits: Limits) -> dict[str, Any]:
    if call.content_type == JSON:
        fields = _json(call.body.removeprefix(codecs.BOM_UTF8) or b"{}", "The body", limits)
        if not isinstance(fields, dict):
            raise Refusal(422, "invalid", "The body must be a JSON object of named arguments.")
        return fields
    try:
        arrays, metadata = tensors.load(call.body)
    except ValueError as error:
        raise Refusal(400, "malformed", f"The body is not safetensors: {error}.") from error
    flat: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in arrays.items()}
    for name, text in metadata.items():
        if name != "format":  # which torch's tools add
            flat[name] = _json(text.encode(), f"__metadata__[{name!r}]", limits)
    if "/" not in "".join(flat):
        return flat
    fields = {name: value for name, value in flat.items() if "/" not in name}
    for name, value in flat.items():
        group, slash, rest = name.partition("/")
        if slash:
            if group in flat:
                raise Refusal(422, "invalid", f"Give {group} or {name}, but not both.", group)
            fields.setdefault(group, {})[rest] = value
    return fields


def _json(text: bytes, what: str, limits: Limits) -> Any:
    # No valid string holds a bracket, so they can be counted without parsing.
    brackets = text.translate(None, _NOT_BRACKETS)
    if len(brackets) > limits.max_nesting:
        opens = np.frombuffer(brackets, np.uint8) & 2  # set in [ and {, but not in ] and }
        depth = np.cumsum(opens.astype(np.int32) - 1).max()
        limits.require("max_nesting", int(depth), "body", "Flatten it.")
    try:
        return from_json(text)
    except ValueError as error:
        raise Refusal(400, "malformed", f"{what} is not JSON in UTF-8: {error}.") from error


def check(schema: type[Body], fields: Mapping[str, Any]) -> Body:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = "/".join(map(str, first["loc"]))
        message = f"{field}: {first['msg'].removeprefix('Value error, ')}"
        raise Refusal(422, "invalid", message.rstrip(".") + ".", field) from error


def _flatten(result: Mapping[str, Any], prefix: str, flat: dict[str, Array]) -> dict[str, Array]:
    for name, value in result.items():
        if type(value) is dict:
            _flatten(value, f"{prefix}{name}/", flat)
        else:
            flat[prefix + name] = np.asarray(value)
    return flat


def require_short(result: Mapping[str, Any], limits: Limits) -> None:
    """Writing JSON holds the GIL, which would stall every other request."""
    size = sum(array.nbytes for array in _flatten(result, "", {}).values())
    limits.require("max_json_bytes", size, "Accept", "Ask for application/x-safetensors.")


def encode(result: Mapping[str, Any], accept: str = JSON, status: int = 200) -> Reply:
    if accept == JSON:
        text = to_json(result, fallback=lambda array: array.tolist(), inf_nan_mode="strings")
        return Reply(status, text)
    return Reply(status, b"".join(tensors.dump(_flatten(result, "", {}))), accept)


def failure(error: Exception) -> Reply:
    """The reply for anything that a request raised."""
    if isinstance(error, Refusal):
        return error.reply
    if isinstance(error, InputError | InputTypeError):
        named = _FIELD.match(str(error))  # hotloop's messages start with the argument's name
        return Refusal(422, "invalid", str(error), named and named[1]).reply
    if isinstance(error, DivergenceError):
        return Refusal(422, "diverged", str(error)).reply
    if isinstance(error, OSError):
        message = (
            f"The state folder could not be used: {error.strerror}. Nothing was changed. "
            "Check that its disk has space, and send the request again."
        )
        return Refusal(507, "storage", message).reply
    if isinstance(error, MemoryError):
        return Refusal(429, "busy", "The server is short of memory. Try again later.").reply
    _log.error("A request failed.", exc_info=error)
    if isinstance(error, HotloopError):
        return Refusal(503, "unavailable", str(error)).reply
    return Refusal(500, "internal", "This is a fault in hotloop. See the server's log.").reply
