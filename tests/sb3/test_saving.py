"""Saved models and buffers pass between the drop-in and Stable-Baselines3."""

import base64
import copy
import json
import pickle
import subprocess
import sys
import zipfile

import pytest
import stable_baselines3
import torch

import hotloop.sb3
from hotloop.sb3 import SAC
from support.sb3_models import (
    assert_alike,
    build,
    small,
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


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "DQN", "PPO", "A2C"])
def test_files_name_nothing_of_hotloops_and_open_both_ways(name, tmp_path, uncompiled):
    kinds, path = [getattr(x, name) for x in (hotloop.sb3, stable_baselines3)], tmp_path / "a.zip"
    fields = []
    for saver, loader in (kinds, kinds[::-1]):
        model = small(saver).learn(32)
        model.save(path)
        data = json.loads(zipfile.ZipFile(path).read("data"))
        pickles = [x.get(":serialized:", "") for x in data.values() if isinstance(x, dict)]
        assert not any(b"hotloop" in base64.b64decode(x) for x in pickles)
        fields.append(data.keys())
        loaded = loader.load(path, model.get_env())
        assert torch.equal(weights(loaded), weights(model))
        assert loaded.learn(32)._n_updates > model._n_updates
    assert fields[0] == fields[1]


class Mine(stable_baselines3.DQN):
    pass


@pytest.mark.parametrize(
    "kind", [pytest.param(hotloop.sb3.DQN, marks=[pytest.mark.slow, pytest.mark.long]), Mine]
)
def test_a_compiled_models_copies_train_by_themselves(kind):
    model = hotloop.sb3.accelerate(small(kind)).learn(24)
    before, copies = weights(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in (*copies, model):
        assert torch.equal(weights(model), before)
        assert type(each) is type(model)
        each.set_random_seed(1)
        each.train(2, 8)
        assert "Training is compiled" in each.explain()
    assert not torch.equal(weights(model), before)
    torch.testing.assert_close(list(map(weights, copies)), [weights(model)] * 2)
