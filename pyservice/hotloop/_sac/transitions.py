"""A caller's transitions, checked and packed as rows of a replay buffer."""

from __future__ import annotations

from typing import Any

import numpy as np

from hotloop._arrays import Array, as_array, describe_first, require_finite
from hotloop._errors import InputError
from hotloop._sac.options import Options

REWARD, LINK = -2, -1
TERMINATED = -1

_NUMBERS = frozenset({float, int, np.float32, np.float64})
BOOLS = frozenset({bool, np.bool_})


def per_row(name: str, value: object, count: int) -> Array:
    """One number for each of `count` transitions."""
    array = as_array(name, value)
    if array.shape not in ((count,), (count, 1)) and not (count == 1 and array.ndim == 0):
        raise InputError(
            f"{name} has shape {array.shape}, but it must have one entry for each of the "
            f"transitions in obs: ({count},)."
        )
    return array.reshape(count)


def flags(name: str, value: object, count: int) -> Array:
    """One bool for each of `count` transitions. The numbers 0 and 1 are accepted."""
    array = per_row(name, value, count)
    if array.dtype.kind != "b" and (wrong := (array != 0) & (array != 1)).any():
        raise InputError(f"{describe_first(name, array, wrong)}, but it must be 0, 1 or a bool.")
    return array.astype(bool, copy=False)


class Packer:
    """Makes rows of `obs`, `action`, `next_obs`, the reward, and a link of -1 or 0."""

    def __init__(self, options: Options) -> None:
        n, k = options.obs_dim, options.action_dim
        self.obs, self.action, self.next_obs = slice(n), slice(n, n + k), slice(n + k, REWARD)
        self._obs_shape, self._action_shape, self._dtype = (n,), (k,), options.dtype

        # One transition is staged in float64, so that one comparison finds every fault.
        self._row = np.zeros(options.row_width)
        self._parts = self._row[self.obs], self._row[self.action], self._row[self.next_obs]
        self._limits = np.full(options.row_width, float(np.finfo(options.dtype).max))
        self._limits[self.action] = 1

    def pack_one(
        self, obs: object, action: object, reward: Any, next_obs: object, terminated: object
    ) -> Array | None:
        """Pack one valid transition as Gymnasium gives it, quickly. Return `None` for other input.

        The next call overwrites the row.
        """
        if not (
            type(obs) is np.ndarray
            and type(action) is np.ndarray
            and type(next_obs) is np.ndarray
            and obs.shape == next_obs.shape == self._obs_shape
            and action.shape == self._action_shape
            and obs.dtype.char in "fd"
            and action.dtype.char in "fd"
            and next_obs.dtype.char in "fd"
            and type(reward) in _NUMBERS
            and type(terminated) in BOOLS
        ):
            return None
        row, parts = self._row, self._parts
        parts[0][...], parts[1][...], parts[2][...] = obs, action, next_obs
        try:
            row[REWARD], row[LINK] = reward, TERMINATED if terminated else 0
        except OverflowError:
            return None
        return None if 0 in (np.abs(row) <= self._limits).tobytes() else row

    def pack(
        self, obs: object, action: object, reward: object, next_obs: object, terminated: object
    ) -> Array:
        """New `[count, row_width]` rows for one transition or a batch."""
        observed = as_array("obs", obs)
        if observed.shape[-1:] != self._obs_shape or observed.ndim > 2 or not observed.size:
            raise InputError(
                f"obs has shape {observed.shape}, but it must be {self._obs_shape} for one "
                f"transition, or (batch, {self._obs_shape[0]}) for a batch of at least one."
            )
        leading = observed.shape[:-1]
        count = leading[0] if leading else 1
        actions = _shaped("action", action, leading + self._action_shape)
        fields: list[tuple[str, Array, slice | int]] = [
            ("obs", observed, self.obs),
            ("action", actions, self.action),
            ("reward", per_row("reward", reward, count), REWARD),
            ("next_obs", _shaped("next_obs", next_obs, observed.shape), self.next_obs),
        ]
        rows = np.empty((count, len(self._row)), self._dtype)
        rows[:, LINK] = np.where(flags("terminated", terminated, count), TERMINATED, 0)
        with np.errstate(over="ignore"):
            for _, array, columns in fields:
                rows[:, columns] = array

        if not np.isfinite(rows).all():
            for name, array, columns in fields:
                require_finite(name, array)
                if (huge := np.isinf(rows[:, columns]).reshape(array.shape)).any():
                    found = describe_first(name, array, huge)
                    raise InputError(f"{found}, which is too large for {self._dtype}. Scale it.")
        if actions.min() < -1 or actions.max() > 1:
            found = describe_first("action", actions, (actions < -1) | (actions > 1))
            raise InputError(
                f"{found}, but actions lie in [-1, 1]. Store the action as `act` gave it, and "
                "rescale only the one that the environment gets."
            )
        return rows


def _shaped(name: str, value: object, shape: tuple[int, ...]) -> Array:
    array = as_array(name, value)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but to go with obs it must be {shape}.")
    return array
