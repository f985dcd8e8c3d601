"""Decide whether the engine computes what Stable-Baselines3 would, for a model as it is now.

The engine replaces SB3's `train()` and `predict()`, and runs none of their Python. So anything that
changes those two would be ignored, unless it is found here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from hotloop.sb3 import _support
from hotloop.sb3._mirror import check_trainable, optimisers, parameters, weight_decay
from hotloop.sb3._patches import PatchSearch
from hotloop.sb3._snapshot import Snapshot

if TYPE_CHECKING:
    from stable_baselines3 import SAC

Task = Literal["train", "predict"]

_TENSOR_HOOKS = {
    "_backward_hooks": "gradient_hooks",
    "_post_accumulate_grad_hooks": "post_accumulate_grad_hooks",
}
# Bytecode does not name the methods behind the operators that the losses use.
_OPERATORS = ("__add__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__", "__pow__")
# Attributes that SB3's code reads, and whose values are compiled into the engine.
_FIXED: dict[type, dict[str, object]] = {
    nn.ELU: {"alpha": 1.0},
    nn.GELU: {"approximate": "none"},
    nn.Flatten: {"start_dim": 1, "end_dim": -1},
    Actor: {"use_sde": False},
    SACPolicy: {"_squash_output": True},
    SquashedDiagGaussianDistribution: {"epsilon": 1e-6},
}
# A snapshot must not refer to the model, which would then outlive its last user, buffer and all.
_model_parts = {
    "predict": operator.attrgetter("__class__", "policy", "actor"),
    "train": operator.attrgetter(
        "__class__", "use_sde", "replay_buffer", "_vec_normalize_env", "batch_norm_stats"
    ),
}
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def reasons_to_refuse(
    model: SAC, task: Task = "train", snapshot: Snapshot | None = None
) -> list[str]:
    """Name everything in which SB3's `train()` or `predict()` would differ from the engine's.

    Args:
        model: A model that has been set up. It is not changed, and none of its hooks run.
        task: Which of the two methods to consider.
        snapshot: If given, it notes what was looked at.

    Returns:
        Phrases such as "a forward hook on critic.qf0.2". With none, the engine may be used.
    """
    try:
        _support.check_arguments(model)  # the search takes for granted what this checks
    except _support.UnsupportedError as error:
        return [error.reason]
    snapshot = snapshot or Snapshot()
    search = PatchSearch(snapshot)
    # `torch.compile(policy)` gives a proxy, which passes these calls on to the policy.
    policy = getattr(model.policy, "_orig_mod", model.policy)
    modules = dict(
        policy.named_modules() if task == "train" else policy.actor.named_modules(prefix="actor")
    )
    modules.pop("", None)
    if type(policy.actor) is not Actor:
        return [f"the network {type(policy.actor).__name__}"]
    distribution = snapshot.entry(vars(policy.actor), "action_dist")

    for label, module in modules.items():
        if not is_parametrized(module):
            search.methods(label, module, "__call__", "__getattr__", "__iter__", "train")
    search.class_methods(
        torch.distributions.Normal.__mro__, "__init__", "rsample", "log_prob", "mean"
    )
    if task == "train":
        _search_training(model, policy, search, snapshot)
    else:
        search.class_methods(_inherited(model), "predict", "_sample_action", follow=False)
        search.methods("policy", policy, "predict", "scale_action")
        search.methods("actor.action_dist", distribution, "actions_from_params")

    objects = {"policy": policy, **modules, "actor.action_dist": distribution}
    reasons = [f"a parametrisation of {k}" for k, x in modules.items() if is_parametrized(x)]
    reasons += [*search.found, *_changed_attributes(objects, snapshot), *_active_modes()]
    if not isinstance(distribution, SquashedDiagGaussianDistribution):
        reasons.append(f"the action distribution {type(distribution).__name__}")
    if task == "train":
        reasons += _unsupported_features(model)
    return list(dict.fromkeys(reasons))


def _inherited(instance: object) -> tuple[type, ...]:
    """The classes after hotloop's in the resolution order, whose methods hotloop's replace."""
    classes = type(instance).__mro__
    ours = [i for i, kind in enumerate(classes) if kind.__module__.startswith("hotloop.")]
    return classes[max(ours, default=-1) + 1 :]


def _search_training(
    model: SAC, policy: nn.Module, search: PatchSearch, snapshot: Snapshot
) -> None:
    """Start a search at each call that SB3's `train()` makes on another object."""
    # The methods that `train()` calls on the model itself, ours calls too.
    search.class_methods(_inherited(model), "train", follow=False)
    search.methods("policy", policy, "set_training_mode")
    search.methods("actor", model.actor, "action_log_prob", "set_training_mode")
    search.methods("actor.action_dist", model.actor.action_dist, "log_prob_from_params")
    for name in ("critic", "critic_target"):
        critic = getattr(model, name)
        search.methods(name, critic, "parameters", "set_training_mode")
        snapshot.items(snapshot.entry(vars(critic), "q_networks"))
    snapshot.size(model.batch_norm_stats)

    for name, optimiser in optimisers(model).items():
        label = f"{name}.optimizer" if name in ("actor", "critic") else "ent_coef_optimizer"
        search.methods(label, optimiser, "step", "zero_grad")
        for group in snapshot.items(optimiser.param_groups):
            snapshot.items(snapshot.entry(group, "params"))
            for tensor in group["params"]:
                _search_tensor(model, tensor, search, snapshot)
    search.function(torch.autograd, "backward")
    search.class_methods((torch.Tensor,), *_OPERATORS, follow=False)

    if (buffer := model.replay_buffer) is not None:
        search.methods("replay_buffer", buffer, "sample", "size")
    if (normaliser := model._vec_normalize_env) is not None:
        search.methods("VecNormalize", normaliser, "normalize_obs", "normalize_reward")


def _search_tensor(
    model: SAC, tensor: torch.Tensor, search: PatchSearch, snapshot: Snapshot
) -> None:
    for attribute, kind in _TENSOR_HOOKS.items():
        if (table := snapshot.attribute(tensor, attribute)) is not None:
            labels = {id(x): key for key, x in model.policy.named_parameters()}
            search.hooks(labels.get(id(tensor), "log_ent_coef"), kind, table)


def _changed_attributes(objects: dict[str, object], snapshot: Snapshot) -> Iterator[str]:
    for label, target in objects.items():
        for kind, fixed in _FIXED.items():
            for name, usual in fixed.items() if isinstance(target, kind) else ():
                if (value := snapshot.attribute(target, name)) != usual:
                    yield f"{label}.{name}={value!r} in place of {usual!r}"


def _active_modes() -> list[str]:
    """Name the context managers around this call that change what torch's operations do."""
    reasons = []
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]  # type: ignore[no-untyped-call]
        # `torch.set_default_device` is a mode too, but SB3 names the device of every tensor.
        reasons += [
            f"the torch mode {type(x).__name__}" for x in modes if type(x) is not DeviceContext
        ]
    if torch.is_autocast_enabled("cpu"):
        reasons.append("torch.autocast")
    if _saved_tensor_hooks is not None and _saved_tensor_hooks(True):
        reasons.append("saved tensor hooks")
    return reasons


def _unsupported_features(model: SAC) -> Iterator[str]:
    checks: list[Callable[[], object]] = [
        lambda: _support.architecture(model.policy),
        lambda: weight_decay(model),
        lambda: check_trainable(parameters(model)),
    ]
    if model.replay_buffer is not None:
        checks.append(lambda: _support.check_buffer_kind(model.replay_buffer))
    for check in checks:
        try:
            check()
        except _support.UnsupportedError as error:
            yield error.reason
    if model.batch_norm_stats:
        yield "tensors in batch_norm_stats"


class Detector:
    """`reasons_to_refuse` for one task, remembered until something that it looked at changes.

    It does not notice a replaced layer, parameter or optimiser. `Mirror` does, and each new
    `Mirror` gets new detectors.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._parts_of = task, _model_parts[task]
        self._parts: tuple[object, ...] = ()
        self._snapshot: Snapshot | None = None
        self._reasons: list[str] = []

    def reasons(self, model: SAC) -> list[str]:
        """What `reasons_to_refuse` would return now."""
        parts = self._parts_of(model)
        if (
            self._snapshot is not None
            and all(map(operator.is_, parts, self._parts))
            and self._snapshot.is_current()
            and not _active_modes()
        ):
            return self._reasons
        snapshot = Snapshot()
        reasons = reasons_to_refuse(model, self._task, snapshot)
        # Modes and refused features can go away without a trace in the snapshot.
        is_lasting = not reasons or (self._task == "predict" and not _active_modes())
        self._snapshot = None
        if is_lasting:
            self._parts, self._reasons, self._snapshot = parts, reasons, snapshot
        return reasons
