"""Losses and their gradients, for the stateless routes and for stored models.

A small body can describe a large computation, so each function reserves memory before it works.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hotloop import SAC, embedding_grad
from hotloop._arrays import Array, padded_size, require_finite
from hotloop._backend import Placement, Stored
from hotloop._errors import DivergenceError, InputError
from hotloop._sac.given import as_weights
from hotloop._sac.layout import parameters
from hotloop._sac.learner import working_bytes
from hotloop._sac.options import Options
from hotloop._service.api import schemas
from hotloop._service.codec import bodies
from hotloop._service.messages import JSON, Reply
from hotloop._service.models import sizes
from hotloop._service.models.job import Job


def handle(job: Job, placement: Placement) -> Reply:
    """Answer "embedding_grad" or "sac_grad". Any number of threads may call this."""
    fields = bodies.decode(job.request, job.limits)
    if job.request.operation == "embedding_grad":
        given = bodies.check(schemas.EmbeddingGrad, fields)
        return job.reply(of_embedding(given.center, given.context, given, job, placement))
    return job.reply(_of_params(bodies.check(schemas.SacGrad, fields), job, placement))


def converted_bytes(arrays: Iterable[Stored], dtype: DTypeLike) -> int:
    """Return the size of the copies that it takes to have all of `arrays` as `dtype`."""
    wanted = np.dtype(dtype)
    return sum([x.nbytes // x.itemsize * wanted.itemsize for x in arrays if x.dtype != wanted])


def _precision(center: Stored, context: Stored) -> np.dtype[Any]:
    return np.dtype(np.float64 if max(center.itemsize, context.itemsize) > 4 else np.float32)


def reserve_for_pairs(pairs: int, center: Stored, context: Stored, job: Job) -> None:
    """Reserve memory for a batch of pairs. The engine keeps a few sets of the rows it gathers."""
    padded, dtype = padded_size(pairs), _precision(center, context)
    program = job.request.operation, center.shape, context.shape, dtype, padded
    job.reserve_work(8 * padded * center.shape[1] * dtype.itemsize, "center_ids", program)


def of_embedding(
    center: Stored, context: Stored, body: schemas.PairsGrad, job: Job, placement: Placement
) -> dict[str, Any]:
    """Return the skip-gram loss of `body`'s pairs, and its gradient in both tables."""
    if center.ndim == context.ndim == 2 and center.shape[1] == context.shape[1]:
        count, dtype = body.center_ids.size, _precision(center, context)
        rows = sum([min(len(x), count) if body.sparse else len(x) for x in (center, context)])
        reply_bytes = rows * center.shape[1] * dtype.itemsize
        if not body.sparse:
            job.require_short_json(reply_bytes)
        reserve_for_pairs(count, center, context, job)
        job.reserve_work(reply_bytes + converted_bytes((center, context), dtype), "center")
        job.reserve_reply(reply_bytes)
    loss, *grads = embedding_grad(
        center,
        context,
        body.center_ids,
        body.context_ids,
        body.labels,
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
    result = {"loss": loss, "d_center": grads[0], "d_context": grads[1]}
    if body.sparse and job.request.accept == JSON:  # Only now is the number of rows known.
        job.require_short_json(bodies.array_bytes(result))
    return result


def _batch_size(body: schemas.BatchGrad) -> int:
    return len(body.batch.obs) if body.batch.obs.ndim == 2 and body.batch.obs.size else 1


def reserve_for_sac(options: Options, body: schemas.BatchGrad, job: Job) -> None:
    """Reserve memory for an agent's gradients on a batch, and for the reply that holds them."""
    padded, reply_bytes = padded_size(_batch_size(body)), sizes.weight_bytes(options, targets=False)
    job.require_short_json(reply_bytes)
    program = padded, *options.loss_recipe().values()
    job.reserve_work(working_bytes(options, padded), "batch", program)
    job.reserve_reply(reply_bytes)


def of_sac(agent: SAC, body: schemas.BatchGrad) -> dict[str, Any]:
    """Return an agent's three losses on a batch, and their gradients."""
    noise = body.noise
    if noise is None:
        # Only for actions that were sent. If their shape is wrong, `grad` says so.
        count = min(_batch_size(body), body.batch.action.size // agent.action_dim)
        noise = np.random.default_rng(body.seed).standard_normal((2, count, agent.action_dim))
    losses, grads = agent.grad(vars(body.batch), noise)
    return {"losses": losses, "grads": grads}


def _architecture(params: Mapping[str, Array]) -> dict[str, Any]:
    """Return the arguments of the `SAC` whose `state_dict` would have these shapes."""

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


def _of_params(body: schemas.SacGrad, job: Job, placement: Placement) -> dict[str, Any]:
    arguments = _architecture(body.params) | vars(body.options)
    arguments |= {"batch_size": 1, "buffer_size": 1}
    options = sizes.sac_options(arguments, job.limits)
    size = working_bytes(options, 1)
    job.limits.require("max_model_bytes", size, "params", "Use smaller networks.")
    job.reserve_work(converted_bytes(body.params.values(), options.dtype), "params")
    # A few thin arrays can imply huge layers, so all shapes are checked before the agent is made.
    zero = np.zeros((), options.dtype)
    expected = {x.key: np.broadcast_to(zero, x.shape) for x in parameters(options)}
    weights = as_weights(body.params, expected)
    reserve_for_sac(options, body, job)
    agent = SAC(**arguments, **placement._asdict())
    agent.load_state_dict(weights)
    return of_sac(agent, body)
