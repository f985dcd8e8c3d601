"""Patches and hooks that the engine would ignore take SAC off it, and ordinary use does not."""

import contextlib
import functools
import inspect
import re
import sys
from operator import attrgetter
from unittest import mock

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common import distributions
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.sac import policies, sac
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hotloop.sb3 import SAC, _detection
from support.sb3_models import BATCH, ON_THE_ENGINE, Drift, assert_alike, build, train_alike, twins

pytestmark = [pytest.mark.host_independent, pytest.mark.usefixtures("uncompiled")]


def ignore(*_):
    return None


def wrapped(owner, name):
    """A patch that hides as well as a decorator can: it keeps the name, module and docstring."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapper(*args, **kwargs):
        wrapper.calls.append(name)
        return plain(*args, **kwargs)

    wrapper.calls = []
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return mock.patch.object(owner, name, staticmethod(wrapper) if is_static else wrapper)


@contextlib.contextmanager
def assigned(owner, name, value):
    """A patch that is undone by assigning what was there, as people undo theirs."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Each key is a part of the reason that `explain` gives. Each value gives a context with the change.
GLOBAL_CHANGES = {
    "LOG_STD_MAX = -10": lambda: assigned(policies, "LOG_STD_MAX", -10),
    "LOG_STD_MIN = -5": lambda: assigned(policies, "LOG_STD_MIN", -5),
    "Adam.step": lambda: wrapped(torch.optim.Adam, "step"),
    "ReplayBuffer.sample": lambda: wrapped(ReplayBuffer, "sample"),
    "SAC.train": lambda: wrapped(stable_baselines3.SAC, "train"),
    "sac.polyak_update": lambda: assigned(sac, "polyak_update", ignore),
    "functional.mse_loss": lambda: assigned(nn.functional, "mse_loss", nn.functional.l1_loss),
    "ReLU.forward": lambda: assigned(nn.ReLU, "forward", nn.Tanh.forward),
    "distributions.Normal": lambda: assigned(distributions, "Normal", torch.distributions.Laplace),
    "torch.min": lambda: assigned(torch, "min", torch.max),
    "Tensor.backward": lambda: wrapped(torch.Tensor, "backward"),
    "Tensor.__mul__": lambda: wrapped(torch.Tensor, "__mul__"),
    "global forward hook": lambda: register_module_forward_hook(ignore),
    "global optimizer pre hook": lambda: register_optimizer_step_pre_hook(ignore),
    "autocast": lambda: torch.autocast("cpu"),
}
MODEL_CHANGES = {
    "actor.optimizer.step": lambda m: wrapped(m.actor.optimizer, "step"),
    "ent_coef_optimizer.step": lambda m: assigned(m.ent_coef_optimizer, "step", ignore),
    "critic.optimizer.zero_grad": lambda m: assigned(m.critic.optimizer, "zero_grad", ignore),
    "step pre hook on critic.opt": lambda m: m.critic.optimizer.register_step_pre_hook(ignore),
    "step post hook on actor.opt": lambda m: m.actor.optimizer.register_step_post_hook(ignore),
    "replay_buffer.sample": lambda m: wrapped(m.replay_buffer, "sample"),
    "replay_buffer._get_samples": lambda m: wrapped(m.replay_buffer, "_get_samples"),
    "forward hook on critic.qf1.2": lambda m: m.critic.qf1[2].register_forward_hook(ignore),
    "pre hook on critic_target": lambda m: m.critic_target.register_forward_pre_hook(ignore),
    "backward hook on actor.mu": lambda m: m.actor.mu.register_full_backward_hook(ignore),
    "gradient hook on actor.mu.bias": lambda m: m.actor.mu.bias.register_hook(ignore),
    "hook on log_ent_coef": lambda m: m.log_ent_coef.register_post_accumulate_grad_hook(ignore),
    "critic.qf0.forward": lambda m: assigned(m.critic.qf0, "forward", m.critic.qf1.forward),
    "actor.action_log_prob": lambda m: wrapped(m.actor, "action_log_prob"),
    "action_dist.epsilon=0.1": lambda m: assigned(m.actor.action_dist, "epsilon", 0.1),
    "Doubled": lambda m: assigned(m.actor.mu, "__class__", Doubled),
    "VecNormalize.normalize_reward": lambda m: wrapped(m.env, "normalize_reward"),
}
CHANGES = MODEL_CHANGES | {name: lambda _, x=x: x() for name, x in GLOBAL_CHANGES.items()}


def has_left(model, name):
    return re.match(f"The built-in engine does not take .*{name}", model.explain())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("sb3") / "model.zip"
    build(normalise={}).learn(62).save(path)
    return path


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_updates_takes_effect_as_in_sb3(name):
    ours, theirs = twins(normalise={})
    train_alike(ours, theirs, 2)
    theirs.policy.zero_grad()  # the engine leaves no `.grad` to add to
    for model in (ours, theirs):
        with CHANGES[name](model):
            model.set_random_seed(1)
            model.train(2, BATCH)
    assert has_left(ours, name)
    if name != "autocast":  # in bfloat16, the first updates' rounding grows past any tolerance
        assert_alike(ours, theirs)
    ours.learn(1, reset_num_timesteps=False)
    assert ours._n_updates == 5
    if name == "critic.qf0.forward":  # that critic has missed two steps
        assert has_left(ours, "different step counts")
    else:
        assert ours.explain() == ON_THE_ENGINE


def test_a_change_from_a_callback_is_noticed_before_the_next_update():
    def change(*_):
        if model._n_updates == 3:
            model.actor.optimizer.step = ignore
            before.append(model.actor.mu.bias.clone())
        return True

    model, before = build(learning_starts=5), []
    model.replay_buffer.add = functools.partial(model.replay_buffer.add)  # it must go on working
    model.learn(20, ConvertCallback(change))
    assert model._n_updates == 15
    assert torch.equal(model.actor.mu.bias, before[0])


@pytest.mark.parametrize("name", MODEL_CHANGES)
def test_a_change_to_a_loaded_model_is_noticed(name, saved):
    model = SAC.load(saved, env=VecNormalize(make_vec_env(Drift)))
    with MODEL_CHANGES[name](model):
        model.learn(1, reset_num_timesteps=False)
    assert has_left(model, name)


@pytest.mark.parametrize("name", GLOBAL_CHANGES)
def test_a_change_that_is_older_than_the_model_is_noticed(name, saved):
    with GLOBAL_CHANGES[name]():
        assert has_left(build(), name)
        assert has_left(SAC.load(saved), name)


def test_a_patch_of_the_buffers_add_runs_and_the_engine_sees_what_it_stored():
    add = ReplayBuffer.add

    def ended(self, obs, next_obs, action, reward, done, infos):
        add(self, obs, next_obs, action, reward + 5, np.ones_like(done), infos)

    with assigned(ReplayBuffer, "add", ended):
        ours, theirs = twins()
    train_alike(ours, theirs, 3)
    assert_alike(ours, theirs)
    assert ours.explain() == ON_THE_ENGINE


# In an update these only validate arguments, and set each module's `training` flag.
NO_ARITHMETIC = (".check", ".__instancecheck__", "Module.__setattr__")


def functions_run_by(action):
    """The owner and name of each Python function of SB3's or torch's that `action` calls."""
    found = {}

    def note(frame, event, _):
        module, path = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        packages = ("stable_baselines3", "torch.nn", "torch.optim", "torch.distributions")
        if event == "call" and module.startswith(packages) and "<" not in path:
            scope, _, name = path.rpartition(".")
            owner = attrgetter(scope)(sys.modules[module]) if scope else sys.modules[module]
            if inspect.isfunction(inspect.unwrap(getattr(owner, name, None))):
                found[f"{module}.{path}"] = owner, name

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the qualified names of code")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_patch_of_any_function_that_sb3_would_run_is_run_or_noticed(n_steps):
    ours, theirs = (
        build(kind, normalise={}, n_steps=n_steps).learn(62)
        for kind in (SAC, stable_baselines3.SAC)
    )
    run_by_ours = functions_run_by(lambda: ours.train(1, BATCH))
    run_by_theirs = functions_run_by(lambda: theirs.train(1, BATCH))
    missed = []
    for path in run_by_theirs.keys() - run_by_ours.keys():
        if path.endswith(NO_ARITHMETIC):
            continue
        with wrapped(*run_by_theirs[path]) as wrapper:
            if not _detection.reasons_to_refuse(ours):
                # A patch has no effect on code that imported the function before it.
                calls = getattr(wrapper, "__func__", wrapper).calls
                calls.clear()
                theirs.train(1, BATCH)
                missed += [path] if calls else []
    assert len(run_by_theirs) > 40
    assert not missed, " ".join(sorted(missed))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.actor.mu.register_forward_hook(lambda _, __, out: out + 1),
        lambda m: assigned(nn.ReLU, "forward", nn.Tanh.forward),
        lambda m: assigned(m.actor.action_dist, "mode", lambda: torch.zeros(5, 2)),
        lambda m: assigned(m.policy, "_predict", lambda *_, **__: torch.ones(5, 2)),
    ],
)
def test_a_changed_actor_predicts_as_in_sb3(change):
    model, obs = build(), np.random.default_rng(0).normal(size=(5, 2, 2))
    before = model.predict(obs, deterministic=True)[0]
    with change(model):
        found = model.predict(obs, deterministic=True)[0]
        np.testing.assert_array_equal(found, model.policy.predict(obs, deterministic=True)[0])
    assert not np.allclose(found, before)
    np.testing.assert_array_equal(model.predict(obs, deterministic=True)[0], before)


def test_a_constant_lowered_after_construction_narrows_the_sampled_actions():
    model, obs = build(), np.ones((40, 2, 2))
    assert model.predict(obs)[0].std(axis=0).min() > 0.1
    with assigned(policies, "LOG_STD_MAX", -10):
        assert model.predict(obs)[0].std(axis=0).max() < 0.001


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.GELU])
def test_ordinary_use_is_no_reason_to_refuse(activation, monkeypatch):
    # Compiling turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    model = build(stable_baselines3.SAC, normalise={}, policy={"activation_fn": activation})
    torch.optim.lr_scheduler.StepLR(model.actor.optimizer, 1)
    model.learn(62)
    model.replay_buffer.add = functools.partial(model.replay_buffer.add)
    model.policy.register_forward_hook(ignore)  # SAC never calls the policy itself
    torch.compile(nn.Linear(2, 2), backend="eager")(torch.ones(2))  # it wraps some of torch
    with torch.device("cpu"):
        assert _detection.reasons_to_refuse(model, "train") == []
        assert _detection.reasons_to_refuse(model, "predict") == []


def test_callbacks_schedules_subclasses_and_files_raise_no_alarm(tmp_path):
    class Counting(SAC):
        def train(self, gradient_steps, batch_size):
            self.tau *= 0.9
            super().train(gradient_steps, batch_size)

    model = build(Counting, normalise={}, learning_rate=lambda left: 1e-3 * left)
    callbacks = [
        CheckpointCallback(10, tmp_path, save_replay_buffer=True, save_vecnormalize=True),
        EvalCallback(VecNormalize(make_vec_env(Drift)), eval_freq=10, warn=False, verbose=0),
    ]
    model.learn(80, callbacks)
    env = VecNormalize.load(tmp_path / "rl_model_vecnormalize_80_steps.pkl", make_vec_env(Drift))
    loaded = SAC.load(tmp_path / "rl_model_80_steps.zip", env=env)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_80_steps.pkl")
    loaded.learn(5, reset_num_timesteps=False)
    loaded.set_env(VecNormalize(make_vec_env(Drift)))
    loaded.learn(5, reset_num_timesteps=False)
    assert (model._n_updates, loaded._n_updates) == (20, 29)
    assert model.explain() == loaded.explain() == ON_THE_ENGINE


def test_an_unchanged_model_is_not_inspected_again(monkeypatch):
    model = build(normalise={}, learning_rate=lambda left: 1e-3 * left).learn(64)
    inspections = mock.Mock(wraps=_detection.reasons_to_refuse)
    monkeypatch.setattr(_detection, "reasons_to_refuse", inspections)
    model.learn(30, reset_num_timesteps=False)
    assert inspections.call_count == 0
    model.actor.note = "harmless"
    model.learn(30, reset_num_timesteps=False)
    assert inspections.call_count == 2  # once for training, and once for acting
