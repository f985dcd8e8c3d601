"""What a model would take, worked out from its arguments before anything is allocated.

A size is a product of several arguments, so no one of them is plainly at fault. The error names the
one that would save the most if it had an ordinary value.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hotloop._embedding._options import SLOTS, check_options
from hotloop._sac.layout import parameters
from hotloop._sac.learner import working_bytes
from hotloop._sac.options import Options, widths
from hotloop._service.models.kind import Fields
from hotloop._service.settings import Limits

_NETWORKS = ("actor_hidden", "critic_hidden")
_OTHER_OPTIONS = {field.name for field in dataclasses.fields(Options)} - set(_NETWORKS)
_ORDINARY_AGENT = {"batch_size": 256, "n_critics": 2, "obs_dim": 512, "action_dim": 64}
_ORDINARY_WIDTH, _ORDINARY_DEPTH = 256, 2
_ORDINARY_TABLES = {"vocab": 100_000, "dim": 512}
_SMALLER = "Make it smaller."


def sac_options(arguments: Fields, limits: Limits) -> Options:
    """Check the arguments of a `SAC`, and return them as its `Options`."""
    options = _unlimited_options(arguments)
    if (layers := _layers(options)) > limits.max_layers:
        limits.require("max_layers", layers, _oversized(arguments, _layers), _SMALLER)
    return options


def weight_bytes(options: Options, *, targets: bool = True) -> int:
    """Return the size of an agent's weights, with or without its target critics."""
    kept = [x for x in parameters(options) if targets or not x.key.startswith("critic_target.")]
    return sum(math.prod(x.shape) for x in kept) * np.dtype(options.dtype).itemsize


def checked_sac_bytes(arguments: Fields, limits: Limits) -> int:
    """Return the size of an agent, or raise a 422 that names the argument at fault."""
    options = sac_options(arguments, limits)
    buffer = options.buffer_size * options.row_width * np.dtype(options.dtype).itemsize
    training = _training_bytes(options)
    if (size := buffer + training) > limits.max_model_bytes:
        if buffer > training:
            remedy = f"Each transition holds {options.row_width:,} numbers. Store fewer."
            limits.require("max_model_bytes", size, "buffer_size", remedy)
        limits.require("max_model_bytes", size, _oversized(arguments, _training_bytes), _SMALLER)
    return size


def checked_embedding_bytes(arguments: Fields, limits: Limits) -> int:
    """Return the size of two tables and their optimiser, or raise a 422 likewise."""
    options = check_options(*(arguments[x] for x in ("vocab", "dim", "optimizer", "dtype")))
    arrays = 2 * (1 + len(SLOTS[options.optimizer]))
    size = arrays * options.vocab * options.dim * np.dtype(options.dtype).itemsize
    field = max(_ORDINARY_TABLES, key=lambda name: arguments[name] / _ORDINARY_TABLES[name])
    limits.require("max_model_bytes", size, field, _SMALLER)
    return size


def _unlimited_options(arguments: Fields) -> Options:
    given = {name: x for name, x in arguments.items() if name in _OTHER_OPTIONS and x is not None}
    for network in _NETWORKS:
        source = _source(arguments, network)
        given[network] = widths(source, arguments[source])
    # The rates are not resolved here, so the decay that is checked against them is left to SAC.
    given["weight_decay"] = 0.0
    return Options(**given)


def _source(arguments: Fields, network: str) -> str:
    """Return the name of the argument that gave a network its widths."""
    return "hidden" if arguments[network] is None else network


def _layers(options: Options) -> int:
    return len(options.actor_hidden) + 1 + options.n_critics * (len(options.critic_hidden) + 1)


def _training_bytes(options: Options) -> int:
    return working_bytes(options, options.batch_size)


def _oversized(arguments: Fields, cost: Callable[[Options], int]) -> str:
    """Return the argument whose ordinary value would lower an agent's `cost` the most."""
    ordinary: dict[str, Any] = {}
    for source in (_source(arguments, network) for network in _NETWORKS):
        ordinary[source] = [min(x, _ORDINARY_WIDTH) for x in arguments[source][:_ORDINARY_DEPTH]]
    ordinary |= {name: min(arguments[name], x) for name, x in _ORDINARY_AGENT.items()}

    def cost_with(name: str) -> int:
        changed: Mapping[str, Any] = {name: ordinary[name], "target_critics": None}
        return cost(_unlimited_options({**arguments, **changed}))

    return min(ordinary, key=cost_with)
