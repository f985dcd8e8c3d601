"""The three losses and their gradients on a given batch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hotloop._arrays import Array, aligned_zeros, padded_size
from hotloop._errors import DivergenceError, InputError, InputTypeError
from hotloop._memory import require_memory
from hotloop._sac.learner import Learner, working_bytes

FIELDS = ("obs", "action", "reward", "next_obs", "terminated")
LOSSES = ("critic_loss", "actor_loss", "alpha_loss")


def batch_fields(batch: object) -> list[object]:
    """The `FIELDS` of a mapping, or of a sequence in that order."""
    rule = f"It must hold {', '.join(FIELDS)}: by name, or in that order."
    if isinstance(batch, Mapping):
        if missing := [name for name in FIELDS if name not in batch]:
            raise InputError(f"batch lacks {', '.join(missing)}. {rule}")
        return [batch[name] for name in FIELDS]
    if not isinstance(batch, tuple | list):
        raise InputTypeError(f"batch is a {type(batch).__name__}. {rule}")
    if len(batch) != len(FIELDS):
        raise InputError(f"batch has {len(batch)} entries. {rule}")
    return list(batch)


def gradients(
    learner: Learner, rows: Array, noise: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Losses by name and gradients by key, for buffer `rows` and `[2, rows, action_dim]` noise."""
    options, count = learner.options, len(rows)
    size, dtype = padded_size(count), options.dtype
    require_memory(working_bytes(options, size), f"A batch of {count}", "Split the batch.")
    program = learner.backend.compile(
        "sac_grad", options.threads, **options.loss_recipe(), size=size
    )

    transitions = aligned_zeros((size, options.row_width), dtype)
    padded_noise = aligned_zeros((2, size, options.action_dim), dtype)
    transitions[:count], padded_noise[:, :count] = rows, noise
    losses = {name: np.zeros((), dtype) for name in LOSSES}
    grads = {key: aligned_zeros(moment.shape, dtype) for key, moment in learner.m.items()}
    call = program.bind(
        {
            **{f"hyper.params.{p.path}": learner.params[p.key] for p in learner.layout},
            **{f"hyper.settings.{name}": x for name, x in learner.settings.items()},
            **{f"output.losses.{name}": x for name, x in losses.items()},
            **{f"output.grads.{p.path}": grads[p.key] for p in learner.layout if p.key in grads},
            "hyper.transitions": transitions,
            "hyper.noise": padded_noise,
            "hyper.count": np.array(count, np.int64),
            "hyper.rng": learner.rng.copy(),
        }
    )
    if (failure := call.run()) is not None:
        raise DivergenceError(f"The gradient could not be taken: {failure.message}.")
    return losses, grads
