"""Step a Gymnasium vector environment with an agent, and store what happens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hotloop._arrays import Array, as_array, kind_of
from hotloop._errors import InputError, InputTypeError

if TYPE_CHECKING:
    from hotloop import SAC

# The values of `gymnasium.vector.AutoresetMode`. Gymnasium 1.0 has only the first, and no enum.
_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = ("NextStep", "SameStep", "Disabled")


class Episode(NamedTuple):
    """A finished episode: which environment played it, its return and its number of steps."""

    env: int
    reward: float
    length: int


def _is_box(space: Any) -> bool:
    return hasattr(space, "low") and hasattr(space, "high")


class ActionScale:
    """Maps actions in [-1, 1] onto a bounded `Box`."""

    def __init__(self, owner: str, space: Any) -> None:
        if not _is_box(space) or space.dtype.kind != "f":
            raise InputError(
                f"{owner} has the action space {space}, but SAC needs continuous actions: a Box "
                "of floats, as Pendulum-v1 has."
            )
        if not (np.isfinite(space.low).all() and np.isfinite(space.high).all()):
            raise InputError(
                f"{owner} has the action space {space}, but SAC needs finite bounds. Give it "
                "some with gymnasium.wrappers.TransformAction."
            )
        self.size: int = space.low.size
        self._low, self._high = space.low, space.high
        self._half = self._high / 2 - self._low / 2
        self._middle = self._high / 2 + self._low / 2

    def __call__(self, actions: Array) -> Array:
        """`[n, size]` actions in the space's shape, type and bounds."""
        scaled = self._middle + self._half * actions.reshape(len(actions), *self._low.shape)
        # Rounding may step just outside.
        inside: Array = np.minimum(np.maximum(scaled, self._low), self._high)
        return inside.astype(self._low.dtype, copy=False)


def _autoreset_mode(envs: Any) -> str:
    # Vector environments of one task share its `metadata`, so the latest one's mode overwrites
    # the others' there. The attribute, where there is one, is each one's own.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    mode = mode or envs.metadata.get("autoreset_mode", _NEXT_STEP)
    name = getattr(mode, "value", mode)
    if name not in _MODES:
        raise InputError(f"envs has the auto-reset mode {mode!r}, but it must be one of {_MODES}.")
    return str(name)


class Collector:
    """Steps a Gymnasium vector environment with an agent, and adds each transition to its buffer.

    In every auto-reset mode, an episode's last transition holds its real last observation.
    Actions are stored in [-1, 1] and rescaled for the environments. `steps` counts the transitions
    that were stored.

    Args:
        agent: A `hotloop.SAC` whose sizes match the environments'.
        envs: A vector environment with `Box` observations and bounded `Box` actions.
        seed: Seeds the first reset, which happens here, and the random actions.

    Example:
        >>> envs = gymnasium.make_vec("Pendulum-v1", num_envs=2)
        >>> collector = hotloop.Collector(hotloop.SAC(obs_dim=3, action_dim=1), envs, seed=0)
    """

    def __init__(self, agent: SAC, envs: Any, *, seed: int | None = None) -> None:
        if not hasattr(envs, "single_action_space"):
            raise InputTypeError(
                f"envs is a {type(envs).__name__}, but it must be a Gymnasium vector environment. "
                "Make one with gymnasium.make_vec(env_id, num_envs=1)."
            )
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"seed is {seed!r}, but it must be None or a whole number from 0.")
        self._scale = ActionScale("envs", envs.single_action_space)
        space = envs.single_observation_space
        if not _is_box(space):
            raise InputError(
                f"envs has the observation space {space}, but SAC needs a Box. Wrap each "
                "environment in gymnasium.wrappers.FlattenObservation."
            )
        sizes = (space.low.size, self._scale.size)
        if sizes != (agent.obs_dim, agent.action_dim):
            raise InputError(
                f"envs has {sizes[0]} observations and {sizes[1]} actions, but the agent has "
                f"{agent.obs_dim} and {agent.action_dim}. Build it as hotloop.SAC{sizes}."
            )
        self.agent, self.envs, self.steps = agent, envs, 0
        self._mode = _autoreset_mode(envs)
        self._count: int = envs.num_envs
        self._random = np.random.default_rng(seed)
        self._returns = np.zeros(self._count)
        self._lengths = np.zeros(self._count, np.int64)
        # In next-step mode: the environments whose next step is a real one, unless all are.
        self._live: Array | None = None
        first, _ = envs.reset(seed=None if seed is None else int(seed))
        self._in_their_kind = kind_of(first)
        self._obs = self._rows(first)

    def step(self, *, random: bool = False) -> list[Episode]:
        """Step every environment once, and return the episodes that ended.

        Args:
            random: Take uniform random actions, as is usual before learning starts.

        Example:
            >>> episodes = [x for _ in range(200) for x in collector.step(random=True)]
            >>> collector.steps, [episode.length for episode in episodes]
            (400, [200, 200])
        """
        obs = self._obs
        if random:
            action = self._random.uniform(-1, 1, (self._count, self._scale.size))
        else:
            action = self.agent.act(obs)
        seen, *outcome, info = self.envs.step(self._in_their_kind(self._scale(action)))
        reward = as_array("reward", outcome[0])
        terminated = as_array("terminated", outcome[1]).astype(bool)
        truncated = as_array("truncated", outcome[2]).astype(bool)
        self._obs = next_obs = self._rows(seen)
        live, self._live = self._live, None
        done = terminated | truncated
        ended = done.nonzero()[0]
        if ended.size:
            next_obs = self._restart(done, info)

        # Returns and lengths come first, so that they stay right if the agent refuses a transition.
        played = slice(None) if live is None else live
        self._returns[played] += reward[played]
        self._lengths[played] += 1
        episodes = [self._finish(env) for env in ended.tolist()]
        if live is None:
            self.agent.add(obs, action, reward, next_obs, terminated, truncated)
            self.steps += self._count
        elif live.size:
            ends = (terminated[live], truncated[live])
            self.agent.add(obs[live], action[live], reward[live], next_obs[live], *ends, live)
            self.steps += live.size
        return episodes

    def _rows(self, obs: object) -> Array:
        """A copy, since an environment may overwrite what it returned."""
        return np.array(as_array("obs", obs).reshape(self._count, -1), order="C")

    def _restart(self, done: Array, info: dict[str, Any]) -> Array:
        """Arrange for new episodes where `done` holds, and return the step's real observations."""
        last = self._obs
        if self._mode == _NEXT_STEP:
            self._live = (~done).nonzero()[0]
        elif self._mode == _DISABLED:
            first, _ = self.envs.reset(options={"reset_mask": done.copy()})
            self._obs = np.where(done[:, None], self._rows(first), last)
        elif "final_obs" in info:
            last = last.copy()
            for env in done.nonzero()[0]:
                last[env] = as_array("final_obs", info["final_obs"][env]).reshape(-1)
        else:
            raise InputError(
                "envs resets in the same step, but its info has no 'final_obs', so an episode's "
                "last observation is lost. Provide it, or use another auto-reset mode."
            )
        return last

    def _finish(self, env: int) -> Episode:
        episode = Episode(env, float(self._returns[env]), int(self._lengths[env]))
        self._returns[env] = self._lengths[env] = 0
        return episode
