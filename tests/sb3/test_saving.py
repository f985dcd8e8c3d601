"""Saved models and buffers pass between the drop-in and Stable-Baselines3."""

import copy
import subprocess
import sys

import pytest
import stable_baselines3
import torch

from hotloop.sb3 import SAC
from support.sb3_models import (
    assert_alike,
    build,
    train_alike,
    twins,
    weights,
)

pytestmark = pytest.mark.host_independent


PLAIN_SB3 = """
import sys
sys.modules["hotloop"] = None  # importing it now fails
import gymnasium
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import NStepReplayBuffer

model = SAC.load("model.zip", env=gymnasium.make("Pendulum-v1"))
model.load_replay_buffer("buffer.pkl")
assert type(model.replay_buffer) is NStepReplayBuffer and model.replay_buffer.pos == 22
model.learn(5, reset_num_timesteps=False)
assert model.critic.optimizer.state_dict()["state"][0]["step"] == model._n_updates == 15
"""


def test_saved_files_train_on_in_sb3_without_hotloop(tmp_path):
    model = build(env="Pendulum-v1", n_steps=2).learn(70)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    subprocess.run([sys.executable, "-c", PLAIN_SB3], cwd=tmp_path, check=True)


def test_each_opens_the_others_files_and_trains_on_alike(tmp_path):
    ours, theirs = twins()
    train_alike(ours, theirs, 4)
    loaded = []
    for saver, loader in [(theirs, SAC), (ours, stable_baselines3.SAC)]:
        saver.save(tmp_path / "model.zip")
        saver.save_replay_buffer(tmp_path / "buffer.pkl")
        model = loader.load(tmp_path / "model.zip")
        model.load_replay_buffer(tmp_path / "buffer.pkl")
        model.set_logger(saver.logger)
        loaded.append(model)
    train_alike(*loaded, 5)
    assert_alike(*loaded)
    assert not torch.equal(weights(loaded[0]), weights(ours))


def test_a_deep_copy_trains_by_itself():
    ours, theirs = twins()
    before, other = weights(ours), copy.deepcopy(ours)
    train_alike(other, theirs, 3)
    assert_alike(other, theirs)
    assert torch.equal(weights(ours), before)
