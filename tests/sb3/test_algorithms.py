"""Each algorithm's compiled `learn()`, against Stable-Baselines3's own."""

import inspect
import warnings

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import hotloop
import hotloop.sb3
from hotloop.sb3 import accelerate
from support.sb3_models import ON_THE_ENGINE, Drift, assert_compiled, small, weights

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
NAMES = ["SAC", "TD3", "DDPG", "DQN", "PPO", "A2C"]


def long(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.long])


@pytest.fixture
def fixed_draws(monkeypatch):
    """A program's draws are not eager torch's, so those of the policies are held fixed."""

    def noise(shape, dtype, device):
        return torch.arange(1, 1 + np.prod(shape).item(), dtype=dtype).sin().reshape(shape)

    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", noise)
    monkeypatch.setattr(torch.distributions.Categorical, "sample", lambda x: x.probs.argmax(-1))


def assert_learn_alike(make_ours, make_theirs):
    ours, theirs = make_ours().learn(32), make_theirs().learn(32)
    assert ours._n_updates == theirs._n_updates > 0
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-3, atol=2e-5)
    assert not torch.allclose(weights(ours), weights(make_theirs()), atol=1e-4)
    logs = [dict(x.logger.name_to_value) for x in (ours, theirs)]
    assert logs[0] == pytest.approx(logs[1], rel=2e-3, abs=1e-5, nan_ok=True)
    flags = [[x.training for x in model.policy.modules()] for model in (ours, theirs)]
    assert flags[0] == flags[1]
    assert_compiled(ours)


class Embedded(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.table = torch.nn.Linear(int(space.n), 4, bias=False)

    def forward(self, one_hot):
        return self.table(one_hot.flatten(1))


class Rooms(Drift):
    def __init__(self):
        super().__init__(Discrete(5))

    def _observe(self):
        return int(self.np_random.integers(5))


class Screens(Drift):
    def __init__(self):
        super().__init__(Box(0, 255, (1, 36, 36), np.uint8))

    def _observe(self):
        return self.np_random.integers(256, size=(1, 36, 36), dtype=np.uint8)


CASES = {
    "TD3": lambda x: small(x.TD3, target_policy_noise=0, learning_rate=lambda left: 1e-3 * left),
    "DDPG": lambda x: small(x.DDPG, gradient_steps=2),
    "DQN": lambda x: small(x.DQN, target_update_interval=8, train_freq=2),
    "PPO": lambda x: small(x.PPO),
    "A2C": lambda x: small(x.A2C, env="CartPole-v1"),
    "embeddings": lambda x: small(x.SAC, Rooms(), {"features_extractor_class": Embedded}),
    "gSDE": lambda x: small(x.SAC, use_sde=True),
    "PPO with gSDE": lambda x: small(x.PPO, use_sde=True, sde_sample_freq=2),
    "images": lambda x: small(x.TD3, Screens(), name="CnnPolicy", target_policy_noise=0),
    "HER": lambda x: small(
        x.SAC,
        BitFlippingEnv(3, continuous=True, max_steps=4),
        name="MultiInputPolicy",
        replay_buffer_class=stable_baselines3.HerReplayBuffer,
        buffer_size=10**6,
    ),
}
QUICK = ("TD3", "PPO")


@pytest.mark.parametrize("name", [x if x in QUICK else long(x) for x in CASES])
def test_learn_gives_sb3s_weights_and_logs(name, fixed_draws):
    assert_learn_alike(lambda: CASES[name](hotloop.sb3), lambda: CASES[name](stable_baselines3))


@pytest.mark.parametrize("name", [long("TQC"), long("CrossQ"), long("QRDQN")])
def test_sb3_contribs_algorithms_are_accelerated(name, fixed_draws):
    # A bias before a batch norm has a gradient of nothing but rounding, which Adam would scale up.
    def make():
        return small(getattr(sb3_contrib, name), policy={"optimizer_kwargs": {"eps": 1e-3}})

    assert_learn_alike(lambda: accelerate(make()), make)


@pytest.mark.parametrize("base", [stable_baselines3.DQN, long(hotloop.sb3.DQN)])
def test_a_subclasss_own_train_is_compiled(base):
    def shrinking(base):
        class Shrinking(base):
            def train(self, gradient_steps, batch_size):
                super().train(gradient_steps, batch_size)
                with torch.no_grad():
                    self.q_net.q_net[0].weight.mul_(0.9)

        return small(Shrinking)

    ours = shrinking(base)
    assert accelerate(ours) is ours
    kind = type(ours)
    assert type(accelerate(ours)) is kind
    assert (kind.__name__, isinstance(ours, base)) == ("Shrinking", True)
    assert_learn_alike(
        lambda: accelerate(shrinking(base)), lambda: shrinking(stable_baselines3.DQN)
    )


def test_an_accelerated_sac_takes_the_engine_unless_it_has_its_own_train():
    class Named(stable_baselines3.SAC):
        def __init__(self, label):
            super().__init__("MlpPolicy", Drift(), buffer_size=50, learning_starts=5, batch_size=4)
            self.label = label

    class Own(Named):
        def train(self, gradient_steps, batch_size):
            self.label = "trained"

    model = accelerate(Named("mine")).learn(8)
    assert (model.explain(), model._n_updates, model.label) == (ON_THE_ENGINE, 3, "mine")
    assert "engine" not in accelerate(Own("mine")).explain()
    assert "does not take gSDE" in accelerate(small(stable_baselines3.SAC, use_sde=True)).explain()


@pytest.mark.parametrize("bad", [stable_baselines3.PPO, "PPO", None])
def test_accelerate_takes_only_a_model(bad):
    with pytest.raises(hotloop.InputTypeError, match="Stable-Baselines3 model"):
        accelerate(bad)


@pytest.mark.parametrize("name", NAMES)
def test_the_constructor_is_sb3s(name):
    ours, theirs = getattr(hotloop.sb3, name), getattr(stable_baselines3, name)
    assert inspect.signature(ours) == inspect.signature(theirs)
    assert issubclass(ours, theirs)


def test_sac_goes_from_the_engine_to_fuse_in_mid_run_and_back():
    def clipped_step():
        torch.nn.utils.clip_grad_norm_(model.actor.parameters(), 0.0)
        return step()

    model = small(hotloop.sb3.SAC).learn(20)
    assert model.explain() == ON_THE_ENGINE
    model.actor.optimizer.state.clear()  # or its momentum would move the actor
    step, model.actor.optimizer.step = model.actor.optimizer.step, clipped_step
    actor, critic = model.actor.mu.weight.clone(), model.critic.qf0[0].weight.clone()
    model.learn(5, reset_num_timesteps=False)
    assert_compiled(model)
    assert torch.equal(model.actor.mu.weight, actor)
    assert not torch.equal(model.critic.qf0[0].weight, critic)
    del model.actor.optimizer.step
    model.learn(5, reset_num_timesteps=False)
    assert model.explain() == ON_THE_ENGINE
    assert not torch.equal(model.actor.mu.weight, actor)


class Uncompilable(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, obs):
        return obs.flatten(1) * obs[obs > -50].unique().mean()  # its size depends on the values


@pytest.mark.parametrize("name", ["DDPG", long("PPO")])
def test_what_cannot_be_compiled_runs_as_in_sb3_with_one_warning(name):
    def learnt(library):
        policy = {"features_extractor_class": Uncompilable}
        return small(getattr(library, name), policy=policy).learn(32)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = learnt(hotloop.sb3)
    (warning,) = caught
    assert "obs[obs > -50]" in str(warning.message)
    assert ours.explain().count("runs in torch") == 2
    assert torch.equal(weights(ours), weights(learnt(stable_baselines3)))


@pytest.mark.parametrize("wrap", [VecNormalize, long(lambda env: env)])
def test_training_that_starts_with_a_single_row_is_compiled(wrap):
    def make(library):
        env = wrap(make_vec_env("CartPole-v1", seed=0))
        return small(library.DQN, env, learning_starts=0, train_freq=1)

    assert_learn_alike(lambda: make(hotloop.sb3), lambda: make(stable_baselines3))


def test_an_error_in_train_keeps_its_type():
    model = small(hotloop.sb3.DQN).learn(8)
    model.q_net_target.register_forward_hook(lambda *_: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        model.train(1, 4)


def test_a_policy_that_changes_on_every_call_is_left_to_torch(monkeypatch):
    def renew(*_):
        model.q_net.offset = torch.zeros(2)
        return True

    monkeypatch.setattr("hotloop.sb3._acting._FREE_RECORDINGS", 2)
    model = small(hotloop.sb3.DQN, gradient_steps=0, exploration_initial_eps=0)
    model.q_net.register_forward_hook(lambda module, _, out: out + module.offset)
    model.learn(24, renew)
    assert "Acting runs in torch: it had to be recorded 3 times" in model.explain()
