"""The OpenAPI document. FastAPI can't derive it, since bodies are parsed off the event loop."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from hotloop._service.api import schemas
from hotloop._service.api.routes import MODEL, PUBLIC, ROUTES, Route
from hotloop._service.code import NAME
from hotloop._service.messages import BINARY, JSON

_ABOUT = """Gradients of a batch, or models that stay on the server and take many updates a request.

To try the examples, first create the models `agent` and `words`. A safetensors body has the same
names as JSON: nested ones are joined by `/`, and what is not an array is JSON in `__metadata__`.
Every GET route also answers HEAD."""
_FILE = {BINARY: {"schema": {"type": "string", "format": "binary"}}}
_ERRORS = {
    400: "The body is malformed.",
    401: "The token is missing or wrong.",
    403: "Host or Origin is another site's.",
    404: "There is no such model, method, snapshot or loss.",
    406: "Accept allows neither format.",
    408: "The body stopped arriving.",
    409: "The model exists with other arguments or is of another kind, or its update was stopped.",
    413: "The body is too large.",
    415: "Content-Type is neither format.",
    422: "A field is invalid or past a limit, or training diverged.",
    429: "Too many requests are waiting, or they hold too much memory.",
    503: "The server is starting or shutting down. On /readyz, also: its disk is full or failing.",
    507: "The state folder's disk is full or failing, or the model's journal is damaged.",
}


def _content(models: Sequence[type[BaseModel]], binary: bool = False) -> dict[str, Any]:
    refs = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
    content: dict[str, Any] = {JSON: {"schema": refs[0] if len(refs) == 1 else {"anyOf": refs}}}
    if binary:
        content |= _FILE
    return content


def _in_path(name: str, examples: Iterable[str] = ()) -> dict[str, Any]:
    schema = {"type": "string", "pattern": f"^{NAME.pattern}$"}
    shown = {x: {"value": x} for x in examples}
    return {"name": name, "in": "path", "required": True, "schema": schema, "examples": shown}


def operation(route: Route, secured: bool) -> dict[str, Any]:
    """Return the description of one route."""
    of_model = route.path.startswith(MODEL)
    success: dict[str, Any] = {"description": "Done."}
    if route.replies:
        binary = (route.method == "POST" and bool(route.bodies)) or route.operation == "get_state"
        success["content"] = _content(route.replies, binary)
    elif route.operation == "metrics":
        success["content"] = {"text/plain": {"schema": {"type": "string"}}}
    elif route.operation == "get_checkpoint":
        success["content"] = _FILE
    responses = {"200" if "content" in success else "204": success}
    if route.operation in ("call", "run"):
        responses["204"] = {"description": "Done. The method returns nothing."}
    if route.operation == "create":
        responses["201"] = success
    for status in _ERRORS if of_model or route.bodies else (401, 403, 503):
        responses[str(status)] = {"$ref": f"#/components/responses/{status}"}
    result: dict[str, Any] = {
        "operationId": route.operation,
        "summary": route.summary,
        "tags": [
            "models" if "/models" in route.path else "gradients" if route.bodies else "server"
        ],
        "responses": responses,
    }
    if secured and route.operation not in PUBLIC:
        result["security"] = [{"token": []}]
    if route.bodies:
        content = _content(route.bodies, binary=True)
        content[JSON]["examples"] = {name: {"value": x} for name, x in route.examples.items()}
        result["requestBody"] = {"required": True, "content": content}
    elif route.operation == "put_checkpoint":
        content = _FILE | {"application/octet-stream": _FILE[BINARY]}
        result["requestBody"] = {"required": True, "content": content}
    examples = {"name": route.examples or ("agent", "words"), "snapshot": ("good",)}
    parameters = [_in_path(x, examples.get(x, ())) for x in re.findall(r"{(\w+)}", route.path)]
    if of_model and route.method != "GET":
        key = {"type": "string", "minLength": 1, "maxLength": 255}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": key})
    return result | ({"parameters": parameters} if parameters else {})


def document(version: str, secured: bool) -> dict[str, Any]:
    """Return the document for the table of routes. `secured` says that a token is required."""
    models: list[type[BaseModel]] = [schemas.Error]
    models += [model for route in ROUTES for model in route.bodies + route.replies]
    _, found = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = operation(route, secured)
    error = _content([schemas.Error])
    return {
        "openapi": "3.1.0",
        "info": {"title": "hotloop", "version": version, "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": found["$defs"],
            "responses": {str(n): {"description": x, "content": error} for n, x in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
