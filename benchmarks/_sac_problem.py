"""What every contender in a SAC workload starts from."""

import math
from typing import NamedTuple

import numpy as np

# Stable-Baselines3's defaults, which are hotloop's.
LR, GAMMA, TAU = 3e-4, 0.99, 0.005
LOG_STD_RANGE = (-20, 2)
SQUASH_EPSILON = 1e-6
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

ROWS = 20_000
CHECKED_STEPS = 5

Layers = list[tuple[np.ndarray, np.ndarray]]


class Problem(NamedTuple):
    actor: Layers
    """Weights `[out, in]` and biases. The last layer gives the means, then the log-stds."""
    critics: list[Layers]
    transitions: list[np.ndarray]
    """obs, action, reward, next_obs and terminated, in float32."""
    indices: np.ndarray
    """`[steps, batch]`, for the check. In a timed run each contender draws its own."""
    noise: np.ndarray
    """`[steps, 2, batch, action_dim]`, likewise."""
