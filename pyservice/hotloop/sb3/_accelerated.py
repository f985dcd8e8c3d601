"""The methods that stand in front of those of any Stable-Baselines3 algorithm."""

from __future__ import annotations

import functools
import inspect
import io
import pathlib
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device

from hotloop.sb3._compiled import Compiled
from hotloop.sb3._origin import STOCK, is_stock
from hotloop.sb3._views import View, compiled_predict, function_for_view
from hotloop.sb3._widening import to_wide_tensor

_Class = TypeVar("_Class", bound=type)
_CPU = torch.device("cpu")


class Accelerated(BaseAlgorithm):
    """Runs the next class's `train()` and its policy through `fuse`."""

    @functools.cached_property
    def _compiled(self) -> Compiled:
        return Compiled()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_compiled"]

    @classmethod
    def load(
        cls,
        path: str | pathlib.Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """Open a zip that either this class or Stable-Baselines3's saved.

        Args:
            path: The file.
            env: The environment to train on, if any.
            device: "auto" means the CPU.
            *args, **kwargs: As in Stable-Baselines3.
        """
        return super().load(path, env, _chosen(device), *args, **kwargs)

    def explain(self) -> str:
        """Say how the model trains and acts: compiled or in torch, and why."""
        return f"{self._compiled.explain_training()}\n\n{self._compiled.acting.explain()}"

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Run the algorithm's own `train()`, compiled. `learn` calls this."""
        return self._train_compiled(super().train, args, kwargs)  # type: ignore[misc]

    def _train_compiled(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        compiled = self._compiled
        if compiled.is_training:  # an override that is being compiled has called `super()`
            return method(*args, **kwargs)
        stand_ins: list[tuple[dict[str, Any], str, object]] = []
        # Other code than SB3's might copy the policy, and the stand-in with it.
        if is_stock(method) and compiled.modes.fits(self.policy):
            stand_ins.append((vars(self.policy), "set_training_mode", compiled.set_mode))
        buffer: Any = vars(self).get("replay_buffer", vars(self).get("rollout_buffer"))
        if _converts_as_usual(buffer):
            stand_ins.append((vars(buffer), "to_torch", to_wide_tensor))
        try:
            for own, name, stand_in in stand_ins:
                own[name] = stand_in
            return compiled.train(method, self.device, *args, **kwargs)
        finally:
            for own, name, _ in stand_ins:
                own.pop(name, None)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        """Return actions and a state, as the algorithm's own `predict` does.

        Args:
            observation: One observation or a batch.
            *args, **kwargs: `state`, `episode_start` and `deterministic`, as in Stable-Baselines3.
        """
        method, policy, compiled = super().predict, self.policy, self._compiled
        of_model = function_for_view(method, self)
        of_policy = function_for_view(policy.predict, policy)
        if of_model is None or of_policy is None or compiled.is_training:
            return method(observation, *args, **kwargs)
        is_collecting = observation is self._last_obs

        def act(obs: Any, *args: Any, **kwargs: Any) -> Any:
            # A program draws other numbers than torch, so if samples were compiled once they had
            # become frequent, a seed's would change at that point.
            is_mode = kwargs.get("deterministic") is True
            if not (is_collecting or (is_mode and compiled.acting.is_frequent(obs))):
                return policy._predict(obs, *args, **kwargs)
            actions = compiled_predict(policy, compiled.acting.call)(obs, *args, **kwargs)
            if not is_collecting:  # else it waits for `train`, which may warn of the same cause
                compiled.report_acting()
            return actions

        inner = View(policy, _predict=act)
        if compiled.modes.fits(policy):
            vars(inner)["set_training_mode"] = compiled.set_mode
            if (convert := function_for_view(policy.obs_to_tensor, policy)) is not None:
                located = View(policy, device=compiled.modes.device(policy))
                vars(inner)["obs_to_tensor"] = functools.partial(convert, located)
        outer = View(policy, predict=functools.partial(of_policy, inner))
        return of_model(View(self, policy=outer), observation, *args, **kwargs)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        """Run the algorithm's own loop, with its arguments, so that callbacks see no difference."""
        method = super().collect_rollouts  # type: ignore[misc]
        policy, compiled = self.policy, self._compiled
        own, stand_ins = vars(policy), dict[str, Callable[..., Any]]()
        if is_stock(method) and compiled.modes.fits(policy):

            def set_mode_once(mode: bool) -> None:
                del own["set_training_mode"]  # the loop begins with this, so no callback sees it
                compiled.set_mode(mode)

            stand_ins["set_training_mode"] = set_mode_once
        if isinstance(self, OnPolicyAlgorithm) and policy._compiled_call_impl is None:
            # These call the policy itself. `Module.compile` puts its function in the same place,
            # and torch leaves that out of copies and pickles.
            stand_ins["_compiled_call_impl"] = self._call_policy
        own.update(stand_ins)
        try:
            return method(*args, **kwargs)
        finally:
            for name, stand_in in stand_ins.items():
                if own.get(name) is stand_in:
                    del own[name]

    def _call_policy(self, *args: Any, **kwargs: Any) -> Any:
        call, compiled = self.policy._call_impl, self._compiled
        is_collecting = bool(args) and _is_like(args[0], self._last_obs)
        if not is_collecting or torch.is_grad_enabled() or compiled.is_training:
            return call(*args, **kwargs)  # a callback's own call
        return compiled.acting.call(call, *args, **kwargs)


def _converts_as_usual(buffer: Any) -> bool:
    """A subclass of the user's might give `to_torch` other things than arrays."""
    is_own = type(buffer).__module__.startswith(STOCK) and "to_torch" not in vars(buffer)
    return is_own and is_stock(buffer.to_torch) and buffer.device == _CPU


def _is_like(tensors: Any, arrays: Any) -> bool:
    if isinstance(tensors, dict) and isinstance(arrays, dict):
        return all(_is_like(tensor, arrays.get(key)) for key, tensor in tensors.items())
    is_pair = isinstance(tensors, torch.Tensor) and isinstance(arrays, np.ndarray)
    return is_pair and tensors.shape == arrays.shape


def _chosen(device: torch.device | str) -> torch.device | str:
    if device == "auto":
        return "cpu"
    if str(device).startswith("cuda") and get_device(device).type == "cpu":
        warnings.warn(
            f"device is {str(device)!r}, but there is no GPU. Using the CPU.", stacklevel=3
        )
        return "cpu"
    return device


def _has_images(space: spaces.Space[Any] | None) -> bool:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return any(part is not None and is_image_space(part) for part in parts)


def drop_in(kind: _Class) -> _Class:
    """Give a class the constructor of its last base, in which `device="auto"` means the CPU."""
    theirs = kind.__bases__[-1].__init__  # type: ignore[misc]
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs)
        device = given.arguments.get("device", "auto")
        given.arguments["device"] = _chosen(device)
        super(kind, self).__init__(*given.args[1:], **given.kwargs)  # type: ignore[arg-type]
        has_images = _has_images(getattr(self, "observation_space", None))
        if device == "auto" and has_images and torch.cuda.is_available():
            warnings.warn(
                'hotloop.sb3 takes device="auto" as the CPU. For images, "cuda" may be faster.',
                stacklevel=2,
            )

    kind.__init__ = construct  # type: ignore[misc]
    return kind
