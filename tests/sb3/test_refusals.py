"""What the engine can't run leaves it, by name. Bad input is refused, and changes nothing."""

import functools
import inspect
import pickle
import re

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import FlattenExtractor

import hotloop
from hotloop.sb3 import SAC
from support.sb3_models import (
    BATCH,
    Drift,
    assert_alike,
    build,
    train_alike,
    twins,
    weights,
)

pytestmark = pytest.mark.host_independent
NO_TIMEOUTS = {"handle_timeout_termination": False}


class Extractor(FlattenExtractor):
    pass


class Buffer(ReplayBuffer):
    pass


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_sde": True}, "gSDE"),
        ({"policy": {"features_extractor_class": Extractor}}, "Extractor"),
        ({"replay_buffer_class": Buffer}, "replay_buffer_class=Buffer"),
        (
            {"optimize_memory_usage": True, "replay_buffer_kwargs": NO_TIMEOUTS},
            "optimize_memory_usage",
        ),
        ({"policy": {"activation_fn": torch.nn.Mish}}, "Mish"),
        ({"policy": {"activation_fn": functools.partial(torch.nn.ELU, 2.0)}}, "alpha=2"),
        ({"policy": {"optimizer_class": torch.optim.RMSprop}}, "RMSprop"),
        ({"policy": {"optimizer_kwargs": {"eps": 1e-5}}}, "eps=1e-05"),
        ({"policy": {"optimizer_kwargs": {"weight_decay": 0.1}}}, "weight_decay"),
    ],
)
def test_a_feature_that_the_engine_lacks_runs_sb3s_own_code(options, name, uncompiled):
    ours, theirs = (build(x, **options).learn(65) for x in (SAC, stable_baselines3.SAC))
    assert re.match(f"The built-in engine does not take .*{name}", ours.explain())
    assert torch.equal(weights(ours), weights(theirs))


@pytest.mark.parametrize(
    ("space", "name"),
    [
        (Dict({"a": Box(0, 1, (2,))}), "dict observations"),
        (Box(0, 255, (3, 40, 40), np.uint8), "image observations"),
    ],
)
def test_observations_that_the_engine_lacks_are_named(space, name):
    policy = "MultiInputPolicy" if isinstance(space, Dict) else "CnnPolicy"
    assert name in SAC(policy, Drift(space), buffer_size=10).explain()


def test_a_buffer_larger_than_the_memory_is_refused():
    with pytest.raises(hotloop.InputError, match="buffer_size"):
        build(buffer_size=10**13)


@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.actor.mu.requires_grad_(False), "frozen.*actor.mu.weight"),
        (lambda model: model.actor.latent_pi.append(torch.nn.Dropout()), "Dropout"),
        (lambda model: model.critic.optimizer.param_groups[0].update(betas=(0.5, 0.9)), "betas"),
    ],
)
def test_a_later_change_takes_effect_as_in_sb3(change, name, updates, uncompiled):
    ours, theirs = twins()
    if updates:
        train_alike(ours, theirs, updates)
    for model in (ours, theirs):
        change(model)
        model.set_random_seed(1)
        model.train(2, BATCH)
    assert re.match(f"The built-in engine does not take .*{name}", ours.explain())
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.replay_buffer.reset(), "empty"),
        (lambda model: setattr(model.replay_buffer, "pos", 10**6), "pos 1000000"),
        (lambda model: setattr(model, "gamma", float("nan")), "gamma"),
    ],
)
def test_a_later_change_that_cannot_be_honoured_is_refused(change, name):
    model = build().learn(61)
    change(model)
    before = weights(model)
    with pytest.raises(hotloop.InputError, match=name):
        model.train(1, BATCH)
    assert torch.equal(weights(model), before)


def test_a_buffer_of_another_task_is_refused(tmp_path):
    build(env="Pendulum-v1").save_replay_buffer(tmp_path / "buffer.pkl")
    model = build()
    present = model.replay_buffer
    with pytest.raises(hotloop.InputError, match="same task"):
        model.load_replay_buffer(tmp_path / "buffer.pkl")
    assert model.replay_buffer is present


def test_a_transition_that_is_not_finite_is_not_stored():
    buffer = build().learn(60).replay_buffer
    before, obs = buffer.ring.copy(), np.ones((1, 2, 2))
    with pytest.raises(hotloop.InputError, match=r"reward\[0\] is nan"):
        buffer.add(obs, obs, np.zeros((1, 2)), np.array([np.nan]), np.array([False]), [{}])
    np.testing.assert_array_equal(buffer.ring, before)


def test_divergence_stops_training_with_the_weights_as_they_were():
    model = build().learn(62)
    before = weights(model)
    model.replay_buffer.rewards[:] = 1e30
    with pytest.raises(hotloop.DivergenceError, match="critic loss"):
        model.train(5, BATCH)
    assert torch.equal(weights(model), before)
    assert model._n_updates == 2


def test_a_search_can_catch_divergence_as_it_does_with_sb3(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # the default
    with pytest.raises(ValueError):
        build(stable_baselines3.SAC, learning_rate=1e12).learn(200)
    with pytest.raises(ValueError, match="Training diverged") as caught:
        build(learning_rate=1e12).learn(200)
    advised = set(re.findall(r"\w+_\w+", str(caught.value).rpartition(". ")[2]))
    assert advised
    assert advised <= inspect.signature(SAC).parameters.keys()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), hotloop.DivergenceError)


def test_an_actor_that_overflows_raises_a_value_error():
    model = build()
    model.actor.mu.bias.data[:] = np.nan
    with pytest.raises(ValueError, match="overflowed"):
        model.predict(np.ones((2, 2)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without one")
def test_a_missing_gpu_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="there is no GPU"):
        assert hotloop.sb3.SAC("MlpPolicy", "Pendulum-v1", device="cuda").device.type == "cpu"
