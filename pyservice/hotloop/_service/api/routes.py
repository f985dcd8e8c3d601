"""Every route, once: the app serves this table, and the OpenAPI document describes it.

The examples work in this order, with the deletion last.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from hotloop._service.api import schemas as s
from hotloop._service.messages import ApiError


class Route(NamedTuple):
    """A method on a path. `replies` and `bodies` hold a schema for each kind of model."""

    method: str
    path: str
    operation: str
    summary: str
    replies: tuple[type[BaseModel], ...] = ()
    bodies: tuple[type[BaseModel], ...] = ()
    examples: Mapping[str, Any] = {}
    """Bodies, by the name of the model that they go to."""


MODEL = "/v1/models/{name}"
SNAPSHOT = f"{MODEL}/snapshots/{{snapshot}}"
LOSS = "/v1/losses/{loss}/grad"

_PAIRS = {"center_ids": [0, 1], "context_ids": [1, 1], "labels": [1, 0]}
_TABLES = {"center": [[0.1, 0.2], [0.3, -0.1]], "context": [[0.5, 0.0], [-0.2, 0.4]]}
_BATCH = {
    "obs": [[0.1, 0.2], [0.3, 0.4]],
    "action": [[0.5], [-0.5]],
    "reward": [1.0, 0.0],
    "next_obs": [[0.3, 0.4], [0.5, 0.6]],
    "terminated": [False, True],
}
_CRITICS = [f"{group}.qf{i}.0" for group in ("critic", "critic_target") for i in (0, 1)]
_LAYERS = {"actor.mu": [0.1, -0.2], "actor.log_std": [0.0, 0.1]}
_LAYERS |= {name: [0.3, -0.1, 0.2] for name in _CRITICS}
_PARAMS: dict[str, Any] = {f"{name}.weight": [row] for name, row in _LAYERS.items()}
_PARAMS |= {f"{name}.bias": [0.0] for name in _LAYERS}
_NEW = {
    "agent": {"kind": "sac", "obs_dim": 2, "action_dim": 1, "hidden": [16], "batch_size": 32},
    "words": {"kind": "embedding", "vocab": 2, "dim": 2},
}

# fmt: off
ROUTES = (
    Route("POST", "/v1/embedding/grad", "embedding_grad", "The skip-gram loss and its gradients",
          (s.EmbeddingGradients,), (s.EmbeddingGrad,), {"example": _TABLES | _PAIRS}),
    Route("POST", "/v1/sac/grad", "sac_grad", "SAC's losses and their gradients",
          (s.SacGradients,), (s.SacGrad,), {"example": {"params": _PARAMS, "batch": _BATCH}}),
    Route("GET", "/v1/losses", "list_losses", "List the served losses", (s.LossNames,)),
    Route("POST", LOSS, "loss_grad", "A served loss and its gradients",
          (s.LossGradients,), (s.Named,)),
    Route("GET", "/v1/models", "list", "List the models", (s.Names,)),
    Route("PUT", MODEL, "create", "Create a model", (s.Description,), (*s.NEW.values(),), _NEW),
    Route("GET", MODEL, "describe", "Describe a model, and the progress of its update",
          (s.Description,)),
    Route("PATCH", MODEL, "configure", "Change a model's settings",
          (s.Description,), (s.NewSettings,), {"agent": {"lr": 0.001}}),
    Route("POST", f"{MODEL}/call/{{method}}", "call", "Take one step of a fused method",
          (s.Named,), (s.Named,)),
    Route("POST", f"{MODEL}/run/{{method}}", "run", "Take many steps of a fused method",
          (s.Named,), (s.Named,)),
    Route("POST", f"{MODEL}/transitions", "transitions", "Add to an agent's replay buffer",
          (s.Stored,), (s.Transitions,), {"agent": _BATCH}),
    Route("POST", f"{MODEL}/update", "update", "Run an agent's updates",
          (s.Metrics,), (s.Update,), {"agent": {"steps": 10}}),
    Route("POST", f"{MODEL}/act", "act", "Choose actions",
          (s.Action,), (s.Act,), {"agent": {"obs": [0.1, 0.2]}}),
    Route("POST", f"{MODEL}/train", "train", "Train embeddings on [steps, batch] pairs",
          (s.Losses,), (s.Pairs,), {"words": {name: [x] for name, x in _PAIRS.items()}}),
    Route("POST", f"{MODEL}/grad", "grad", "Gradients at a model's present weights",
          (s.SacGradients, s.EmbeddingGradients), (s.BatchGrad, s.PairsGrad),
          {"agent": {"batch": _BATCH}, "words": _PAIRS}),
    Route("POST", f"{MODEL}/rows", "rows", "Read rows of an embedding table",
          (s.Rows,), (s.RowIds,), {"words": {"ids": [1]}}),
    Route("POST", f"{MODEL}/neighbours", "neighbours", "Find a table's nearest rows, by cosine",
          (s.Neighbours,), (s.Query,), {"words": {"ids": [1], "k": 1}}),
    Route("GET", f"{MODEL}/state", "get_state", "Read a model's weights", (s.State,)),
    Route("PUT", f"{MODEL}/state", "put_state", "Replace a model's weights",
          (), (s.State,), {"words": _TABLES}),
    Route("GET", f"{MODEL}/checkpoint", "get_checkpoint", "Download a whole model"),
    Route("PUT", f"{MODEL}/checkpoint", "put_checkpoint", "Restore a model from a checkpoint",
          (s.Description,)),
    Route("GET", f"{MODEL}/snapshots", "list_snapshots", "List a model's snapshots",
          (s.Snapshots,)),
    Route("PUT", SNAPSHOT, "put_snapshot", "Take a snapshot, in place of any with its name",
          (s.Snapshot,)),
    Route("POST", f"{SNAPSHOT}/restore", "restore_snapshot", "Go back to a snapshot",
          (s.Description,)),
    Route("DELETE", SNAPSHOT, "delete_snapshot", "Delete a snapshot"),
    Route("POST", f"{MODEL}/stop", "stop", "Stop a model's running and waiting updates",
          (s.Description,)),
    Route("POST", f"{MODEL}/recover", "recover", "Load a damaged model up to the damage",
          (s.Description,)),
    Route("DELETE", MODEL, "delete", "Stop a model's updates, and delete it"),
    Route("GET", "/healthz", "health", "Whether the server is alive", (s.Status,)),
    Route("GET", "/readyz", "ready", "Whether it is warmed up, and its disk works", (s.Status,)),
    Route("GET", "/metrics", "metrics", "Metrics for Prometheus"),
    Route("GET", "/v1/info", "info", "Versions, device and limits", (s.Info,)),
)
# fmt: on

PUBLIC = frozenset({"health", "ready"})
"""The operations that need no token."""

_TARGETS = {"call": "{method}", "run": "{method}", "snapshots": "{snapshot}"}
_BY_PATH = {a.path: {b.method: b for b in ROUTES if b.path == a.path} for a in ROUTES}
for _methods in _BY_PATH.values():
    if "GET" in _methods:
        _methods["HEAD"] = _methods["GET"]


def find(path: str) -> tuple[dict[str, Route], str | None, str]:
    """Return a path's routes by method, its model's name, and its method, snapshot or loss."""
    name, target, parts = None, "", path.split("/", 6)
    if path.startswith("/v1/models/"):
        name, parts[3] = parts[3], "{name}"
        if len(parts) > 5 and parts[4] in _TARGETS:
            target, parts[5] = parts[5], _TARGETS[parts[4]]
    elif path.startswith("/v1/losses/"):
        target, parts[3] = parts[3], "{loss}"
    return _BY_PATH.get("/".join(parts), {}), name, target


def choose(methods: dict[str, Route], method: str) -> Route:
    """Return the route for `method` among those that `find` gave, or raise a 404 or 405."""
    if not methods:
        raise ApiError(404, "not_found", "There is no such route. /docs lists them.")
    if method not in methods:
        raise ApiError(405, "method_not_allowed", f"This route takes {', '.join(methods)}.")
    return methods[method]
