"""The options of an agent, checked and with their defaults resolved."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop._bridge import Option
from hotloop._errors import InputError, InputTypeError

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


def whole(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} is {value!r}, but it must be an integer.")
    if not lowest <= int(value) <= highest:
        raise InputError(f"{name} is {value}, but it must be from {lowest} to {highest:,}.")
    return int(value)


def real(name: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, np.floating):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} is {value!r}, but it must be a number.")
    if value < lowest or not value <= highest:
        raise InputError(f"{name} is {value}, but it must be from {lowest:g} to {highest:g}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} is {value!r}, but it must be True or False.")
    return bool(value)


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} is {value!r}, but it must be one of {list(allowed)}.")
    return value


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


def _float_name(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError):
        name = str(dtype).removeprefix("torch.")
    return choice("dtype", name if dtype is not None else None, ("float32", "float64"))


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
    threads: int | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # a frozen class's own way in
        for name, (least, most) in _COUNTS.items():
            fields[name] = whole(name, fields[name], least, most)
        for name in ("actor_hidden", "critic_hidden"):
            fields[name] = widths(name, fields[name])
        for name in ("layer_norm", "learn_alpha"):
            fields[name] = flag(name, fields[name])
        for name, most in (("target_critics", self.n_critics), ("threads", 64)):
            if fields[name] is not None:
                fields[name] = whole(name, fields[name], 1, most)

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
        fields["dtype"] = _float_name(self.dtype)
        if choice("backend", self.backend, ("auto", "native", "xla")) == "xla":
            raise InputError('backend is "xla", which is not available yet. Use "native".')

    @property
    def row_width(self) -> int:
        """The numbers in a stored transition: `obs`, `action`, `next_obs`, reward and link."""
        return 2 * self.obs_dim + self.action_dim + 2

    def actor_recipe(self) -> dict[str, Option]:
        """The recipe options that shape the actor."""
        names = ("dtype", "obs_dim", "action_dim", "actor_hidden", "activation")
        return {name: getattr(self, name) for name in names}

    def loss_recipe(self) -> dict[str, Option]:
        """The recipe options that shape the losses."""
        names = ("critic_hidden", "n_critics", "target_critics", "dropout", "layer_norm")
        own = {name: getattr(self, name) for name in names}
        return {**self.actor_recipe(), **own, "mean_q": self.actor_q == "mean"}

    def update_recipe(self) -> dict[str, Option]:
        """The recipe options that shape an update, apart from where its batch comes from."""
        names = ("batch_size", "n_steps", "policy_delay", "learn_alpha")
        return {
            **self.loss_recipe(),
            **{name: getattr(self, name) for name in names},
            "target_interval": self.target_update_interval,
            "decays": self.weight_decay > 0,
            "clips": self.max_grad_norm is not None,
        }
