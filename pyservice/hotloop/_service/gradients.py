"""Gradients, for stateless routes and for stored models."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop import SAC, embedding_grad
from hotloop._arrays import Array, padded_size, require_finite
from hotloop._backend import Placement, Stored
from hotloop._errors import DivergenceError, InputError
from hotloop._sac.learner import working_bytes
from hotloop._sac.options import Options
from hotloop._service import schemas, wire
from hotloop._service.messages import JSON, Call, Reply
from hotloop._service.settings import Limits

_SIZES = {field.name for field in dataclasses.fields(Options)} - {"actor_hidden", "critic_hidden"}


def sac_options(arguments: Mapping[str, Any], limits: Limits) -> Options:
    """Checked arguments of `SAC`, from which its size is known before anything is allocated."""
    given = {name: x for name, x in arguments.items() if name in _SIZES and x is not None}
    for name in ("actor_hidden", "critic_hidden"):
        given[name] = arguments["hidden"] if arguments[name] is None else arguments[name]
    # The rates are not resolved here, so the decay that is checked against them is left to SAC.
    given["weight_decay"] = 0.0
    options = Options(**given)
    layers = len(options.actor_hidden) + 1 + options.n_critics * (len(options.critic_hidden) + 1)
    limits.require("max_layers", layers, "hidden", "Use fewer layers or critics.")
    return options


def require_pairs(pairs: int, table: Stored, limits: Limits) -> None:
    """The engine keeps a few sets of the rows that a batch gathers."""
    size = 8 * padded_size(pairs) * table.shape[-1] * max(4, table.itemsize)
    limits.require("max_model_bytes", size, "center_ids", "Split the batch.")


def of_embedding(
    center: Stored, context: Stored, body: schemas.PairsGrad, limits: Limits, placement: Placement
) -> dict[str, Any]:
    if center.ndim == 2:
        require_pairs(body.center_ids.size, center, limits)
    pairs = body.center_ids, body.context_ids, body.labels
    loss, *grads = embedding_grad(
        center,
        context,
        *pairs,
        sparse=body.sparse,
        backend=placement.backend,
        device=placement.device,
    )
    if not np.isfinite(loss):
        require_finite("center", np.asarray(center))
        require_finite("context", np.asarray(context))
        raise DivergenceError("The loss overflowed. Scale center and context down.")
    if body.sparse:
        grads = [{"ids": ids, "rows": rows} for ids, rows in grads]
    return {"loss": loss, "d_center": grads[0], "d_context": grads[1]}


def of_sac(agent: SAC, options: Options, body: schemas.BatchGrad, limits: Limits) -> dict[str, Any]:
    count = len(body.batch.obs) if body.batch.obs.ndim == 2 and body.batch.obs.size else 1
    size = working_bytes(options, padded_size(count))
    limits.require("max_model_bytes", size, "batch", "Split the batch.")
    noise = body.noise
    if noise is None:
        noise = np.random.default_rng(body.seed).standard_normal((2, count, agent.action_dim))
    losses, grads = agent.grad(vars(body.batch), noise)
    return {"losses": losses, "grads": grads}


def _architecture(params: Mapping[str, Array]) -> dict[str, Any]:
    def shapes(prefix: str, ndim: int) -> list[tuple[int, ...]]:
        weights = (params.get(f"{prefix}.{i}.weight") for i in range(len(params) * 2))
        return [x.shape for x in weights if x is not None and x.ndim == ndim]

    actor, critic, mean = shapes("actor.latent_pi", 2), shapes("critic.qf0", 2), "actor.mu.weight"
    if mean not in params or params[mean].ndim != 2 or not critic:
        raise InputError(f"params lacks the matrix {mean} or critic.qf0.0.weight. Send it whole.")
    return {
        "obs_dim": (actor[0] if actor else params[mean].shape)[1],
        "action_dim": len(params[mean]),
        "actor_hidden": [shape[0] for shape in actor],
        "critic_hidden": [shape[0] for shape in critic[:-1]],
        "n_critics": next(i for i in itertools.count(1) if f"critic.qf{i}.0.weight" not in params),
        "layer_norm": bool(shapes("critic.qf0", 1)),
    }


def handle(call: Call, limits: Limits, placement: Placement) -> Reply:
    """Answer "embedding_grad" or "sac_grad". Any number of threads may call this."""
    fields = wire.decode(call, limits)
    if call.operation == "embedding_grad":
        given = wire.check(schemas.EmbeddingGrad, fields)
        result = of_embedding(given.center, given.context, given, limits, placement)
    else:
        result = _of_params(wire.check(schemas.SacGrad, fields), limits, placement)
    if call.accept == JSON:
        wire.require_short(result, limits)
    return wire.encode(result, call.accept)


def _of_params(body: schemas.SacGrad, limits: Limits, placement: Placement) -> dict[str, Any]:
    arguments = _architecture(body.params) | vars(body.options)
    arguments |= {"batch_size": 1, "buffer_size": 1}
    options = sac_options(arguments, limits)
    limits.require("max_model_bytes", working_bytes(options, 1), "params", "Use smaller networks.")
    agent = SAC(**arguments, **placement._asdict())
    agent.load_state_dict(body.params)
    return of_sac(agent, options, body, limits)
