"""Bodies to checked arguments, and results and exceptions to replies."""

from __future__ import annotations

import codecs
import contextlib
import logging
import re
import threading
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from hotloop._arrays import Array
from hotloop._errors import DivergenceError, HotloopError, InputError, InputTypeError
from hotloop._safetensors import serialise
from hotloop._service.codec import json_reader, tensor_reader
from hotloop._service.messages import JSON, ApiError, RawRequest, Reply
from hotloop._service.settings import Limits

Body = TypeVar("Body", bound=BaseModel)

_log = logging.getLogger("hotloop.service")
_FIELD = re.compile(r"([a-z][\w.]*)")
_FRAMEWORK = re.compile(r"(?!true|false|null)[a-z]+")  # torch's tools add "format": "pt".
_SHORT_TEXT = 2**16
_LONGEST_OPTION_LIST = 1024

# Long JSON is parsed and written by one thread at a time, so that only one set of its working
# copies exists. That costs no speed, since the work holds the GIL anyway.
_long_json = threading.Lock()


def decode(request: RawRequest, limits: Limits) -> dict[str, Any]:
    """Return a body's values by name. Lists become arrays, except in a new model's options."""
    body = request.body
    text_bytes = len(body) if request.content_type == JSON else int.from_bytes(body[:8], "little")
    with _long_json if text_bytes > _SHORT_TEXT else contextlib.nullcontext():
        try:
            return _decode(request, limits)
        except ApiError as error:
            # The tracebacks hold the parsed objects, which must not outlive the lock.
            error.__cause__ = error.__context__ = None
            refusal = error.with_traceback(None)
    raise refusal


def _decode(request: RawRequest, limits: Limits) -> dict[str, Any]:
    def converted(name: str, value: object) -> object:
        if (request.operation, name) == ("loss_grad", "wrt") and type(value) is list:
            return value  # It may hold names.
        return _converted(name, value, request.operation == "create")

    if request.content_type == JSON:
        text = request.body.removeprefix(codecs.BOM_UTF8) or b"{}"
        fields = json_reader.parse(text, "The body", limits)
        if not isinstance(fields, dict):
            raise ApiError(422, "invalid", "The body must be a JSON object of named arguments.")
        return {name: converted(name, x) for name, x in fields.items()}
    try:
        arrays, metadata = tensor_reader.load(request.body)
    except ValueError as error:
        raise ApiError(400, "malformed", f"The body is not safetensors: {error}.") from error
    limits.require("max_names", len(arrays) + len(metadata), "body", "Send only the arguments.")
    flat: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in arrays.items()}
    for name, entry in metadata.items():
        if name != "format" or not _FRAMEWORK.fullmatch(entry):
            value = json_reader.parse(entry.encode(), f"__metadata__[{name!r}]", limits)
            flat[name] = converted(name, value)
    return _nested(flat) if "/" in "".join(flat) else flat


def _converted(field: str, value: object, keeps_lists: bool) -> object:
    """Return a parsed JSON value with its lists as arrays, or with their lengths checked."""
    if isinstance(value, dict):
        return {name: _converted(f"{field}/{name}", x, keeps_lists) for name, x in value.items()}
    if not isinstance(value, list | json_reader.UnparsedList):
        return value
    try:
        array = json_reader.as_numbers(value)
    except ValueError as error:
        raise ApiError(422, "invalid", f"{field[:200]}: {error}.", field) from error
    if not keeps_lists:
        return array
    if array.ndim > 1 or array.size > _LONGEST_OPTION_LIST:
        message = f"{field[:200]} has shape {array.shape}, but an option is at most a short list."
        raise ApiError(422, "invalid", message, field)
    return value if isinstance(value, list) else array.tolist()


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Group names such as `batch/obs` under their first part."""
    fields = {name: value for name, value in flat.items() if "/" not in name}
    for name, value in flat.items():
        group, slash, rest = name.partition("/")
        if slash:
            if group in flat:
                raise ApiError(422, "invalid", f"Give {group} or {name}, but not both.", group)
            fields.setdefault(group, {})[rest] = value
    return fields


def check(schema: type[Body], fields: Mapping[str, Any]) -> Body:
    """Return `fields` as a `schema`, or raise a 422 that names the first field at fault."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = "/".join(map(str, first["loc"]))
        message = f"{field}: {first['msg'].removeprefix('Value error, ')}"
        raise ApiError(422, "invalid", message.rstrip(".") + ".", field) from error


def _flatten(result: Mapping[str, Any], prefix: str, flat: dict[str, Array]) -> dict[str, Array]:
    for name, value in result.items():
        if type(value) is dict:
            _flatten(value, f"{prefix}{name}/", flat)
        elif type(value) is tuple:
            _flatten({str(i): x for i, x in enumerate(value)}, f"{prefix}{name}/", flat)
        else:
            flat[prefix + name] = np.asarray(value)
    return flat


def array_bytes(result: Mapping[str, Any]) -> int:
    """Return the bytes of all the arrays in a result."""
    return sum([array.nbytes for array in _flatten(result, "", {}).values()])


def encode(result: Mapping[str, Any], status: int = 200) -> Reply:
    """Return plain values as a JSON reply."""
    return Reply(status, to_json(result, fallback=lambda x: x.tolist(), inf_nan_mode="strings"))


def encode_arrays(result: Mapping[str, Any], accept: str) -> Reply:
    """Return arrays, or dicts and tuples of arrays, as a reply of the type `accept`."""
    if accept != JSON:
        return Reply(200, b"".join(serialise(_flatten(result, "", {}))), accept)
    with _long_json if array_bytes(result) > _SHORT_TEXT else contextlib.nullcontext():
        return encode(result)


def failure(error: Exception) -> Reply:
    """Return the reply for anything that a request raised."""
    # A traceback holds the request's arrays, often in a cycle that would wait for the collector.
    try:
        return _explained(error).reply
    finally:
        error.__traceback__ = error.__cause__ = error.__context__ = None


def _explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError | InputTypeError):
        named = _FIELD.match(str(error))  # hotloop's messages start with the argument's name
        return ApiError(422, "invalid", str(error), named and named[1])
    if isinstance(error, DivergenceError):
        return ApiError(422, "diverged", str(error))
    if isinstance(error, OSError):
        message = (
            f"The state folder could not be used: {error.strerror}. Nothing was changed. "
            "Free some space on its disk, or delete a model, and send the request again."
        )
        return ApiError(507, "storage", message)
    if isinstance(error, MemoryError):
        return ApiError(429, "busy", "The server is short of memory. Try again later.")
    _log.error("A request failed.", exc_info=error)
    if isinstance(error, HotloopError):
        return ApiError(503, "unavailable", str(error))
    return ApiError(500, "internal", "This is a fault in hotloop. See the server's log.")
