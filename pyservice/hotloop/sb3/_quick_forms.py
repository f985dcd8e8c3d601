"""Stable-Baselines3's stepping, storing and sampling, without the copies that change nothing.

Each function gives exactly what the method that it names would, and leaves any case but the usual
one to that method. `_known` says whether the method is still the one that it was written from.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from hotloop._fuse.marks import self_contained
from hotloop.sb3._known import has_known, is_known
from hotloop.sb3._views import CPU
from hotloop.sb3._widening import as_wide_tensor

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.float32, np.float64})
_SAMPLING = {  # what `ReplayBuffer.sample` calls, and the methods that it should find there
    "sample": "ReplayBuffer.sample",
    "_get_samples": "ReplayBuffer._get_samples",
    "_normalize_obs": "BaseBuffer._normalize_obs",
    "_normalize_reward": "BaseBuffer._normalize_reward",
    "to_torch": "BaseBuffer.to_torch",
}
_sampling_methods = operator.attrgetter(*_SAMPLING)
_arrays = operator.attrgetter(
    "observations", "actions", "next_observations", "dones", "timeouts", "rewards"
)
_RANDINT = np.random.mtrand._rand.randint


def step_wait(env: Any) -> Any:
    """`DummyVecEnv.step_wait`, whose `deepcopy`s take as long as a small environment's step."""
    for index in range(env.num_envs):
        outcome = env.envs[index].step(env.actions[index])
        obs, env.buf_rews[index], terminated, truncated, env.buf_infos[index] = outcome
        env.buf_dones[index] = terminated or truncated
        env.buf_infos[index]["TimeLimit.truncated"] = truncated and not terminated
        if env.buf_dones[index]:
            env.buf_infos[index]["terminal_observation"] = obs
            obs, env.reset_infos[index] = env.envs[index].reset()
        env._save_obs(index, obs)
    array = env.buf_obs.get(None)
    is_plain = type(array) is np.ndarray and len(env.buf_obs) == 1 and not array.dtype.hasobject
    is_plain = is_plain and has_known(env, "_obs_from_buf", "DummyVecEnv._obs_from_buf")
    observations = array.copy("K") if is_plain else env._obs_from_buf()
    return observations, env.buf_rews.copy(), env.buf_dones.copy(), _copy_of(env.buf_infos)


def _copy_of(infos: list[Any]) -> list[Any]:
    for info in infos:
        if type(info) is not dict or not _IMMUTABLE.issuperset(map(type, (*info, *info.values()))):
            return copy.deepcopy(infos)
    if len(infos) > 1 and len(set(map(id, infos))) < len(infos):  # they would share a copy too
        return copy.deepcopy(infos)
    return list(map(dict.copy, infos))


def store_transition(
    model: Any, buffer: Any, action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
) -> bool:
    """`_store_transition` and `ReplayBuffer.add`, within episodes. Returns whether it stored."""
    if not (
        has_known(buffer, "add", "ReplayBuffer.add")
        and model._vec_normalize_env is None
        and type(new_obs) is type(dones) is type(obs := model._last_obs) is np.ndarray
        and type(buffer.observation_space) is spaces.Box
        and not (buffer.optimize_memory_usage or any(dones.tolist()))
    ):
        return False
    model._last_original_obs, pos = obs, buffer.pos
    action = action.reshape((buffer.n_envs, buffer.action_dim))
    buffer.observations[pos], buffer.next_observations[pos] = obs, new_obs
    buffer.actions[pos], buffer.rewards[pos], buffer.dones[pos] = action, reward, dones
    if buffer.handle_timeout_termination:
        buffer.timeouts[pos] = [info.get("TimeLimit.truncated", False) for info in infos]
    buffer.pos += 1
    if buffer.pos == buffer.buffer_size:
        buffer.full, buffer.pos = True, 0
    model._last_obs = new_obs
    return True


def add_to_rollout(
    buffer: Any, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any
) -> None:
    """`RolloutBuffer.add`."""
    if not (
        type(buffer.observation_space) is spaces.Box
        and type(obs) is type(action) is type(reward) is type(episode_start) is np.ndarray
        and type(value) is type(log_prob) is torch.Tensor
        and log_prob.ndim
    ):
        type(buffer).add(buffer, obs, action, reward, episode_start, value, log_prob)
        return
    try:
        values, log_probs = value.numpy(), log_prob.numpy()
    except (TypeError, RuntimeError):  # they are on a GPU, or take gradients
        type(buffer).add(buffer, obs, action, reward, episode_start, value, log_prob)
        return
    pos, action = buffer.pos, action.reshape((buffer.n_envs, buffer.action_dim))
    buffer.observations[pos], buffer.actions[pos], buffer.rewards[pos] = obs, action, reward
    buffer.episode_starts[pos] = episode_start
    buffer.values[pos], buffer.log_probs[pos] = values.ravel(), log_probs
    buffer.pos += 1
    if buffer.pos == buffer.buffer_size:
        buffer.full = True


def can_sample(buffer: Any) -> bool:
    """Whether `sample` gives what the buffer's own method would, without `VecNormalize`."""
    return (
        type(buffer) is ReplayBuffer
        and all(map(is_known, _sampling_methods(ReplayBuffer), _SAMPLING.values()))
        and is_known(BaseBuffer.sample, "BaseBuffer.sample")
        and vars(buffer).keys().isdisjoint(_SAMPLING)
        and np.random.randint == _RANDINT
        and not buffer.optimize_memory_usage
        and buffer.device == CPU
        # Flattening an array that has gaps would copy the whole of it.
        and all([type(x) is np.ndarray and x.flags.c_contiguous for x in _arrays(buffer)])  # noqa: C419
    )


def sample(buffer: Any, batch_size: int, env: None = None) -> ReplayBufferSamples:
    """`ReplayBuffer.sample`, with the same draws. Choosing among one environment draws nothing."""
    rows = _RANDINT(0, buffer.buffer_size if buffer.full else buffer.pos, size=batch_size)
    if (count := buffer.n_envs) > 1:
        rows = rows * count + _RANDINT(0, count, size=len(rows))
    obs, actions, next_obs, dones, timeouts, rewards = [
        x.reshape((-1, *(x.shape[2:] or (1,)))).take(rows, 0) for x in _arrays(buffer)
    ]
    parts = obs, actions, next_obs, dones * (1 - timeouts), rewards
    return ReplayBufferSamples(*map(as_wide_tensor, parts))


self_contained.add(sample)
