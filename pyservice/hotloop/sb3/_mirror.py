"""A model's torch parameters and Adam state, moved into a learner's memory.

Torch and the engine then see the same numbers, and nothing is copied between updates. Whatever
replaces a tensor (`load`, `set_parameters`, `vector_to_parameters`) breaks that, and a
`TensorGuard` notices.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hotloop._arrays import Array
from hotloop._sac.layout import LOG_ALPHA
from hotloop._sac.learner import Learner
from hotloop.sb3._support import ADAM_SETTINGS, check_optimiser, refuse

if TYPE_CHECKING:
    from stable_baselines3 import SAC

_requires_grad = operator.attrgetter("requires_grad")
_adam_settings = operator.itemgetter(*ADAM_SETTINGS, "weight_decay")
_acting_parts = operator.attrgetter("policy", "actor")
_training_parts = operator.attrgetter(
    "policy",
    "actor",
    "critic",
    "critic_target",
    "log_ent_coef",
    "actor.optimizer",
    "critic.optimizer",
    "ent_coef_optimizer",
)


class TensorGuard:
    """Tells whether `tables` still hold the same objects, and their tensors the same memory.

    It runs twice for each step of the environment, so its loops are all in C.
    """

    def __init__(self, tables: Iterable[dict[Any, Any]]) -> None:
        self._tables = [table for table in tables if table]
        self._objects = self._contents()
        self._tensors = [x for x in self._objects if isinstance(x, torch.Tensor)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def _contents(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def holds(self) -> bool:
        return _same(self._contents(), self._objects) and self._addresses == list(
            map(torch.Tensor.data_ptr, self._tensors)
        )


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _tables(network: torch.nn.Module) -> list[dict[Any, Any]]:
    return [table for part in network.modules() for table in (part._modules, part._parameters)]


def parameters(model: SAC) -> dict[str, torch.Tensor]:
    """The tensors that training reads, under the learner's keys."""
    named: dict[str, torch.Tensor] = {}
    for name in ("actor", "critic", "critic_target"):
        network = getattr(model, name)
        if network is not getattr(model.policy, name):
            refuse(f"a model.{name} that is not model.policy.{name}")
        named |= dict(network.named_parameters(name))
    if model.ent_coef_optimizer is not None and model.log_ent_coef is not None:
        named[LOG_ALPHA] = model.log_ent_coef
    return named


def optimisers(model: SAC) -> dict[str, torch.optim.Optimizer]:
    """The optimisers, under the learner's names for them."""
    found = {"actor": model.actor.optimizer, "critic": model.critic.optimizer}
    if model.ent_coef_optimizer is not None:
        found[LOG_ALPHA] = model.ent_coef_optimizer
    return found


def _owned_by(owner: str, named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in named.items() if key.partition(".")[0] == owner}


def weight_decay(model: SAC) -> float:
    """Check the optimisers, and return the decay that the actor and the critics share."""
    named = parameters(model)
    decays = {
        name: check_optimiser(f"the {name} optimiser", one, list(_owned_by(name, named).values()))
        for name, one in optimisers(model).items()
    }
    if decays["actor"] != decays["critic"] or decays.get(LOG_ALPHA):
        refuse(f"the weight decays {decays}", "it has one, for the actor and the critics")
    return decays["actor"]


def _check_fit(named: dict[str, torch.Tensor], learner: Learner) -> None:
    if odd := (named.keys() ^ learner.params.keys()) - {LOG_ALPHA}:
        refuse(f"networks that add or lack the parameters {sorted(odd)}")
    if len(set(map(id, named.values()))) != len(named):
        refuse("parameters that are shared between networks")
    for key, tensor in named.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            refuse(f"{key} as a {type(tensor).__name__}", "it needs a plain tensor")
        found = (tuple(tensor.shape), tensor.dtype, tensor.device.type)
        if found != (wanted := (learner.params[key].shape, torch.float32, "cpu")):
            refuse(f"{key} as {found}", f"it needs {wanted}")


def check_trainable(named: dict[str, torch.Tensor]) -> None:
    """Refuse frozen parameters. The target critics' get no gradient anyway."""
    trained = {key: x for key, x in named.items() if not key.startswith("critic_target.")}
    if frozen := [key for key, tensor in trained.items() if not tensor.requires_grad]:
        refuse(f"frozen parameters ({', '.join(frozen)})")


def _moved(tensor: torch.Tensor | None, array: Array) -> torch.Tensor:
    """A tensor on `array`'s memory, with the values of `tensor`, or zeros."""
    array[...] = 0 if tensor is None else tensor.detach().cpu().numpy()
    return torch.from_numpy(array)


class Mirror:
    """Makes `model`'s tensors views of `learner`'s arrays, keeping their values."""

    def __init__(self, model: SAC, learner: Learner) -> None:
        named = parameters(model)
        _check_fit(named, learner)
        for key, tensor in named.items():
            tensor.data = _moved(tensor, learner.params[key])
        self._trained = {key: tensor for key, tensor in named.items() if key in learner.m}
        self.optimisers = optimisers(model)

        # Torch counts steps in a float for each parameter, and the learner in one integer.
        self._counts: list[tuple[Array, Array]] = []
        tables: list[dict[Any, Any]] = [_owned_by(LOG_ALPHA, named)]
        for name, optimiser in self.optimisers.items():
            owned = _owned_by(name, named)
            counts = np.zeros(len(owned), np.float32)
            for index, (key, tensor) in enumerate(owned.items()):
                state = optimiser.state[tensor]
                homes = (counts[index, ...], learner.m[key], learner.v[key])
                for slot, home in zip(("step", "exp_avg", "exp_avg_sq"), homes, strict=True):
                    state[slot] = _moved(state.get(slot), home)
                tables.append(state)
            self._counts.append((counts, learner.adam_steps[name]))
            tables += [vars(optimiser), optimiser.state]

        self._acting_parts, self._training_parts = _acting_parts(model), _training_parts(model)
        self._acting = TensorGuard([model.policy._modules, *_tables(model.actor)])
        self._training = TensorGuard([*_tables(model.policy), *tables])
        self._settings = self._optimiser_settings()

    def _optimiser_settings(self) -> list[object]:
        groups = (group for one in self.optimisers.values() for group in one.param_groups)
        return [(_adam_settings(group), group.get("decoupled_weight_decay")) for group in groups]

    def can_act(self, model: SAC) -> bool:
        """Whether the model's actor still has the layers and tensors that the learner uses."""
        return _same(_acting_parts(model), self._acting_parts) and self._acting.holds()

    def can_train(self, model: SAC) -> bool:
        """Whether the model still has the tensors and optimiser settings that the learner uses."""
        return (
            _same(_training_parts(model), self._training_parts)
            and self._training.holds()
            and self._optimiser_settings() == self._settings
        )

    def before_updates(self) -> None:
        """Refuse frozen parameters, and give the learner torch's step counts."""
        if not all(map(_requires_grad, self._trained.values())):
            check_trainable(self._trained)
        for counts, steps in self._counts:
            if len(set(counts.tolist())) > 1:
                refuse("an optimiser whose parameters have different step counts")
            steps[()] = counts[0]

    def after_updates(self) -> None:
        """Give torch the learner's step counts."""
        for counts, steps in self._counts:
            counts[:] = steps

    def drop_unused_state(self) -> None:
        """Remove the state of Adam that no step has used. Torch makes its own, as it needs it."""
        for optimiser in self.optimisers.values():
            for tensor, state in list(optimiser.state.items()):
                if "step" in state and not state["step"]:
                    del optimiser.state[tensor]
