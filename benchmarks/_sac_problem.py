"""What every contender in a SAC workload starts from."""

import itertools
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


def random_layers(rng: np.random.Generator, *widths: int) -> Layers:
    """Weights `[out, in]` and biases, drawn as `torch.nn.Linear` draws them."""

    def draw(inputs: int, *shape: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / math.sqrt(inputs)).astype(np.float32)

    return [(draw(a, b, a), draw(a, b)) for a, b in itertools.pairwise(widths)]


class Problem(NamedTuple):
    actor: Layers
    """The last layer gives the means, then the log-stds."""
    critics: list[Layers]
    transitions: list[np.ndarray]
    """obs, action, reward, next_obs and terminated, in float32."""
    indices: np.ndarray
    """`[steps, batch]`, for the check. In a timed run each contender draws its own."""
    noise: np.ndarray
    """`[steps, 2, batch, action_dim]`, likewise."""

    @classmethod
    def random(
        cls, obs_dim: int, action_dim: int, width: int, batch: int, steps: int, rows: int = ROWS
    ) -> "Problem":
        rng = np.random.default_rng(0)
        obs, next_obs = rng.standard_normal((2, rows, obs_dim), np.float32)
        action = np.tanh(rng.standard_normal((rows, action_dim), np.float32))
        reward, terminated = rng.standard_normal(rows, np.float32), rng.random(rows) < 0.01
        return cls(
            random_layers(rng, obs_dim, width, width, 2 * action_dim),
            [random_layers(rng, obs_dim + action_dim, width, width, 1) for _ in range(2)],
            [obs, action, reward, next_obs, terminated.astype(np.float32)],
            rng.integers(rows, size=(steps, batch)),
            rng.standard_normal((steps, 2, batch, action_dim), np.float32),
        )

    def sizes(self) -> tuple[int, int, int, int]:
        """Observations, actions, the hidden width and the batch."""
        width, obs_dim = self.actor[0][0].shape
        return obs_dim, self.noise.shape[-1], width, self.indices.shape[1]

    def state_dict(self) -> dict[str, np.ndarray]:
        """The weights under Stable-Baselines3's keys."""
        heads = zip(*(np.split(array, 2) for array in self.actor[-1]), strict=True)
        names = ("actor.latent_pi.0", "actor.latent_pi.2", "actor.mu", "actor.log_std")
        layers = dict(zip(names, [*self.actor[:-1], *heads], strict=True))
        for owner, (i, critic) in itertools.product(
            ("critic", "critic_target"), enumerate(self.critics)
        ):
            layers |= {f"{owner}.qf{i}.{2 * j}": layer for j, layer in enumerate(critic)}
        return {
            f"{name}.{part}": array
            for name, layer in layers.items()
            for part, array in zip(("weight", "bias"), layer, strict=True)
        }
