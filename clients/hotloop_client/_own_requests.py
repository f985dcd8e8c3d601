"""The requests for the operator's own methods and losses, whose arguments the server lists."""

from __future__ import annotations

import dataclasses
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop_client import _safetensors
from hotloop_client._arrays import Array, Convert, as_array, kind_of
from hotloop_client._errors import InputError, InputTypeError, NotFoundError
from hotloop_client._requests import ApiRequest, Fields, checked_name, json_text, model_path

LossGrad = tuple[Any, tuple[Any, ...]]


def by_name(function: str, names: Sequence[str], args: Sequence[Any], kwargs: Fields) -> Fields:
    """Return a call's arguments by name, given the `names` of its function's parameters."""
    if len(args) > len(names):
        raise InputTypeError(
            f"{function}() got {len(args)} arguments, but it takes {', '.join(names) or 'none'}."
        )
    named = dict(zip(names, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise InputTypeError(f"{function}() got {min(twice)} both by position and by name.")
    return named | kwargs


def _flat(named: Mapping[str, Any]) -> Fields:
    """Spread the dicts, dataclasses and tuples among the arguments over names of their own."""
    flat: Fields = {}
    for name, value in named.items():
        if dataclasses.is_dataclass(value):
            value = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        elif hasattr(value, "_asdict"):
            value = value._asdict()
        elif type(value) is tuple and any(getattr(x, "ndim", 0) for x in value):
            value = dict(enumerate(value))
        is_group = isinstance(value, Mapping)
        flat |= {f"{name}/{key}": x for key, x in value.items()} if is_group else {name: value}
    return flat


def _split(flat: Fields) -> tuple[dict[str, Array], dict[str, str]]:
    plain = {n: x for n, x in flat.items() if x is None or type(x) in (bool, int, float, str)}
    arrays = {name: as_array(name, x) for name, x in flat.items() if name not in plain}
    return arrays, {name: json_text(name, x) for name, x in plain.items()}


def _result(reply: Fields, convert: Convert) -> Any:
    """Return what a method returned: nothing, one value, a tuple, or a dict."""
    values = {name: convert(array[()]) for name, array in reply.items()}
    if values.keys() <= {"result"}:
        return values.get("result")
    items = [f"result/{i}" for i in range(len(values))]
    return tuple(map(values.get, items)) if values.keys() == set(items) else values


def take_steps(
    name: str, operation: str, methods: Fields, method: str, args: Sequence[Any], kwargs: Fields
) -> ApiRequest[Any]:
    """Ask a model to "call" or "run" one of its `methods`, as its description lists them."""
    if not isinstance(method, str) or method not in methods:
        raise NotFoundError(f"{name!r} has no method {method!r}, only {', '.join(methods)}.")
    flat = _flat(by_name(method, list(methods[method]["arguments"]), args, kwargs))
    (arrays, values), convert, steps = _split(flat), kind_of(*flat.values()), 0
    if operation == "run":
        given = flat.get("steps")
        lengths = (len(x) for x in arrays.values() if x.ndim)
        steps = next(lengths, given if isinstance(given, int) else 0)
    return ApiRequest(
        "POST",
        f"{model_path(name)}/{operation}/{urllib.parse.quote(method)}",
        lambda reply: _result(reply, convert),
        _safetensors.encode(arrays, values),
        _safetensors.MEDIA_TYPE,
        changes=True,
        steps=steps,
    )


def losses() -> ApiRequest[dict[str, list[str]]]:
    return ApiRequest("GET", "/v1/losses", lambda reply: dict(reply["losses"]))


def arguments_of(name: str, served: Mapping[str, list[str]]) -> tuple[str, ...]:
    """Return the names of a loss's arguments, given those of all that are `served`."""
    if checked_name(name) not in served:
        others = ", ".join(served) or "none"
        raise NotFoundError(f"There is no loss named {name!r}. The server has {others}.")
    return tuple(served[name])


def loss_grad(
    name: str, names: Sequence[str], args: Sequence[Any], kwargs: Fields, wrt: Sequence[int | str]
) -> ApiRequest[LossGrad]:
    positions = {key: x for i, x in enumerate(names) for key in (i, x)}
    if not isinstance(wrt, list | tuple | range) or not all(
        type(x) in (int, str) and x in positions for x in wrt
    ):
        raise InputError(f"wrt is {wrt!r}, but it must list some of {list(names)}, or positions.")
    wanted, named = [positions[x] for x in wrt], by_name(name, names, args, kwargs)
    (arrays, values), convert = _split(named), kind_of(*named.values())

    def read(reply: Fields) -> LossGrad:
        return convert(reply["loss"][()]), tuple(convert(reply[f"grads/{x}"]) for x in wanted)

    body = _safetensors.encode(arrays, values | {"wrt": json_text("wrt", wanted)})
    return ApiRequest("POST", f"/v1/losses/{name}/grad", read, body, _safetensors.MEDIA_TYPE)
