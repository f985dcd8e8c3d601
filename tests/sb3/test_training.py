"""The drop-in trains as Stable-Baselines3's own SAC does."""

import copy

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

import hotloop
from hotloop.sb3 import SAC
from hotloop.sb3._buffer import as_ring
from support.sb3_models import (
    Drift,
    assert_alike,
    build,
    replace_tensors,
    train_alike,
    twins,
    weights,
)

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalise": {"clip_obs": 1.5, "clip_reward": 0.7}, "n_envs": 3},
        {"normalise": {"norm_obs": False}},
        {"normalise": {"norm_reward": False}},
        {"n_steps": 3, "n_envs": 3, "gamma": 0.9, "normalise": {}},
        {"ent_coef": 0.2, "target_update_interval": 3, "tau": 0.1},
        {"ent_coef": "auto_0.5", "target_entropy": 1, "learning_rate": lambda left: 1e-3 + left},
        {"replay_buffer_kwargs": {"handle_timeout_termination": False}},
        {
            "policy": {
                "net_arch": {"pi": [8], "qf": []},
                "n_critics": 3,
                "activation_fn": torch.nn.Tanh,
                "optimizer_class": torch.optim.AdamW,
                "optimizer_kwargs": {"weight_decay": 0.5},
            }
        },
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_twenty_updates_equal_sb3s_train(options):
    ours, theirs = twins(**options)
    for steps in (1, 7, 12):
        train_alike(ours, theirs, steps)
        assert ours.logger.name_to_value == pytest.approx(theirs.logger.name_to_value, rel=1e-4)
    assert_alike(ours, theirs)
    assert ours.logger.name_to_excluded == theirs.logger.name_to_excluded


@pytest.mark.parametrize("space", [Discrete(4), MultiDiscrete([3, 2, 4])], ids=str)
def test_categorical_observations_are_one_hot_as_in_sb3(space):
    def task():
        env = Drift(copy.deepcopy(space))
        env.observation_space.seed(0)
        env._observe = env.observation_space.sample
        return env

    ours, theirs = (build(kind, env=task()).learn(60) for kind in (SAC, stable_baselines3.SAC))
    train_alike(ours, theirs, 2)
    for model in (ours, theirs):
        model.replay_buffer.observations[:9] = 1
        model.learning_starts = 999
    train_alike(ours, theirs, 2)
    for model in (ours, theirs):
        model.set_random_seed(1)
        model.learn(20)
    train_alike(ours, theirs, 2)
    assert_alike(ours, theirs)

    obs = theirs.replay_buffer.observations.reshape(-1, *space.shape)
    torch.testing.assert_close(
        *(model.predict(obs, deterministic=True)[0] for model in (ours, theirs))
    )
    with pytest.raises(hotloop.InputError, match="must be in"):
        ours.predict(obs + 4)


def reload_parameters(model):
    saved = copy.deepcopy(model.get_parameters())
    saved["critic.optimizer"]["state"][0]["exp_avg"] += 0.01
    model.set_parameters(saved)


def reset_optimiser(model):
    model.critic.optimizer = torch.optim.Adam(model.critic.parameters())


def clear_optimiser(model):
    model.actor.optimizer.state.clear()


def step_in_torch(model):
    model.actor.zero_grad()
    sum(parameter.sum() for parameter in model.actor.parameters()).backward()
    model.actor.optimizer.step()


def replace_alpha(model):
    model.log_ent_coef.data = torch.tensor([-1.0])


def change_settings(model):
    model.gamma, model.tau, model.target_entropy = 0.5, 0.3, 2.0


def edit_buffer(model):
    model.replay_buffer.dones[::2] = 1
    model.replay_buffer.rewards = model.replay_buffer.rewards + 3


def replace_buffer(model):
    model.replay_buffer = ReplayBuffer(48, model.observation_space, model.action_space)
    model.set_random_seed(1)
    model.learn(30)


@pytest.mark.parametrize(
    "change",
    [
        replace_tensors,
        reload_parameters,
        reset_optimiser,
        clear_optimiser,
        step_in_torch,
        replace_alpha,
        change_settings,
        edit_buffer,
        replace_buffer,
    ],
)
def test_changes_from_outside_take_effect_as_in_sb3(change):
    ours, theirs = twins()
    train_alike(ours, theirs, 2)
    change(ours)
    change(theirs)
    train_alike(ours, theirs, 3)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("buffer_size", [3, 6, 48, 300])
def test_n_step_links_kept_while_adding_equal_those_made_afresh(buffer_size):
    model = build(n_steps=3, n_envs=3, buffer_size=buffer_size, learning_starts=999)
    buffer = model.replay_buffer
    for _ in range(30):
        buffer.ready_count()
        model.learn(3, reset_num_timesteps=False)
        afresh = copy.deepcopy(buffer)
        as_ring(afresh).ready_count()
        np.testing.assert_array_equal(buffer.ring, afresh.ring)


def test_the_seed_decides_the_run():
    a, b, c = (weights(build(seed=seed).learn(90)) for seed in (1, 1, 2))
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("noise", [None, NormalActionNoise(np.zeros(2), np.ones(2))])
def test_callbacks_see_what_they_see_in_sb3(noise):
    class Trace(BaseCallback):
        def _on_step(self):
            events.append((self.num_timesteps, self.model._n_updates, sorted(self.locals)))
            assert "set_training_mode" not in vars(self.model.policy)
            stored = self.model.policy.unscale_action(self.locals["buffer_actions"])
            np.testing.assert_allclose(self.locals["actions"], stored)
            return self.num_timesteps < 90

    traces = []
    for algorithm in (SAC, stable_baselines3.SAC):
        events = []
        model = build(algorithm, n_envs=2, train_freq=3, gradient_steps=-1, action_noise=noise)
        model.learn(200, Trace())
        traces.append(events)
    assert traces[0] == traces[1]


@pytest.mark.slow
@pytest.mark.long
def test_it_learns_pendulum():
    options = {"batch_size": 100, "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
    model = SAC("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(12_000)
    assert evaluate_policy(model, model.get_env(), 10)[0] > -300  # at random, about -1,200
