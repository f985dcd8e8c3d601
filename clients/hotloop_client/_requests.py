"""The request that each method sends, and how to read its reply.

Nothing here does any I/O, so the blocking client and the asyncio one share all of it.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from hotloop_client import _safetensors
from hotloop_client._arrays import Array, Convert, as_array, kind_of
from hotloop_client._errors import ConflictError, InputError, InputTypeError

T = TypeVar("T")
Fields = dict[str, Any]
EmbeddingGrad = tuple[Any, Any, Any]
SacGrad = tuple[Fields, Fields]

JSON = "application/json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_BATCH = ("obs", "action", "reward", "next_obs", "terminated")


@dataclass(frozen=True)
class ApiRequest(Generic[T]):
    """A request to the service, with the function that turns its reply into a `T`."""

    method: str
    path: str
    read: Callable[[Fields], T]
    body: bytes = b""
    media_type: str = JSON
    changes: bool = False
    """Whether applying it twice would differ from applying it once."""
    file: Path | None = None
    """The checkpoint that a PUT sends, or where that of a GET goes."""
    steps: int = 0
    """How many steps it asks for, if its progress can be watched."""


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype) or value is np.float32 or value is np.float64:
        return np.dtype(value).name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not plain data")


def json_text(name: str, value: object) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except (TypeError, RecursionError) as error:
        raise InputTypeError(f"{name} can't be sent: {error}.") from error
    except ValueError as error:
        raise InputError(f"{name} is {value!r}, but it must be finite.") from error


def _json_body(pairs: Iterable[tuple[str, Any]]) -> bytes:
    return (
        "{" + ",".join(f"{json.dumps(key)}:{json_text(key, x)}" for key, x in pairs) + "}"
    ).encode()


def _binary(
    path: str,
    read: Callable[[Fields], T],
    arrays: Mapping[str, Any],
    values: Mapping[str, Any] | None = None,
    *,
    changes: bool = False,
    method: str = "POST",
    steps: int = 0,
) -> ApiRequest[T]:
    body = _safetensors.encode(
        {name: as_array(name, x) for name, x in arrays.items() if x is not None},
        {name: json_text(name, x) for name, x in (values or {}).items() if x is not None},
    )
    return ApiRequest(method, path, read, body, _safetensors.MEDIA_TYPE, changes, steps=steps)


def _nothing(reply: Fields) -> None:
    return None


def _group(reply: Fields, group: str, convert: Convert) -> Fields:
    members = {key.partition("/")[2]: x for key, x in reply.items() if key.startswith(f"{group}/")}
    if not members:
        raise KeyError(group)
    return {key: convert(array[()]) for key, array in members.items()}


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputTypeError(f"{name} is a {type(value).__name__}, but it must map text to arrays.")
    return value


def _batch(batch: object) -> Fields:
    rule = f"It must hold {', '.join(_BATCH)}: by name, or in that order."
    if isinstance(batch, Mapping):
        if missing := [name for name in _BATCH if name not in batch]:
            raise InputError(f"batch lacks {', '.join(missing)}. {rule}")
        batch = [batch[name] for name in _BATCH]
    if not isinstance(batch, tuple | list):
        raise InputTypeError(f"batch is a {type(batch).__name__}. {rule}")
    if len(batch) != len(_BATCH):
        raise InputError(f"batch has {len(batch)} entries. {rule}")
    return {f"batch/{name}": x for name, x in zip(_BATCH, batch, strict=True)}


def checked_name(name: object) -> str:
    """Check a name for a path, since an escaped `/` would be decoded again."""
    if not isinstance(name, str):
        raise InputTypeError(f"name is {name!r}, but it must be text. Use str(name).")
    if not _NAME.fullmatch(name):
        raise InputError(
            f"name is {name[:80]!r}, but it must be 1 to 64 of A-Z a-z 0-9 _ . - "
            "and start with a letter or digit."
        )
    return name


def model_path(name: object) -> str:
    return "/v1/models/" + checked_name(name)


def info() -> ApiRequest[Fields]:
    return ApiRequest("GET", "/v1/info", dict)


def ready() -> ApiRequest[None]:
    return ApiRequest("GET", "/readyz", _nothing)


def models() -> ApiRequest[list[str]]:
    return ApiRequest("GET", "/v1/models", lambda reply: list(reply["models"]))


def damaged_models() -> ApiRequest[list[str]]:
    return ApiRequest("GET", "/v1/models", lambda reply: list(reply.get("damaged", ())))


def create(name: str, kind: str, arguments: Mapping[str, Any]) -> ApiRequest[Fields]:
    body = _json_body([*arguments.items(), ("kind", kind)])
    return ApiRequest("PUT", model_path(name), dict, body, changes=True)


def describe(name: str, kind: str) -> ApiRequest[Fields]:
    def read(reply: Fields) -> Fields:
        if reply["kind"] != kind:
            raise ConflictError(f"{name!r} is of kind {reply['kind']}, not {kind}.")
        return reply

    return ApiRequest("GET", model_path(name), read)


def delete(name: str) -> ApiRequest[None]:
    return ApiRequest("DELETE", model_path(name), _nothing, changes=True)


def stop(name: str) -> ApiRequest[Fields]:
    return ApiRequest("POST", f"{model_path(name)}/stop", dict, changes=True)


def recover(name: str) -> ApiRequest[Fields]:
    return ApiRequest("POST", f"{model_path(name)}/recover", dict)


def get_state(name: str) -> ApiRequest[dict[str, Array]]:
    return ApiRequest("GET", f"{model_path(name)}/state", dict, media_type=_safetensors.MEDIA_TYPE)


def put_state(name: str, state: object) -> ApiRequest[None]:
    path = f"{model_path(name)}/state"
    return _binary(path, _nothing, _mapping("state", state), changes=True, method="PUT")


def configure(name: str, settings: Mapping[str, Any]) -> ApiRequest[Fields]:
    return ApiRequest("PATCH", model_path(name), dict, _json_body(settings.items()), changes=True)


def _file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"path is {type(path).__name__}, but it must be a str or a Path.")
    return Path(path)


def save(name: str, path: object) -> ApiRequest[None]:
    route, binary = f"{model_path(name)}/checkpoint", _safetensors.MEDIA_TYPE
    return ApiRequest("GET", route, _nothing, media_type=binary, file=_file(path))


def load_checkpoint(name: str, path: object) -> ApiRequest[Fields]:
    return ApiRequest("PUT", f"{model_path(name)}/checkpoint", dict, changes=True, file=_file(path))


def snapshots(name: str) -> ApiRequest[list[Fields]]:
    return ApiRequest("GET", f"{model_path(name)}/snapshots", lambda x: list(x["snapshots"]))


def _snapshot_path(name: str, snapshot: str) -> str:
    return f"{model_path(name)}/snapshots/{checked_name(snapshot)}"


def take_snapshot(name: str, snapshot: str) -> ApiRequest[Fields]:
    return ApiRequest("PUT", _snapshot_path(name, snapshot), dict, changes=True)


def restore(name: str, snapshot: str) -> ApiRequest[Fields]:
    return ApiRequest("POST", f"{_snapshot_path(name, snapshot)}/restore", dict, changes=True)


def delete_snapshot(name: str, snapshot: str) -> ApiRequest[None]:
    return ApiRequest("DELETE", _snapshot_path(name, snapshot), _nothing, changes=True)


def rows(name: str, ids: Any, table: str | None) -> ApiRequest[Any]:
    convert, path = kind_of(ids), f"{model_path(name)}/rows"
    return _binary(path, lambda reply: convert(reply["rows"]), {"ids": ids}, {"table": table})


def neighbours(
    name: str, ids: Any, vectors: Any, k: int, table: str | None
) -> ApiRequest[tuple[Any, Any]]:
    convert = kind_of(ids, vectors)
    return _binary(
        f"{model_path(name)}/neighbours",
        lambda reply: (convert(reply["ids"]), convert(reply["similarities"])),
        {"ids": ids, "vectors": vectors},
        {"k": k, "table": table},
    )


def add(name: str, **arrays: Any) -> ApiRequest[None]:
    return _binary(f"{model_path(name)}/transitions", _nothing, arrays, changes=True)


def act(name: str, obs: Any, deterministic: bool) -> ApiRequest[Any]:
    convert = kind_of(obs)
    return _binary(
        f"{model_path(name)}/act",
        lambda reply: convert(reply["action"]),
        {"obs": obs},
        {"deterministic": deterministic},
        changes=deterministic is not True,  # Sampling moves a random counter.
    )


def update(name: str, steps: int, indices: Any, noise: Any) -> ApiRequest[Fields]:
    convert = kind_of(indices, noise)
    return _binary(
        f"{model_path(name)}/update",
        lambda reply: {key: convert(values) for key, values in reply.items()},
        {"indices": indices, "noise": noise},
        {"steps": steps},
        changes=True,
        steps=steps if isinstance(steps, int | np.integer) else 0,
    )


def train(name: str, **pairs: Any) -> ApiRequest[Any]:
    convert, path = kind_of(*pairs.values()), f"{model_path(name)}/train"
    arrays = {key: as_array(key, x) for key, x in pairs.items() if x is not None}
    steps = min((len(x) for x in arrays.values() if x.ndim), default=0)
    return _binary(path, lambda reply: convert(reply["loss"]), arrays, changes=True, steps=steps)


def embedding_grad(name: str | None, sparse: bool, **arrays: Any) -> ApiRequest[EmbeddingGrad]:
    """Ask for the gradient of the model `name`, or with `None` of the tables among `arrays`."""
    convert = kind_of(*arrays.values())

    def read(reply: Fields) -> EmbeddingGrad:
        def gradient(key: str) -> Any:
            if sparse:
                return convert(reply[f"{key}/ids"]), convert(reply[f"{key}/rows"])
            return convert(reply[key])

        return convert(reply["loss"][()]), gradient("d_center"), gradient("d_context")

    base = "/v1/embedding" if name is None else model_path(name)
    return _binary(f"{base}/grad", read, arrays, {"sparse": sparse})


def _sac_grad(base: str, arrays: Fields, values: Fields) -> ApiRequest[SacGrad]:
    convert = kind_of(*arrays.values())

    def read(reply: Fields) -> SacGrad:
        return _group(reply, "losses", convert), _group(reply, "grads", convert)

    return _binary(f"{base}/grad", read, arrays, values)


def agent_grad(name: str, batch: object, noise: Any, seed: int | None) -> ApiRequest[SacGrad]:
    return _sac_grad(model_path(name), _batch(batch) | {"noise": noise}, {"seed": seed})


def sac_grad(
    params: object, batch: object, noise: Any, seed: int | None, options: Mapping[str, Any]
) -> ApiRequest[SacGrad]:
    arrays = {f"params/{key}": x for key, x in _mapping("params", params).items()}
    values = {"seed": seed} | {f"options/{key}": x for key, x in options.items()}
    return _sac_grad("/v1/sac", arrays | _batch(batch) | {"noise": noise}, values)
