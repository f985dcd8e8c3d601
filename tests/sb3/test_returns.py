"""Each algorithm learns its task as well as Stable-Baselines3's does. `-s` prints the returns."""

import copy

import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

import hotloop.sb3

pytestmark = [pytest.mark.host_independent, pytest.mark.slow, pytest.mark.long]

RETURNS = {  # the task, the steps, the options, and a margin of a tenth of what there is to learn
    "SAC": ("Pendulum-v1", 10_000, {"learning_rate": 1e-3}, 100),
    "TD3": ("Pendulum-v1", 15_000, {}, 100),
    "DDPG": ("Pendulum-v1", 15_000, {}, 100),
    "PPO": ("CartPole-v1", 30_000, {}, 50),
    "A2C": ("CartPole-v1", 50_000, {"n_steps": 32, "learning_rate": 2e-3}, 50),
    "DQN": (
        "CartPole-v1",
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
        50,
    ),
}


def best_return(kind, name, seed):
    """The best of ten evaluations, since DQN's and A2C's returns come and go."""
    task, steps, options, _ = RETURNS[name]
    if name in ("TD3", "DDPG"):
        options = options | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
    options = {"policy_kwargs": {"net_arch": [64, 64]}} | copy.deepcopy(options)
    model, returns = kind("MlpPolicy", task, seed=seed, device="cpu", **options), []

    def evaluate(*_):
        if model.num_timesteps % (steps // 10) == 0:
            returns.append(evaluate_policy(model, make_vec_env(task, 10, seed=100), 10)[0])
        return True

    model.learn(steps, evaluate)
    return max(returns)


@pytest.mark.parametrize("name", RETURNS)
def test_three_seeds_reach_sb3s_return(name):
    ours, theirs = (
        [best_return(getattr(library, name), name, seed) for seed in range(3)]
        for library in (hotloop.sb3, stable_baselines3)
    )
    print(f"{name}: hotloop {np.round(ours)}, Stable-Baselines3 {np.round(theirs)}")
    assert np.mean(ours) > np.mean(theirs) - RETURNS[name][-1]
