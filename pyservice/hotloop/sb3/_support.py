"""What the built-in engine can compute. It refuses anything else, which then goes to `fuse`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.preprocessing import (
    get_action_dim,
    get_flattened_obs_dim,
    is_image_space,
)
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import nn

from hotloop._errors import InputError
from hotloop._memory import require_memory
from hotloop.sb3._buffer import RING_CLASSES, RingBuffer
from hotloop.sb3._features import CATEGORICAL

if TYPE_CHECKING:
    from stable_baselines3 import SAC

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.ELU: "elu", nn.SiLU: "silu", nn.GELU: "gelu"}
_ACTIVATION_SETTINGS = {"alpha": 1.0, "approximate": "none"}
_MOST_REASONS = 5
ADAM_SETTINGS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
}


class UnsupportedError(Exception):
    """The model has a feature or a change that the engine does not reproduce."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def refuse(what: str, rule: str = "") -> NoReturn:
    """Raise the error for the feature `what`. `rule` says what the engine does instead."""
    raise UnsupportedError(f"{what}: {rule}" if rule else what)


def refuse_all(reasons: list[str]) -> NoReturn:
    """Raise one error that names the first few of `reasons`."""
    more = len(reasons) - _MOST_REASONS
    refuse("; ".join(reasons[:_MOST_REASONS]) + (f"; and {more} more" if more > 0 else ""))


def _name(kind: object) -> str:
    return str(getattr(kind, "__name__", kind))


def check_arguments(model: SAC) -> None:
    """Refuse what the constructor was given, before memory is spent on it."""
    space = model.observation_space
    if model.device.type != "cpu":
        refuse(f"device={str(model.device)!r}")
    if model.use_sde:
        refuse("gSDE (use_sde=True)")
    if isinstance(space, spaces.Dict):
        refuse("dict observations")
    if is_image_space(space):
        refuse("image observations")
    if model.replay_buffer_class not in (None, *RING_CLASSES):
        refuse(f"a custom buffer (replay_buffer_class={_name(model.replay_buffer_class)})")
    if model.optimize_memory_usage:
        refuse("optimize_memory_usage=True")
    extractor = model.policy_kwargs.get("features_extractor_class", FlattenExtractor)
    if extractor is not FlattenExtractor:
        refuse(f"a custom extractor (features_extractor_class={_name(extractor)})")
    policy = model.policy_class
    if not issubclass(policy, SACPolicy):
        refuse(f"the policy {_name(policy)}", 'it runs "MlpPolicy"')
    for method in ("predict", "_predict", "obs_to_tensor"):
        if getattr(policy, method) is not getattr(SACPolicy, method):
            refuse(f"{_name(policy)}.{method}", 'it acts as "MlpPolicy" does')


def check_buffer_size(model: SAC) -> None:
    """Refuse a `buffer_size` that the machine's memory can't hold."""
    obs_dim = get_flattened_obs_dim(model.observation_space)
    row_bytes = 4 * (2 * obs_dim + get_action_dim(model.action_space) + 4)
    what = f"buffer_size={model.buffer_size}"
    require_memory(model.buffer_size * row_bytes, what, "Choose a smaller buffer_size.")


def _shapes(owner: SAC | ReplayBuffer) -> tuple[tuple[int, ...] | None, ...]:
    """The shapes of an observation, as the networks see it, and of an action."""
    space = owner.observation_space
    seen = (get_flattened_obs_dim(space),) if isinstance(space, CATEGORICAL) else space.shape
    return seen, owner.action_space.shape


def check_buffer_kind(buffer: object) -> ReplayBuffer:
    """Return `buffer`, unless it is of a kind that the engine can't sample."""
    if not isinstance(buffer, ReplayBuffer) or not (
        type(buffer) in RING_CLASSES or isinstance(buffer, RingBuffer)
    ):
        refuse(f"a custom buffer ({type(buffer).__name__})")
    if buffer.optimize_memory_usage:
        refuse("a buffer with optimize_memory_usage=True")
    return buffer


def check_buffer(model: SAC) -> ReplayBuffer:
    """Return the model's buffer, which may have been loaded or assigned, if it fits the model."""
    buffer = check_buffer_kind(model.replay_buffer)
    if (found := _shapes(buffer)) != (wanted := _shapes(model)):
        raise InputError(
            f"replay_buffer holds observations and actions of shapes {found}, but the model's are "
            f"{wanted}. Use a buffer from the same task."
        )
    return buffer


def check_optimiser(
    name: str, optimiser: torch.optim.Optimizer, parameters: list[torch.Tensor]
) -> float:
    """Refuse anything but Adam or AdamW on exactly `parameters`, and return the weight decay."""
    if type(optimiser) not in (torch.optim.Adam, torch.optim.AdamW):
        refuse(f"optimizer_class={type(optimiser).__name__}", "it runs Adam and AdamW")
    groups = optimiser.param_groups
    if len(groups) != 1 or sorted(map(id, groups[0]["params"])) != sorted(map(id, parameters)):
        refuse(f"{name}'s parameter groups", "it needs one, with all of that network's parameters")
    group = groups[0]
    for key, value in ADAM_SETTINGS.items():
        if (tuple(group[key]) if key == "betas" else group[key]) != value:
            refuse(f"{name}'s {key}={group[key]}", f"it runs Adam with {key}={value}")
    decoupled = group.get("decoupled_weight_decay", type(optimiser) is torch.optim.AdamW)
    if group["weight_decay"] and not decoupled:
        refuse(f"{name}'s weight_decay with Adam", "it decays weights as AdamW does")
    return float(group["weight_decay"])


def _activation(module: nn.Module) -> str:
    usual = all(getattr(module, key, value) == value for key, value in _ACTIVATION_SETTINGS.items())
    if type(module) not in _ACTIVATIONS or not usual:
        refuse(f"activation_fn={module}", "it runs ReLU, Tanh, ELU, SiLU and GELU")
    return _ACTIVATIONS[type(module)]


def architecture(policy: SACPolicy) -> dict[str, Any]:
    """Check the networks as they are now, and return the `Options` that describe their shape."""
    critics = (policy.critic, policy.critic_target)
    for network, kind in [(policy.actor, Actor), *((one, ContinuousCritic) for one in critics)]:
        if type(network) is not kind:
            refuse(f"the network {type(network).__name__}")
        if type(network.features_extractor) is not FlattenExtractor:
            refuse(f"a custom extractor ({type(network.features_extractor).__name__})")
        if type(flatten := network.features_extractor.flatten) is not nn.Flatten:
            refuse(f"{type(flatten).__name__} in place of the extractor's Flatten")
    for critic in critics:
        if critic.q_networks != [x for name, x in critic.named_children() if name[:2] == "qf"]:
            refuse("q_networks that are not the critic's own layers")
    for stack in [policy.actor.latent_pi, *(q for one in critics for q in one.q_networks)]:
        if not isinstance(stack, nn.Sequential):
            refuse(f"the network {type(stack).__name__}", "it runs a Sequential of layers")
    actor = list(policy.actor.latent_pi)
    values = [list(q) for critic in critics for q in critic.q_networks]  # type: ignore[call-overload]
    activations = set()
    for layers in [[*actor, policy.actor.mu], *values]:
        for layer in [*layers[::2], layers[-1], policy.actor.log_std]:
            if type(layer) is not nn.Linear:
                refuse(f"the layer {layer}", "it runs linear layers between activations")
        activations |= {_activation(module) for module in layers[1::2]}
    if len(activations) > 1:
        refuse(f"a mix of activations ({', '.join(sorted(activations))})")
    return {
        "actor_hidden": tuple(layer.out_features for layer in actor[::2]),
        "critic_hidden": tuple(layer.out_features for layer in values[0][:-1:2]),
        "activation": activations.pop() if activations else "relu",
        "n_critics": len(policy.critic.q_networks),
    }
