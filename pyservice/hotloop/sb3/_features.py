"""Observations as the vectors that Stable-Baselines3's networks see."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from hotloop._arrays import Array, as_array, describe_first
from hotloop._errors import InputError

CATEGORICAL = (spaces.Discrete, spaces.MultiDiscrete)


def features(space: spaces.Space[object], obs: Array, name: str = "obs") -> Array:
    """A row for each of a batch of observations: flattened, or one-hot if they are categorical."""
    if not isinstance(space, CATEGORICAL):
        return obs.reshape(len(obs), -1)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    obs = as_array(name, obs).reshape(len(obs), len(sizes))
    if (outside := ~((obs >= 0) & (obs < sizes))).any():
        raise InputError(
            f"{describe_first(name, obs, outside)}, but it must be in {space}, from 0."
        )
    rows = np.zeros((len(obs), sizes.sum()), np.float32)
    np.put_along_axis(rows, obs.astype(np.int64) + (sizes.cumsum() - sizes), 1, axis=1)
    return rows
