"""Stand-ins for `self`, on which Stable-Baselines3's own `predict` methods run.

So its checks, conversions and exploration stay its own, and only the networks' part is replaced.
The model is not touched, which matters when several threads predict.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from hotloop.sb3._known import is_known
from hotloop.sb3._origin import is_stock

if TYPE_CHECKING:
    from hotloop.sb3._compiled import Compiled

CPU = torch.device("cpu")
_CONVERSIONS = ("is_image_space", "is_vectorized_observation", "obs_as_tensor")
_ACTING_NETWORKS = ("actor", "q_net", "quantile_net")


class View:
    """`target`, with the attributes in `replaced` in place of its own."""

    def __init__(self, target: object, **replaced: object) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)


def function_for_view(method: Any, owner: object) -> Callable[..., Any] | None:
    """The function of `owner`'s bound `method`, if it is SB3's own and can run on a view."""
    if is_stock(method) and method.__self__ is owner and not method.__closure__:  # no `super()`
        function: Callable[..., Any] = method.__func__
        return function
    return None


class _Network(View):
    """A module whose calls go through `_call`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._target.__call__, *args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._target._predict, *args, **kwargs)


class Predictor:
    """`policy.predict`, with its network compiled. Call it only while `fits` says so.

    `is_collecting` is for the predictions with which the algorithm fills its buffer.
    """

    def __init__(self, policy: Any, compiled: Compiled, is_collecting: bool) -> None:
        self._policy, self._compiled, self._is_collecting = policy, compiled, is_collecting
        self._parts = _parts(policy)
        self._network = _compiled_network(policy, compiled.acting.call)
        self._convert = function_for_view(policy.obs_to_tensor, policy)
        self._view = View(policy, _predict=self._act, set_training_mode=self._set_mode)
        if self._convert is not None:
            vars(self._view)["obs_to_tensor"] = self._to_tensor
        predict = function_for_view(policy.predict, policy)
        self.policy: View | None = None
        if predict is not None:
            self._on_view = functools.partial(predict, self._view)
            is_usual = is_known(predict, "BasePolicy.predict") and self._convert is not None
            self.policy = View(policy, predict=self._predict if is_usual else self._on_view)

    def fits(self, policy: Any) -> bool:
        return policy is self._policy and _parts(policy) == self._parts

    def _predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> Any:
        """`BasePolicy.predict` for an array, without the cost of a view and of `torch.no_grad`."""
        policy = self._policy
        if type(observation) is not np.ndarray:
            return self._on_view(observation, state, episode_start, deterministic)
        self._set_mode(False)
        obs, is_batch = self._to_tensor(observation)
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            actions = self._act(obs, deterministic=deterministic)
        finally:
            torch._C._set_grad_enabled(had_grad)
        space = policy.action_space
        actions = actions.cpu().numpy().reshape((-1, *space.shape))
        if isinstance(space, spaces.Box):
            if policy.squash_output:
                actions = policy.unscale_action(actions)
            else:
                actions = np.clip(actions, space.low, space.high)
        return actions if is_batch else actions.squeeze(axis=0), state

    def _set_mode(self, mode: bool) -> None:
        if self._compiled.modes.fits(self._policy):
            self._compiled.modes.set(mode)
        else:
            self._policy.set_training_mode(mode)

    def _to_tensor(self, obs: Any) -> Any:
        """A batch of vectors needs none of SB3's conversions, unless someone has changed those."""
        policy, convert = self._policy, self._convert
        space = policy.observation_space
        if (
            type(obs) is np.ndarray
            and type(space) is spaces.Box
            and obs.ndim == 2
            and obs.shape[1:] == space.shape
            and all(map(is_stock, map(convert.__globals__.get, _CONVERSIONS)))  # type: ignore[union-attr]
            and self._compiled.modes.device(policy) == CPU
        ):
            return torch.from_numpy(obs.copy()), True
        return policy.obs_to_tensor(obs)

    def _act(self, obs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_collecting:  # a warning waits for `train`, which may give the same one
            return self._network(obs, *args, **kwargs)
        # A program draws other numbers than torch, so if samples were compiled once they had
        # become frequent, a seed's would change at that point.
        if kwargs.get("deterministic") is not True or not self._compiled.acting.is_frequent(obs):
            return self._policy._predict(obs, *args, **kwargs)
        actions = self._network(obs, *args, **kwargs)
        self._compiled.report_acting()
        return actions


def _parts(policy: Any) -> tuple[object, ...]:
    return policy.predict, policy._predict, policy.obs_to_tensor, *policy._modules.values()


def _compiled_network(policy: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """`policy._predict`, with its work done by `call(method, *args, **kwargs)`.

    SB3's off-policy ones only pass the call on to one network. Compiling that network's call
    instead spares `fuse` its guards on the critics and the targets.
    """
    if (function := function_for_view(policy._predict, policy)) is not None:
        for name in _ACTING_NETWORKS:
            if (network := policy._modules.get(name)) is not None:
                view = View(policy, **{name: _Network(network, _call=call)})
                return functools.partial(function, view)
    return functools.partial(call, policy._predict)
