"""The methods that stand in front of those of any Stable-Baselines3 algorithm."""

from __future__ import annotations

import functools
import inspect
import io
import pathlib
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from typing_extensions import Self

from hotloop.sb3._compiled import Compiled
from hotloop.sb3._known import is_known
from hotloop.sb3._origin import is_stock
from hotloop.sb3._quick_forms import store_transition
from hotloop.sb3._stand_ins import call_with, quick_batches, quick_rollouts, quick_steps
from hotloop.sb3._views import View, function_for_view

_Class = TypeVar("_Class", bound=type)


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
        if not compiled.has_trained and _has_one_row(vars(self).get("replay_buffer")):
            return compiled.train_in_torch(method, *args, **kwargs)
        stand_ins = quick_batches(self, is_stock_train := is_stock(method))
        # Other code than SB3's might copy the policy, and the stand-in with it.
        if is_stock_train and compiled.modes.fits(self.policy):
            stand_ins.append((vars(self.policy), "set_training_mode", compiled.set_mode))
        return call_with(stand_ins, compiled.train, method, self.device, *args, **kwargs)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        """Return actions and a state, as the algorithm's own `predict` does.

        Args:
            observation: One observation or a batch.
            *args, **kwargs: `state`, `episode_start` and `deterministic`, as in Stable-Baselines3.
        """
        method, compiled = super().predict, self._compiled
        if not compiled.is_training and (function := function_for_view(method, self)) is not None:
            policy = compiled.quick_policy(self.policy, observation is self._last_obs)
            if policy is not None and is_known(function, "BaseAlgorithm.predict") and not args:
                return policy.predict(observation, **kwargs)  # which is all that it does
            if policy is not None:
                return function(View(self, policy=policy), observation, *args, **kwargs)
        return method(observation, *args, **kwargs)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        """Run the algorithm's own loop, with its arguments, so that callbacks see no difference."""
        method, policy = super().collect_rollouts, self.policy  # type: ignore[misc]
        own, stand_ins = vars(policy), quick_steps(self.env)
        if is_stock(method) and (set_mode := self._quick_set_mode()) is not None:

            def set_mode_once(mode: bool) -> None:
                del own["set_training_mode"]  # the loop begins with this, so no callback sees it
                set_mode(mode)

            stand_ins.append((own, "set_training_mode", set_mode_once))
        if not hasattr(self, "replay_buffer") and policy._compiled_call_impl is None:
            # On-policy algorithms call the policy itself. `Module.compile` puts its function in
            # the same place, and torch leaves that out of copies and pickles.
            stand_ins.append((own, "_compiled_call_impl", self._call_policy))
        if (rollouts := vars(self).get("rollout_buffer")) is not None:
            stand_ins += quick_rollouts(rollouts)
        return call_with(stand_ins, method, *args, **kwargs)

    def _store_transition(self, *args: Any, **kwargs: Any) -> Any:
        method = super()._store_transition  # type: ignore[misc]
        is_usual = len(args) == 6 and not kwargs and type(method) is MethodType
        is_usual = is_usual and is_known(method.__func__, "OffPolicyAlgorithm._store_transition")
        return None if is_usual and store_transition(self, *args) else method(*args, **kwargs)

    def _quick_set_mode(self) -> Callable[[bool], None] | None:
        """What does the same as `policy.set_training_mode`, if anything quicker does."""
        return self._compiled.set_mode if self._compiled.modes.fits(self.policy) else None

    def _call_policy(self, *args: Any, **kwargs: Any) -> Any:
        call: Any = self.policy._call_impl
        compiled = self._compiled
        is_collecting = bool(args) and _is_like(args[0], self._last_obs)
        if not is_collecting or torch.is_grad_enabled() or compiled.is_training:
            return call(*args, **kwargs)  # a callback's own call
        return compiled.acting.call(call, *args, **kwargs)


def _has_one_row(buffer: object) -> bool:
    """`fuse` finds a sampler by its draws, and choosing among one row draws nothing."""
    return isinstance(buffer, BaseBuffer) and buffer.size() == 1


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
