"""Making Gymnasium environments by name, and evaluating an agent in them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from hotloop._arrays import Array
from hotloop._collector import ActionScale
from hotloop._errors import InputError, SetupError

if TYPE_CHECKING:
    from hotloop import SAC

# An evaluation episode of a task that has no time limit ends here.
LONGEST_EVALUATION = 10_000


def make_env(env_id: str) -> gymnasium.Env[Any, Any]:
    """Make the environment, check that SAC can use it, and flatten its observations."""
    try:
        env = gymnasium.make(env_id)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise SetupError(f"{env_id} needs a package that is not installed: {error}") from error
    except (gymnasium.error.Error, ValueError) as error:
        raise InputError(
            f"Gymnasium has no task {env_id!r}. {error} A task that a package registers is "
            "named as package:Task-v0."
        ) from error
    try:
        ActionScale(env_id, env.action_space)
        space = env.observation_space
        if not space.is_np_flattenable:
            raise InputError(
                f"{env_id} has the observation space {space}, but SAC needs one of a fixed size."
            )
    except InputError:
        env.close()
        raise
    is_vector = isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1
    return env if is_vector else gymnasium.wrappers.FlattenObservation(env)


def make_envs(env_id: str, count: int) -> gymnasium.vector.SyncVectorEnv:
    """Make a vector environment of `count` copies of the task, stepped in this process."""
    return gymnasium.vector.SyncVectorEnv([functools.partial(make_env, env_id)] * count, copy=False)


def evaluate(
    agent: SAC, env: gymnasium.Env[Any, Any], episodes: int, seed: int, stop: Callable[[], bool]
) -> Array | None:
    """Play `episodes` episodes without exploration, and return the total reward of each.

    Episode `i` starts from `seed + i`, so evaluations can be compared. The result is `None` if
    `stop()` becomes true first.
    """
    scale = ActionScale("env", env.action_space)
    limit = (env.spec and env.spec.max_episode_steps) or LONGEST_EVALUATION
    returns = np.zeros(episodes)
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed + episode)
        for _step in range(limit):
            if stop():
                return None
            action = scale(agent.act(obs[None], deterministic=True))[0]
            obs, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += float(reward)
            if terminated or truncated:
                break
    return returns
