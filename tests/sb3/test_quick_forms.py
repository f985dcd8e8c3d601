"""Stepping, storing and sampling give SB3's very values, and leave room for every patch."""

import copy
import inspect
from unittest import mock

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common import buffers, off_policy_algorithm
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from hotloop.sb3 import DQN, PPO, TD3, _known, _quick_forms
from hotloop.sb3._snapshot import Snapshot
from support.sb3_models import small

pytestmark = pytest.mark.host_independent

CLASSES = {
    x.__name__: x
    for x in (
        *(BaseAlgorithm, BaseBuffer, BasePolicy, DummyVecEnv, ReplayBuffer, RolloutBuffer),
        off_policy_algorithm.OffPolicyAlgorithm,
    )
}


def brief(task, count=1):
    return make_vec_env(lambda: gymnasium.make(task, max_episode_steps=7), count, seed=0)


def arrays(model):
    buffer = getattr(model, "replay_buffer", None) or model.rollout_buffer
    return {k: x for k, x in vars(buffer).items() if isinstance(x, np.ndarray | int)}


@pytest.mark.skipif(stable_baselines3.__version__ != "2.9.2", reason="others may have changed")
@pytest.mark.parametrize("name", _known.CHECKSUMS)
def test_the_tested_release_takes_every_quick_form(name):
    owner, method = name.split(".")
    assert _known.is_known(getattr(CLASSES[owner], method), name)


def test_a_method_that_a_release_has_changed_runs_as_it_is(monkeypatch):
    buffer = small(DQN).replay_buffer
    monkeypatch.setitem(_known.CHECKSUMS, "ReplayBuffer._get_samples", 0)
    monkeypatch.setattr(_known, "_known_as", _known._known_as.__wrapped__)
    assert not _quick_forms.can_sample(buffer)


@pytest.mark.parametrize(
    ("kind", "task", "options"),
    [
        (TD3, "Pendulum-v1", {"buffer_size": 24}),
        (DQN, "CartPole-v1", {"buffer_size": 24}),
        (DQN, "CartPole-v1", {"replay_buffer_kwargs": {"handle_timeout_termination": False}}),
        (PPO, "Pendulum-v1", {}),
        (PPO, "CartPole-v1", {}),
    ],
)
@pytest.mark.parametrize("setting", ["one", "three", "normalised"])
def test_a_run_stores_and_draws_exactly_what_sb3s_does(kind, task, options, setting, uncompiled):
    runs = []
    for algorithm in (kind, kind.__bases__[-1]):
        env = brief(task, 3 if setting == "three" else 1)
        if setting == "normalised":
            env = VecNormalize(env)
        model, seen = small(algorithm, env, **copy.deepcopy(options)), []

        def keep(variables, _, seen=seen):  # with no copy, so that a shared array would show
            seen.append([variables[x] for x in ("new_obs", "rewards", "dones", "infos")])
            return True

        model.learn(48, keep)
        for info in (info for step in seen for info in step[-1]):
            info.get("episode", {}).pop("t", None)  # the time
        weights = [x.detach().numpy() for x in model.policy.parameters()]
        runs.append([arrays(model), seen, weights, model._last_original_obs, np.random.rand()])
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_discrete_observations_are_stored_and_drawn_as_in_sb3(kind, uncompiled):
    test_a_run_stores_and_draws_exactly_what_sb3s_does(kind, "FrozenLake-v1", {}, "three", None)


def test_an_environments_own_objects_are_copied_from_its_infos():
    class Logging(gymnasium.Wrapper):
        log = []  # noqa: RUF012

        def step(self, action):
            self.log.append(action)
            return *super().step(action)[:4], {"log": self.log}

    env = DummyVecEnv([lambda: Logging(gymnasium.make("CartPole-v1"))])
    env.reset()
    env.step_async(np.array([1]))
    first, _ = (_quick_forms.step_wait(env)[3] for _ in range(2))
    assert first[0]["log"] == [1]


PATCHED = [
    *((DQN, "replay_buffer", x) for x in ("add", *_quick_forms._SAMPLING)),
    *((DQN, "env", x) for x in ("step_wait", "_save_obs", "_obs_from_buf")),
    (TD3, "policy", "predict"),
    (PPO, "rollout_buffer", "add"),
]


@pytest.mark.parametrize(("kind", "part", "name"), PATCHED)
@pytest.mark.parametrize("where", ["object", "class"])
def test_a_patch_in_mid_rollout_is_called_as_often_as_in_sb3(kind, part, name, where, uncompiled):
    def patch_once(*_):
        if model.num_timesteps == 22:
            owner = getattr(model, part)
            if where == "object":
                spy.side_effect = getattr(owner, name)
            else:
                spy.side_effect = inspect.getattr_static(type(owner), name).__get__(owner)
            patch.setattr(owner if where == "object" else type(owner), name, spy)
        return True

    counts = []
    for algorithm in (kind, kind.__bases__[-1]):
        model, spy = small(algorithm), mock.Mock()
        with pytest.MonkeyPatch.context() as patch:
            model.learn(32, patch_once)
        counts.append(spy.call_count)
    assert counts[0] == counts[1] > 0


def test_a_patch_of_numpys_draws_chooses_the_batch(monkeypatch, uncompiled):
    model = small(DQN).learn(20)
    monkeypatch.setattr(buffers.np.random, "randint", spy := mock.Mock(wraps=np.random.randint))
    model.train(1, 8)
    assert spy.call_count == 2


@pytest.mark.parametrize("change", range(6))
def test_a_snapshot_that_is_compared_often_still_sees_each_change(change):
    kind = type("Kind", (), {"method": len})
    owner, quiet, busy, items = kind(), {"a": 1}, {"a": 1, "count": 0}, [torch]
    snapshot = Snapshot()
    for table, key in ((quiet, "a"), (busy, "a"), (vars(kind), "method")):
        snapshot.entry(table, key)
    snapshot.items(items)
    snapshot.attribute(owner, "__class__")
    for busy["count"] in range(100):
        assert snapshot.is_current()
    assert snapshot._generated()
    [
        lambda: quiet.update(a=2),
        lambda: busy.pop("a"),
        lambda: setattr(kind, "method", abs),
        lambda: items.append(0),
        lambda: items.__setitem__(0, np),
        lambda: setattr(owner, "__class__", type("Other", (), {})),
    ][change]()
    assert not snapshot.is_current()
