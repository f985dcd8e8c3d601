"""The OpenAPI paths of the operator's methods and losses, each with its own arguments."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop._service.api import openapi
from hotloop._service.api.routes import ROUTES
from hotloop._service.messages import JSON

_ROUTES = {route.operation: route for route in ROUTES}
_NUMBER: dict[str, Any] = {"type": ["number", "boolean"]}
_MOST_SHOWN = 64  # numbers in one argument of an example


def _any_array(depth: int = 5) -> dict[str, Any]:
    if not depth:
        return _NUMBER
    return {"type": ["array", "number", "boolean"], "items": _any_array(depth - 1)}


def _path(operation: str, name: str, summary: str, body: dict[str, Any], secured: bool) -> Any:
    described = copy.deepcopy(openapi.operation(_ROUTES[operation], secured))
    described["parameters"] = [x for x in described["parameters"] if x["in"] != "path"]
    described["requestBody"]["content"][JSON] = body
    tags = [name.partition("/")[0]]
    identity = {"operationId": f"{operation}/{name}", "summary": summary, "tags": tags}
    return {"post": described | identity}


def _object(properties: Mapping[str, Any], required: Sequence[str]) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": dict(properties), "required": list(required)}


def of_loss(name: str, arguments: Sequence[str], secured: bool) -> dict[str, Any]:
    """Return the path of a Julia loss."""
    wrt = {
        "type": "array",
        "items": {"enum": [*arguments, *range(len(arguments))]},
        "description": "Arguments, by name or position. By default it is all that hold floats.",
    }
    body = {"schema": _object({x: _any_array() for x in arguments} | {"wrt": wrt}, arguments)}
    summary = f"{name}({', '.join(arguments)}) and its gradients"
    return {f"/v1/losses/{name}/grad": _path("loss_grad", name, summary, body, secured)}


def of_model(name: str, methods: Mapping[str, Any], secured: bool) -> dict[str, Any]:
    """Return two paths for each of the `methods` in a model's description."""
    paths = {}
    for method, about in methods.items():
        for operation in ("call", "run"):
            arguments, is_run = about["arguments"], operation == "run"
            body: dict[str, Any] = {"schema": _group(arguments, is_run)}
            example = _example(arguments, is_run)
            if is_run and "steps" not in arguments:
                steps = {"type": "integer", "minimum": 1, "description": "If no tensor is given."}
                body["schema"]["properties"]["steps"] = steps
                example = example if example is None else example | {"steps": 1}
            if example is not None:
                body["examples"] = {name: {"value": example}}
            summary = ("Many steps: " if is_run else "") + (about["summary"] or method)
            path = _path(operation, f"{name}/{method}", summary, body, secured)
            paths[f"/v1/models/{name}/{operation}/{method}"] = path
    return paths


def _group(arguments: Mapping[str, Any], is_run: bool) -> dict[str, Any]:
    required = [name for name, about in arguments.items() if about["required"]]
    return _object({name: _schema(x, is_run) for name, x in arguments.items()}, required)


def _schema(about: Mapping[str, Any], is_run: bool) -> dict[str, Any]:
    schema: dict[str, Any]
    match about["type"]:
        case "tensor":
            schema = _tensor(about, is_run)
        case "group" if "fields" in about:
            schema = _group(about["fields"], is_run)
        case "group":
            schema = {"type": "object", "additionalProperties": _any_array()}
        case "any":
            schema = {"description": "An array, which becomes a tensor, or a plain value."}
        case kind:
            schema = {"type": kind} | _bounds(about)
            if is_run and kind != "string":
                schema = {"anyOf": [schema, {"type": "array", "items": schema}]}
    if about.get("nullable"):
        schema = {"anyOf": [schema, {"type": "null"}]}
    return schema | ({"default": about["default"]} if "default" in about else {})


def _bounds(about: Mapping[str, Any]) -> dict[str, Any]:
    return {key: about[key] for key in ("minimum", "maximum", "enum") if key in about}


def _tensor(about: Mapping[str, Any], is_run: bool) -> dict[str, Any]:
    dtype = about.get("dtype", "tensor")
    if "shape" not in about:
        return _any_array() | {"description": dtype + ("[steps, ...]" if is_run else "")}
    shape = ["steps"] * is_run + about["shape"]
    kind = "boolean" if dtype == "bool" else "integer" if "int" in dtype else "number"
    schema: dict[str, Any] = {"type": kind} | _bounds(about)
    for size in reversed(shape):
        length = {"minItems": size, "maxItems": size} if type(size) is int else {"minItems": 1}
        schema = {"type": "array", "items": schema, **length}
    return schema | {"description": f"{dtype}[{', '.join(map(str, shape))}]"}


def _example(arguments: Mapping[str, Any], is_run: bool) -> dict[str, Any] | None:
    """Return a body of zeros, if every argument that is required declares enough for one."""
    body = {}
    for name, about in arguments.items():
        if not about["required"]:
            continue
        if "shape" not in about:
            return None
        value: Any = False if about.get("dtype") == "bool" else 0
        count = 1
        for size in reversed([1] * is_run + about["shape"]):
            size = size if type(size) is int else 1
            if (count := count * size) > _MOST_SHOWN:
                return None
            value = [value] * size
        body[name] = value
    return body
