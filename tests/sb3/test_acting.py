"""The drop-in's actions, against those of its torch policy."""

import copy
import functools
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import stable_baselines3
import torch

from hotloop.sb3 import DQN, PPO, SAC, TD3
from support.sb3_models import build, replace_tensors, small

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2), (5, 2, 2)])
def test_predict_equals_the_torch_policy(shape):
    model, obs = build(), np.random.default_rng(0).normal(size=shape)
    for _ in range(2):
        action, state = model.predict(obs, deterministic=True)
        expected, _ = model.policy.predict(obs, deterministic=True)
        torch.testing.assert_close(action, expected)
        assert state is None
        replace_tensors(model)


def test_sampled_actions_have_the_torch_policys_distribution():
    model, obs = build(), np.ones((4000, 2, 2), np.float32)
    found, expected = model.predict(obs)[0], model.policy.predict(obs)[0]
    quantiles = functools.partial(np.quantile, q=[0.1, 0.5, 0.9], axis=0)
    np.testing.assert_allclose(quantiles(found), quantiles(expected), atol=0.15)
    assert not np.array_equal(found, model.predict(obs)[0])


def test_threads_get_their_own_predictions():
    model, obs = build(), np.random.default_rng(0).normal(size=(400, 2, 2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda one: model.predict(one, deterministic=True)[0], obs))
    torch.testing.assert_close(np.array(found), model.policy.predict(obs, deterministic=True)[0])


def test_frequent_predictions_are_compiled_and_follow_changes(monkeypatch):
    monkeypatch.setattr("hotloop.sb3._acting.CALLS_BEFORE_COMPILING", 2)
    model, obs = small(TD3), np.random.default_rng(0).normal(size=(40, 2, 2))
    model.predict(obs[0], deterministic=True)
    assert "Acting has not been compiled" in model.explain()
    for change in (
        lambda: None,
        lambda: replace_tensors(model),
        lambda: model.actor.mu.register_forward_hook(lambda _, __, out: -out),
    ):
        change()
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda x: model.predict(x, deterministic=True)[0], obs))
        torch.testing.assert_close(np.array(found), model.policy.predict(obs)[0])
    assert "Acting is compiled" in model.explain()
    with pytest.raises(ValueError, match="Unexpected observation shape"):
        model.predict(np.ones(3), deterministic=True)


@pytest.mark.parametrize("kind", [TD3, PPO])
@pytest.mark.parametrize("where", ["subclass", "object", "class"])
def test_a_layers_own_train_method_is_called_as_often_as_in_sb3(kind, where, uncompiled):
    def train(self, mode=True):
        calls.append(mode)
        return torch.nn.Module.train(self, mode)

    traces = []
    for algorithm in (kind, kind.__bases__[-1]):
        model, calls = small(algorithm).learn(20), []
        layer = next(x for x in model.policy.modules() if type(x) is torch.nn.Linear)
        with pytest.MonkeyPatch.context() as patch:
            if where == "subclass":
                layer.__class__ = type("Own", (torch.nn.Linear,), {"train": train})
            elif where == "object":
                layer.train = functools.partial(train, layer)
            else:
                patch.setattr(torch.nn.Linear, "train", train)
            model.learn(4, reset_num_timesteps=False)
        traces.append(calls)
    assert traces[0] == traces[1] != []


@pytest.mark.parametrize("kind", [TD3, PPO])
def test_callbacks_see_sb3s_modes_and_can_copy_the_policy_and_environment(kind, uncompiled):
    def look(*_):
        if model.num_timesteps == 20:  # a layer that is added later must follow the mode too
            next(model.policy.children()).add_module("late", torch.nn.Dropout())
        seen.append([x.training for x in model.policy.modules()])
        assert b"hotloop" not in pickle.dumps((model.policy, model.env))
        assert np.array_equal(copy.deepcopy(model.env)._obs_from_buf(), model.env.buf_obs[None])
        return True

    traces = []
    for algorithm in (kind, kind.__bases__[-1]):
        model, seen = small(algorithm), []
        model.learn(36, look)
        traces.append([*seen, [x.training for x in model.policy.modules()], [*vars(model.policy)]])
    assert traces[0] == traces[1]


@pytest.mark.parametrize("name", ["predict", "_predict", "obs_to_tensor", "unscale_action"])
def test_a_patched_policy_collects_as_in_sb3(name, uncompiled):
    counts = []
    for algorithm in (TD3, stable_baselines3.TD3):
        model = small(algorithm)
        setattr(model.policy, name, spy := mock.Mock(wraps=getattr(model.policy, name)))
        model.learn(24)
        counts.append(spy.call_count)
    assert counts[0] == counts[1] > 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [SAC, DQN])
def test_a_forked_worker_predicts_loads_and_trains(kind, tmp_path, monkeypatch):
    def work():
        torch.set_num_threads(1)  # torch's own threads don't survive a fork either
        models = (model, kind.load(tmp_path / "model.zip"))
        actions = [x.predict(obs, deterministic=True)[0] for x in models]
        with pytest.warns(RuntimeWarning, match="does not survive a fork"):
            model.train(1, 8)
        sender.send((actions, model._n_updates))

    monkeypatch.setattr("hotloop.sb3._acting.CALLS_BEFORE_COMPILING", 0)
    model = small(kind).learn(20)
    model.save(tmp_path / "model.zip")
    obs = np.array([model.observation_space.sample().clip(-1, 1) for _ in range(5)])
    expected = model.predict(obs, deterministic=True)[0]
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (worker := context.Process(target=work, daemon=True)).start()
    sender.close()
    actions, updates = receiver.recv()
    worker.join()
    torch.testing.assert_close(actions, [expected, expected])
    assert updates == model._n_updates + 1
