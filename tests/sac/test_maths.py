"""SAC's gradients and updates, against torch and Stable-Baselines3."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import hotloop
from hotloop._sac.learner import Learner
from hotloop._sac.options import Options
from support.backends import on_both
from support.sac_data import ACT, BATCH, CAPACITY, OBS, filled_agent, new_agent, transitions
from support.sac_reference import Reference, splitmix64

pytestmark = pytest.mark.host_independent

EVERYTHING = {
    "activation": "gelu",
    "n_critics": 3,
    "target_critics": 2,
    "dropout": 0.1,
    "layer_norm": True,
    "policy_delay": 3,
    "target_update_interval": 2,
    "n_steps": 3,
    "max_grad_norm": 0.3,
    "weight_decay": 0.1,
}
OPTIONS = {
    "defaults": {},
    "depths": {"actor_hidden": (7,), "critic_hidden": (20, 3, 11)},
    "no hidden layers": {"actor_hidden": (), "critic_hidden": ()},
    **{name: {"activation": name} for name in ("tanh", "elu", "silu", "gelu")},
    "one critic": {"n_critics": 1},
    "three critics": {"n_critics": 3},
    "redq": {"n_critics": 4, "target_critics": 2, "seed": 7},
    "redq with min": {"n_critics": 3, "target_critics": 1, "actor_q": "min"},
    "mean of critics": {"actor_q": "mean"},
    "dropout": {"dropout": 0.25, "seed": 2**63 - 1},
    "layer norm": {"layer_norm": True},
    "policy delay": {"policy_delay": 3},
    "target interval": {"target_update_interval": 4, "tau": 0.3},
    "n steps": {"n_steps": 4, "gamma": 0.9},
    "fixed alpha": {"alpha": 0.2, "learn_alpha": False},
    "no entropy": {"alpha": 0, "learn_alpha": False},
    "target entropy": {"alpha": 0.5, "target_entropy": 3.0},
    "rates": {"lr": 1e-2, "actor_lr": 1e-3, "alpha_lr": 5e-2},
    "critic rate": {"critic_lr": 1e-2},
    "clipping": {"max_grad_norm": 0.1},
    "weight decay": {"weight_decay": 0.5},
    "everything": EVERYTHING,
}


def reference_for(agent, **options):
    return Reference(agent.state_dict(), OBS, ACT, (16, 9), **options)


def assert_same_gradients(agent, reference, data, noise, tolerance):
    losses, grads = agent.grad(data, noise)
    expected_losses, expected = reference.gradients(data, noise)
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    assert grads.keys() == expected.keys()
    for key, grad in expected.items():
        assert np.abs(grads[key] - grad.numpy()).max() <= tolerance * grad.abs().max(), key


def assert_same_run(agent, reference, data, steps, tolerance):
    expected = [reference.update(data, BATCH) for _ in range(steps)]
    close = {"rtol": tolerance, "atol": tolerance}
    for name, values in agent.update(steps).items():
        assert_allclose(values, [step[name] for step in expected], **close, err_msg=name)
    for key, weights in agent.state_dict().items():
        assert_allclose(weights, reference.state_dict()[key], **close, err_msg=key)


def test_the_reference_generator_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert splitmix64(0, np.arange(3)).tolist() == published


@pytest.mark.parametrize(
    ("count", "options"), [(1, {}), (32, {}), (45, {}), (20, EVERYTHING | {"n_steps": 1})]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
def test_gradients_match_torch(count, options, dtype, tolerance):
    agent = new_agent(dtype=dtype, alpha=0.4, **options)
    weights, random = agent.state_dict(), np.random.default_rng(1)
    for key in weights:  # so that targets differ from critics, and layer norms do something
        weights[key] += random.normal(0, 0.03, weights[key].shape)
    agent.load_state_dict(weights)
    data, noise = transitions(count), random.normal(size=(2, count, ACT))
    assert_same_gradients(agent, reference_for(agent, **options), data, noise, tolerance)


@pytest.mark.parametrize("mean", [4.0, 7.0, 12.0, 200.0])
@on_both
def test_float32_gradients_stay_accurate_as_actions_saturate(mean):
    agent, data = new_agent(), transitions(20)
    agent.load_state_dict(agent.state_dict() | {"actor.mu.bias": [mean, -mean]})
    noise = np.random.default_rng(1).normal(size=(2, 20, ACT))
    assert_same_gradients(agent, reference_for(agent), data, noise, 1e-5)


def test_no_gradient_passes_a_clamped_log_std():
    agent = new_agent()
    agent.load_state_dict(agent.state_dict() | {"actor.log_std.bias": [-30.0, 10.0]})
    _, grads = agent.grad(transitions(8), np.full((2, 8, ACT), 0.1))
    assert not grads["actor.log_std.weight"].any()
    assert grads["actor.mu.weight"].any()


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches_torch_over_20_updates(name):
    agent = filled_agent(dtype="float64", **OPTIONS[name])
    assert agent.alpha == pytest.approx(OPTIONS[name].get("alpha", 1.0))
    assert_same_run(agent, reference_for(agent, **OPTIONS[name]), transitions(50), 20, 1e-9)


@pytest.mark.parametrize("name", ["defaults", "everything"])
def test_float32_updates_on_a_wrapped_buffer_match_torch(name):
    agent = filled_agent(150, **OPTIONS[name])
    kept = {field: x[-CAPACITY:] for field, x in transitions(150).items()}
    assert_same_run(agent, reference_for(agent, **OPTIONS[name]), kept, 20, 1e-5)


def test_settings_change_between_calls_without_compiling():
    agent, data = filled_agent(dtype="float64"), transitions(50)
    reference = reference_for(agent)
    assert_same_run(agent, reference, data, 5, 1e-9)
    compiled = hotloop._bridge.compile_program.cache_info().misses

    agent.lr, agent.actor_lr = 1e-2, 2e-3
    for name, lr in {"actor": 2e-3, "critic": 1e-2, "alpha": 1e-2}.items():
        reference.optimisers[name].param_groups[0]["lr"] = lr
    for name, value in {"gamma": 0.5, "tau": 0.1, "target_entropy": 1.0}.items():
        setattr(agent, name, value)
        setattr(reference, name, value)

    assert_same_run(agent, reference, data, 5, 1e-9)
    assert hotloop._bridge.compile_program.cache_info().misses == compiled


def test_a_learner_normalises_what_it_samples():
    agent, data = filled_agent(dtype="float64", n_steps=2), transitions(50)
    learner = Learner(Options(**agent.options), normalises=True)
    mean, scale = np.linspace(-1, 1, OBS), np.linspace(0.5, 2, OBS)
    scaling = {"obs_mean": mean, "obs_scale": scale, "obs_limit": 1.5}
    for name, value in (scaling | {"reward_scale": 3, "reward_limit": 2}).items():
        learner.scaling[name][...] = value
    for name in ("obs", "next_obs"):
        data[name] = np.clip((data[name] - mean) * scale, -1.5, 1.5)
    data["reward"] = np.clip(3 * data["reward"], -2, 2)

    reference = reference_for(agent, n_steps=2)
    expected = [reference.update(data, BATCH)["critic_loss"] for _ in range(5)]
    losses = learner.update(agent.__getstate__()["arrays"]["replay.rows"], 0, 50, 5)["critic_loss"]
    assert_allclose(losses, expected, rtol=1e-9)


class Spaces(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBS,))
    action_space = gymnasium.spaces.Box(-1, 1, (ACT,))


def test_20_updates_match_stable_baselines3(monkeypatch):
    shape = {"net_arch": [16, 9]}
    theirs = stable_baselines3.SAC(
        "MlpPolicy", Spaces(), buffer_size=1, policy_kwargs=shape, seed=0, device="cpu"
    )
    theirs.set_logger(Logger(None, []))
    ours, data, random = filled_agent(), transitions(50), np.random.default_rng(0)
    ours.load_state_dict(theirs.policy.state_dict())
    indices = random.integers(50, size=(20, BATCH))
    noise = random.normal(size=(20, 2, BATCH, ACT)).astype(np.float32)

    def sample(rows):
        fields = ("obs", "action", "next_obs", "terminated", "reward")
        return [torch.tensor(data[name][rows].reshape(BATCH, -1)).float() for name in fields]

    batches, draws = map(sample, indices), iter(torch.tensor(noise).flatten(0, 1))
    theirs.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(*next(batches))
    monkeypatch.setattr(
        torch.distributions.normal, "_standard_normal", lambda *_, **__: next(draws)
    )
    theirs.train(20, BATCH)
    metrics = ours.update(20, indices=indices, noise=noise)

    expected = theirs.policy.state_dict() | {"log_ent_coef": theirs.log_ent_coef.detach()}
    assert list(ours.state_dict()) == list(expected)
    for key, weights in ours.state_dict().items():
        assert_allclose(weights, expected[key], rtol=0, atol=1e-6, err_msg=key)
    logged = {"critic_loss": "critic_loss", "actor_loss": "actor_loss", "alpha": "ent_coef"}
    assert metrics.keys() == logged.keys()
    for name, key in logged.items():
        their_mean = theirs.logger.name_to_value[f"train/{key}"]
        assert metrics[name].mean() == pytest.approx(their_mean, rel=1e-5)


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu", "gelu"])
def test_deterministic_actions_match_the_torch_module(activation):
    agent, obs = new_agent(activation=activation), transitions(7)["obs"]
    expected = reference_for(agent, activation=activation).actor(torch.tensor(obs), 0)[0].detach()
    before = torch.get_rng_state()
    module = agent.to_torch()
    assert torch.equal(torch.get_rng_state(), before)
    assert all(type(layer).__module__.startswith("torch.") for layer in module.modules())
    assert_allclose(module(torch.tensor(obs).float()).detach(), expected, atol=1e-6)
    assert_allclose(agent.act(obs, deterministic=True), expected, atol=1e-6)


@pytest.mark.parametrize("count", [1, 33, 1024, 2050])
def test_every_row_of_a_batch_gets_its_own_action(count):
    agent, obs = new_agent(), transitions(count)["obs"]
    expected = reference_for(agent).actor(torch.tensor(obs), 0)[0].detach()
    assert_allclose(agent.act(obs, deterministic=True), expected, atol=1e-6)
    assert_allclose(agent.act(obs[0], deterministic=True), expected[0], atol=1e-6)


def test_sampled_actions_follow_the_squashed_gaussian():
    agent, obs, count = new_agent(dtype="float64"), np.ones(OBS), 20_000
    actor = reference_for(agent).actor
    latent = actor.latent_pi(torch.tensor(obs))
    mean, std = actor.mu(latent).detach().numpy(), actor.log_std(latent).exp().detach().numpy()
    noise = (np.arctanh(agent.act(np.tile(obs, (count, 1)))) - mean) / std
    assert len(np.unique(noise)) == noise.size
    assert_allclose(noise.mean(0), 0, atol=4 / np.sqrt(count))
    assert_allclose(np.cov(noise.T), np.eye(ACT), atol=4 * np.sqrt(2 / count))


@pytest.mark.slow
@pytest.mark.long
def test_defaults_learn_pendulum_in_10000_steps():
    env, agent = gymnasium.make("Pendulum-v1"), hotloop.SAC(3, 1)
    obs, _ = env.reset(seed=0)
    for step in range(10_000):
        action = agent.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(2 * action)
        agent.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= 100:
            agent.update(1)

    total, episodes = 0.0, 20
    for episode in range(episodes):
        obs, _ = env.reset(seed=1000 + episode)
        for _ in range(200):
            obs, reward, *_ = env.step(2 * agent.act(obs, deterministic=True))
            total += reward
    print(f"mean return {total / episodes:.0f}")
    assert total / episodes > -250
