"""Small SAC models, hotloop's and Stable-Baselines3's, and a way to train both alike."""

import functools
import re

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from hotloop._sac.learner import Learner
from hotloop.sb3 import SAC

BATCH = 16
ON_THE_ENGINE = "Training runs on the built-in engine."


class Drift(gymnasium.Env):
    """Random observations off centre. Episodes terminate at random, or time out at 6 steps."""

    def __init__(self, observation_space=None):
        self.observation_space = observation_space or Box(-99, 99, (2, 2))
        self.action_space = Box(np.float32([-2, 0]), np.float32([2, 1]))

    def _observe(self):
        return np.float32(self.np_random.normal(1, 2, (2, 2)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        terminated = bool(self.np_random.random() < 0.15)
        return self._observe(), float(action[0] - 1), terminated, self.time == 6, {}


def build(algorithm=SAC, *, n_envs=1, normalise=None, policy=None, env=None, **options):
    if env is None:
        env = make_vec_env(Drift, n_envs)
        env = env if normalise is None else VecNormalize(env, **normalise)
    defaults = {"batch_size": BATCH, "buffer_size": 48, "learning_starts": 60, "seed": 0}
    policy = {"net_arch": [12, 8], **(policy or {})}
    return algorithm("MlpPolicy", env, policy_kwargs=policy, **(defaults | options))


def twins(**options):
    """Ours and theirs, with the same weights and the same buffer, which has wrapped around."""
    return [build(algorithm, **options).learn(60) for algorithm in (SAC, stable_baselines3.SAC)]


def train_alike(ours, theirs, steps):
    """Call each model's `train()`, with the same batches and the same noise."""
    buffer, random = theirs.replay_buffer, np.random.default_rng(steps)
    indices = random.integers(buffer.size() * buffer.n_envs, size=(steps, BATCH))
    # Bounded noise keeps actions from saturating, where SB3's own `1 - a²` loses its digits.
    noise = np.float32(random.uniform(-1.5, 1.5, (steps, 2, BATCH, 2)))
    integers = (part for batch in indices for part in divmod(batch, buffer.n_envs))
    normals = iter(torch.from_numpy(noise).flatten(0, 1))
    with pytest.MonkeyPatch.context() as patch:
        replayed = functools.partialmethod(Learner.update, indices=indices, noise=noise)
        patch.setattr(Learner, "update", replayed)
        patch.setattr(np.random, "randint", lambda *_, **__: next(integers))
        patch.setattr(
            torch.distributions.normal, "_standard_normal", lambda *_, **__: next(normals)
        )
        for model in (ours, theirs):
            model.train(steps, BATCH)


def assert_alike(ours, theirs):
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-6)
    found, expected = ours.get_parameters(), theirs.get_parameters()
    close(found.pop("policy"), expected.pop("policy"))
    close(ours.log_ent_coef, theirs.log_ent_coef)
    assert found.keys() == expected.keys()
    for name, optimiser in expected.items():
        close(found[name]["state"], optimiser["state"])
        assert found[name]["param_groups"] == optimiser["param_groups"]


def weights(model):
    return parameters_to_vector(model.policy.parameters()).detach()


def replace_tensors(model):
    vector_to_parameters(weights(model) * 0.5, model.policy.parameters())


def small(algorithm, env=None, policy=None, name="MlpPolicy", **options):
    """A model of any algorithm, which has made a few updates after 32 steps."""
    if issubclass(algorithm, OffPolicyAlgorithm):
        options = {"batch_size": 8, "buffer_size": 512, "learning_starts": 16} | options
    else:
        options = {"n_steps": 16} | options
    if issubclass(algorithm, stable_baselines3.PPO):
        options = {"batch_size": 8, "n_epochs": 2} | options
    if env is None:
        env = "CartPole-v1" if any("DQN" in x.__name__ for x in algorithm.__mro__) else Drift()
    policy = {"net_arch": [8], **(policy or {})}
    return algorithm(name, env, policy_kwargs=policy, seed=0, **{"learning_rate": 1e-3} | options)


def assert_compiled(model):
    report = model.explain()
    assert "Training is compiled by fuse" in report, report
    assert "Acting is compiled by fuse" in report, report
    assert max(map(int, re.findall(r"recordings: (\d+)", report))) <= 8, report
