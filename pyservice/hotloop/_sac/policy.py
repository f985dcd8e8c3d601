"""Acting: the actor's forward pass, on a learner's own weights."""

from __future__ import annotations

from math import hypot
from typing import Any, NamedTuple

import numpy as np

from hotloop._arrays import Array, aligned_zeros, as_floats, padded_size, require_finite
from hotloop._backend import Call, Stored
from hotloop._errors import DivergenceError, InputError
from hotloop._sac import tensors
from hotloop._sac.learner import Learner

# Larger batches go through in pieces, which bounds both memory and the number of programs.
_MOST_ROWS = 1024
# Up to this many numbers, Python checks them faster than a call of NumPy can.
_FEW = 64
_SAFE_NORM = 1e38


class _Bound(NamedTuple):
    call: Call
    obs: Array
    action: Array
    first_obs: Array
    first_action: Array


def _all_finite(array: Array) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # on a few numbers, several times `all`'s speed


def _overflow(obs: Any) -> DivergenceError:
    return DivergenceError(
        f"The actor overflowed on obs, whose largest magnitude is {float(abs(obs).max()):g}. "
        "Scale the observations, or go back to weights from before training diverged."
    )


class Policy:
    """Computes actions, with its own random counter `rng`. It is not thread-safe."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._dtype = np.dtype(learner.options.dtype)
        self._row = (learner.options.obs_dim,)
        self._short_row = self._row if learner.options.obs_dim <= _FEW else None
        # Seeds are not negative, so this stream is no agent's stream of updates.
        self.rng = learner.backend.place(np.array([~learner.options.seed, 0], np.int64))
        self._bound: dict[tuple[int, bool], _Bound] = {}

    def act(self, observations: object, deterministic: bool = False) -> Array:
        """A new array of actions for `[obs_dim]` or `[batch, obs_dim]` observations."""
        if (
            type(observations) is np.ndarray
            and observations.shape == self._short_row
            and observations.dtype.char in "fd"
            and hypot(*observations.tolist()) < _SAFE_NORM
        ):
            bound = self._bound.get((1, deterministic)) or self._bound_for(1, deterministic)
            bound.first_obs[...] = observations
            bound.call.run()
            if not hypot(*bound.first_action.tolist()) < _SAFE_NORM:
                raise _overflow(observations)
            action: Array = bound.first_action.copy()
            return action
        return self._act_on_any(observations, deterministic)

    def _act_on_any(self, observations: object, deterministic: bool) -> Array:
        obs = as_floats("obs", observations, self._dtype)
        single = obs.shape == self._row
        if not single and (obs.shape[1:] != self._row or not len(obs)):
            raise InputError(
                f"obs has shape {obs.shape}, but it must be {self._row} for one observation, or "
                f"(batch, {self._row[0]}) for a batch of at least one."
            )
        if not _all_finite(obs):
            require_finite("obs", obs)
        if single:
            action: Array = self._run(obs, 1, deterministic)[0].copy()
        else:
            action = np.empty((len(obs), self._learner.options.action_dim), self._dtype)
            for start in range(0, len(obs), _MOST_ROWS):
                rows = obs[start : start + _MOST_ROWS]
                count = len(rows)
                action[start : start + count] = self._run(rows, count, deterministic)[:count]
        if not _all_finite(action):
            raise _overflow(obs)
        return action

    def act_on_device(self, observations: Any, deterministic: bool) -> Any:
        """Like `act`, for a tensor on the back end's device. The actions stay on that device."""
        options = self._learner.options
        if (obs := tensors.observations(options, observations)) is None:
            return self.act(observations, deterministic)
        action = obs.new_empty((len(obs), options.action_dim))
        for start in range(0, len(obs), _MOST_ROWS):
            rows = obs[start : start + _MOST_ROWS]
            count = len(rows)
            bound = self._bound_for(count, deterministic)
            padded, result = obs.new_zeros(bound.obs.shape), obs.new_empty(bound.action.shape)
            padded[:count] = rows
            try:
                bound.call["hyper.obs"], bound.call["output.action"] = padded, result
                bound.call.run()
            finally:
                bound.call["hyper.obs"], bound.call["output.action"] = bound.obs, bound.action
            action[start : start + count] = result[:count]
        if not action.isfinite().all().item():
            raise _overflow(obs)
        return action[0] if observations.ndim == 1 else action

    def ports(self) -> dict[str, Stored]:
        """The weights and the counter, by the names that the acting program gives them."""
        params = self._learner.params
        arrays = {f"hyper.{p.path}": params[p.key] for p in self._learner.layout}
        return arrays | {"hyper.rng": self.rng}

    def _bound_for(self, count: int, deterministic: bool) -> _Bound:
        key = (1 if count == 1 else padded_size(count), deterministic)
        bound = self._bound.get(key)
        if bound is None:
            bound = self._bound[key] = self._bind(*key)
        return bound

    def _run(self, obs: Array, count: int, deterministic: bool) -> Array:
        bound = self._bound_for(count, deterministic)
        bound.obs[:count] = obs
        bound.call.run()
        return bound.action

    def _bind(self, size: int, deterministic: bool) -> _Bound:
        learner, options = self._learner, self._learner.options
        program = learner.backend.compile(
            "sac_act",
            1 if size == 1 else options.threads,
            **options.actor_recipe(),
            size=size,
            deterministic=deterministic,
        )
        obs = aligned_zeros((size, options.obs_dim), self._dtype)
        action = aligned_zeros((size, options.action_dim), self._dtype)
        arrays = self.ports() | {"hyper.obs": obs, "output.action": action}
        return _Bound(program.bind(arrays), obs, action, obs[0], action[0])
