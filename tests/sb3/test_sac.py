"""`hotloop.sb3.SAC`, against Stable-Baselines3's own."""

import copy
import functools
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import hotloop
from hotloop._sac.learner import Learner
from hotloop.sb3 import SAC
from hotloop.sb3._buffer import as_ring

pytestmark = pytest.mark.host_independent

BATCH = 16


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


def replace_tensors(model):
    vector_to_parameters(weights(model) * 0.5, model.policy.parameters())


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


def test_the_constructor_is_sb3s():
    assert inspect.signature(SAC) == inspect.signature(stable_baselines3.SAC)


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


class Extractor(FlattenExtractor):
    pass


class Buffer(ReplayBuffer):
    pass


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_sde": True}, "gSDE"),
        ({"env": Drift(Box(0, 255, (3, 40, 40), np.uint8))}, "image observations"),
        ({"policy": {"features_extractor_class": Extractor}}, "Extractor"),
        ({"replay_buffer_class": Buffer}, "replay_buffer_class=Buffer"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"device": "mps"}, "device='mps'"),
        ({"buffer_size": 10**13}, "buffer_size"),
        ({"policy": {"activation_fn": torch.nn.Mish}}, "Mish"),
        ({"policy": {"activation_fn": functools.partial(torch.nn.ELU, 2.0)}}, "alpha=2"),
        ({"policy": {"optimizer_class": torch.optim.RMSprop}}, "RMSprop"),
        ({"policy": {"optimizer_kwargs": {"eps": 1e-5}}}, "eps=1e-05"),
        ({"policy": {"optimizer_kwargs": {"weight_decay": 0.1}}}, "weight_decay"),
    ],
)
def test_what_cannot_be_accelerated_is_refused_by_name(options, name):
    with pytest.raises(hotloop.InputError, match=name):
        build(**options)


def test_dict_observations_are_refused_by_name():
    with pytest.raises(hotloop.InputError, match="dict observations"):
        SAC("MultiInputPolicy", Drift(Dict({"a": Box(0, 1, (2,))})))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.actor.mu.requires_grad_(False), "frozen.*actor.mu.weight"),
        (lambda model: model.actor.latent_pi.append(torch.nn.Dropout()), "Dropout"),
        (lambda model: model.critic.optimizer.param_groups[0].update(betas=(0.5, 0.9)), "betas"),
        (lambda model: model.policy.double(), "float64"),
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


@pytest.mark.slow
def test_it_learns_pendulum():
    options = {"batch_size": 100, "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
    model = SAC("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(12_000)
    assert evaluate_policy(model, model.get_env(), 10)[0] > -300  # at random, about -1,200


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it is refused")
def test_a_missing_gpu_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="there is no GPU"):
        assert hotloop.sb3.SAC("MlpPolicy", "Pendulum-v1", device="cuda").device.type == "cpu"
