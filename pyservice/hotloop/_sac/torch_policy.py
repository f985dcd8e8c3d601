"""The actor as a module made only of torch's own classes, so that it loads without hotloop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hotloop._arrays import Array
from hotloop._errors import HotloopError
from hotloop._sac.options import Options

if TYPE_CHECKING:
    import torch

_MODULES = {"relu": "ReLU", "tanh": "Tanh", "elu": "ELU", "silu": "SiLU", "gelu": "GELU"}


def deterministic_policy(options: Options, params: Mapping[str, Array]) -> torch.nn.Sequential:
    """`tanh(mean(obs))`, on the CPU, with copies of the weights."""
    try:
        import torch
    except ImportError as error:
        raise HotloopError("to_torch() needs torch: pip install torch") from error

    def linear(key: str) -> torch.nn.Linear:
        weight, bias = params[f"{key}.weight"], params[f"{key}.bias"]
        # On "meta" it draws no initial weights, so the user's random stream stays as it was.
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = torch.nn.Parameter(torch.from_numpy(weight.copy()))
        layer.bias = torch.nn.Parameter(torch.from_numpy(bias.copy()))
        return layer

    layers: list[torch.nn.Module] = []
    for i in range(len(options.actor_hidden)):
        activation = getattr(torch.nn, _MODULES[options.activation])
        layers += [linear(f"actor.latent_pi.{2 * i}"), activation()]
    return torch.nn.Sequential(*layers, linear("actor.mu"), torch.nn.Tanh()).eval()
