"""The options of an agent, checked and with their defaults resolved."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop._bridge import Option
from hotloop._errors import InputError, InputTypeError
from hotloop._settings import check_backend, check_threads, choice, flag, float_name, real, whole

ACTIVATIONS = ("relu", "tanh", "elu", "silu", "gelu")
MAX_LAYERS = 32
MAX_WIDTH = 2**16

_COUNTS = {
    "obs_dim": (1, 2**20),
    "action_dim": (1, MAX_WIDTH),
    "batch_size": (1, 2**20),
    "buffer_size": (1, 2**40),
    "seed": (0, 2**63 - 1),
    "n_critics": (1, 64),
    "policy_delay": (1, 2**31),
    "target_update_interval": (1, 2**31),
    "n_steps": (1, 128),
}

# These bounds keep a step from finite gradients finite in float32.
_HUGE = 1e30
SETTINGS = {
    "gamma": (0.0, 1.0),
    "tau": (0.0, 1.0),
    "actor_lr": (0.0, _HUGE),
    "critic_lr": (0.0, _HUGE),
    "alpha_lr": (0.0, _HUGE),
    "target_entropy": (-_HUGE, _HUGE),
    "weight_decay": (0.0, _HUGE),
    "max_grad_norm": (1e-30, math.inf),
}
"""The numbers that a program reads at each call, with their ranges."""


def widths(name: str, value: Any) -> tuple[int, ...]:
    listed = isinstance(value, list | tuple | range)
    if not listed and not (isinstance(value, np.ndarray) and value.ndim == 1):
        raise InputTypeError(f"{name} is {value!r}, but it must list widths, such as (256, 256).")
    if len(value) > MAX_LAYERS:
        raise InputError(f"{name} has {len(value)} layers, but the limit is {MAX_LAYERS}.")
    return tuple(whole(f"{name}[{i}]", width, 1, MAX_WIDTH) for i, width in enumerate(value))


def check_decay(weight_decay: float, rates: Iterable[float]) -> None:
    if weight_decay * (rate := max(rates)) > 1:
        raise InputError(
            f"weight_decay is {weight_decay} and a learning rate is {rate}, so a step would flip "
            "the weights' signs. Their product must be at most 1."
        )


@dataclass(frozen=True)
class Options:
    """What `SAC` takes, under the same names. `SETTINGS` and `alpha` are starting values."""

    obs_dim: int
    action_dim: int
    actor_hidden: tuple[int, ...] = (256, 256)
    critic_hidden: tuple[int, ...] = (256, 256)
    batch_size: int = 256
    buffer_size: int = 1_000_000
    seed: int = 0
    activation: str = "relu"
    n_critics: int = 2
    target_critics: int | None = None
    actor_q: str | None = None
    dropout: float = 0.0
    layer_norm: bool = False
    policy_delay: int = 1
    target_update_interval: int = 1
    n_steps: int = 1
    gamma: float = 0.99
    tau: float = 0.005
    alpha: float = 1.0
    learn_alpha: bool = True
    target_entropy: float | None = None
    actor_lr: float = 3e-4
    critic_lr: float = 3e-4
    alpha_lr: float = 3e-4
    max_grad_norm: float | None = None
    weight_decay: float = 0.0
    dtype: str = "float32"
    backend: str = "auto"
    device: str | None = None
    tf32: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # a frozen class's own way in
        for name, (least, most) in _COUNTS.items():
            fields[name] = whole(name, fields[name], least, most)
        for name in ("actor_hidden", "critic_hidden"):
            fields[name] = widths(name, fields[name])
        for name in ("layer_norm", "learn_alpha", "tf32"):
            fields[name] = flag(name, fields[name])
        if self.target_critics is not None:
            fields["target_critics"] = whole(
                "target_critics", self.target_critics, 1, self.n_critics
            )
        fields["threads"] = check_threads(self.threads)

        if self.target_entropy is None:
            fields["target_entropy"] = -self.action_dim
        for name, (lowest, highest) in SETTINGS.items():
            if name != "max_grad_norm" or self.max_grad_norm is not None:
                fields[name] = real(name, fields[name], lowest, highest)
        check_decay(self.weight_decay, (self.actor_lr, self.critic_lr))
        fields["dropout"] = real("dropout", self.dropout, 0, 0.999)
        fields["alpha"] = real("alpha", self.alpha, 0, _HUGE)
        if self.alpha == 0 and self.learn_alpha:
            raise InputError("alpha is 0, but it is learned as a logarithm. Set learn_alpha=False.")

        if self.actor_q is None:
            fields["actor_q"] = "min" if self.target_critics is None else "mean"
        choice("actor_q", self.actor_q, ("min", "mean"))
        choice("activation", self.activation, ACTIVATIONS)
        fields["dtype"] = float_name(self.dtype)
        fields["backend"], fields["device"] = check_backend(self.backend, self.device)

    @property
    def row_width(self) -> int:
        """The numbers in a stored transition: `obs`, `action`, `next_obs`, reward and link."""
        return 2 * self.obs_dim + self.action_dim + 2

    def actor_recipe(self) -> dict[str, Option]:
        """The compiler's options that determine the actor network."""
        names = ("dtype", "obs_dim", "action_dim", "actor_hidden", "activation")
        return {name: getattr(self, name) for name in names}

    def loss_recipe(self) -> dict[str, Option]:
        """The compiler's options that determine the losses."""
        names = ("critic_hidden", "n_critics", "target_critics", "dropout", "layer_norm")
        own = {name: getattr(self, name) for name in names}
        return {**self.actor_recipe(), **own, "mean_q": self.actor_q == "mean"}

    def update_recipe(self) -> dict[str, Option]:
        """The compiler's options that determine an update, apart from the source of its batch."""
        names = ("batch_size", "n_steps", "policy_delay", "learn_alpha")
        return {
            **self.loss_recipe(),
            **{name: getattr(self, name) for name in names},
            "target_interval": self.target_update_interval,
            "decays": self.weight_decay > 0,
            "clips": self.max_grad_norm is not None,
        }
