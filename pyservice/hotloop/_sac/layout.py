"""Each parameter's name in Stable-Baselines3, its path in the Julia model, and its shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hotloop._sac.options import Options

LOG_ALPHA = "log_ent_coef"


class Parameter(NamedTuple):
    key: str
    """Its `state_dict` key."""
    path: str
    """Where it is in the model's `params`, such as `critics.1.layers.2.weight`."""
    shape: tuple[int, ...]
    fan_in: int = 0
    """The inputs of its layer if it starts at random, and 0 if it starts at `fill`."""
    fill: float = 0.0


def _linear(key: str, path: str, inputs: int, outputs: int) -> Iterator[Parameter]:
    yield Parameter(f"{key}.weight", f"{path}.weight", (outputs, inputs), inputs)
    yield Parameter(f"{key}.bias", f"{path}.bias", (outputs,), inputs)


def _actor(options: Options) -> Iterator[Parameter]:
    sizes = (options.obs_dim, *options.actor_hidden)
    for i in range(len(sizes) - 1):
        yield from _linear(f"actor.latent_pi.{2 * i}", f"actor.layers.{i + 1}", *sizes[i : i + 2])
    yield from _linear("actor.mu", "actor.mean", sizes[-1], options.action_dim)
    yield from _linear("actor.log_std", "actor.log_std", sizes[-1], options.action_dim)


def _critic(options: Options, key: str, path: str) -> Iterator[Parameter]:
    """Keys count the modules of a `Sequential` of Linear, LayerNorm (if any) and activation."""
    sizes = (options.obs_dim + options.action_dim, *options.critic_hidden)
    depth, stride = len(sizes) - 1, 3 if options.layer_norm else 2
    for i in range(depth):
        layer, norm = f"{path}.layers.{i + 1}", f"{key}.{stride * i + 1}"
        yield from _linear(f"{key}.{stride * i}", layer, *sizes[i : i + 2])
        if options.layer_norm:
            yield Parameter(f"{norm}.weight", f"{layer}.scale", (sizes[i + 1],), fill=1.0)
            yield Parameter(f"{norm}.bias", f"{layer}.shift", (sizes[i + 1],))
    yield from _linear(f"{key}.{stride * depth}", f"{path}.value", sizes[-1], 1)


def parameters(options: Options) -> list[Parameter]:
    """The actor, the critics, their targets and log α, in Stable-Baselines3's order."""
    found = list(_actor(options))
    for key, path in (("critic", "critics"), ("critic_target", "targets")):
        for i in range(options.n_critics):
            found += _critic(options, f"{key}.qf{i}", f"{path}.{i + 1}")
    return [*found, Parameter(LOG_ALPHA, "log_alpha", (1,))]
