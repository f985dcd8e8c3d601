"""`Collector`, on a task whose observations say exactly where they come from."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import hotloop

pytestmark = pytest.mark.host_independent
each_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


class Clock(gymnasium.Env):
    """Observes (episode length, episode, time). Even episodes terminate, odd ones time out."""

    observation_space = Box(0, np.inf, (3,))
    action_space = Box(np.float32([-2, 10]), np.float32([2, 11]))

    def __init__(self, length):
        self.length, self.episode, self.actions = length, -1, []

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.length, self.episode, 0]), {}

    def step(self, action):
        self.actions.append(action.copy())
        self.time += 1
        over, even = self.time == self.length, self.episode % 2 == 0
        obs = np.float32([self.length, self.episode, self.time])
        return obs, float(self.time), over and even, over and not even, {}


class Recorder:
    """Stands in for an agent, and keeps each environment's transitions."""

    obs_dim, action_dim = 3, 2

    def __init__(self):
        self.seen = {}

    def act(self, obs):
        return np.tile(np.float32([0.5, -1]), (len(obs), 1))

    def add(self, obs, action, reward, next_obs, terminated, truncated, env_ids=None):
        columns = (obs, action, reward, next_obs, terminated, truncated)
        for row, env in enumerate(range(len(columns[0])) if env_ids is None else env_ids):
            self.seen.setdefault(env, []).append(tuple(part[row].tolist() for part in columns))


def clocks(lengths, mode=AutoresetMode.NEXT_STEP):
    makers = [functools.partial(Clock, length) for length in lengths]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


@each_mode
@pytest.mark.parametrize("lengths", [(1,), (3,), (2, 2), (1, 2, 5)])
def test_every_real_transition_is_stored_and_no_other(mode, lengths):
    agent, envs = Recorder(), clocks(lengths, mode)
    collector = hotloop.Collector(agent, envs)
    episodes = [episode for _ in range(24) for episode in collector.step()]

    for env, length in enumerate(lengths):
        expected = []
        for count in range(len(envs.envs[env].actions)):
            episode, time = divmod(count, length)
            over, even = time + 1 == length, episode % 2 == 0
            obs, next_obs = [length, episode, time], [length, episode, time + 1]
            expected.append((obs, [0.5, -1], time + 1, next_obs, over and even, over and not even))
        assert len(expected) >= 12
        assert agent.seen[env] == expected
        whole = (env, length * (length + 1) / 2, length)
        assert [one for one in episodes if one.env == env] == [whole] * (len(expected) // length)
    assert collector.steps == sum(map(len, agent.seen.values()))


def test_a_later_vector_environment_does_not_change_the_mode():
    agent, envs = Recorder(), clocks([2], AutoresetMode.SAME_STEP)
    clocks([2], AutoresetMode.NEXT_STEP)
    collector = hotloop.Collector(agent, envs)
    collector.step()
    collector.step()
    assert agent.seen[0][1][3] == [2, 0, 2]


def test_actions_are_rescaled_to_the_bounds():
    envs = clocks([9])
    hotloop.Collector(Recorder(), envs).step()
    assert envs.envs[0].actions[0].tolist() == [1, 10]


def test_random_actions_fill_the_bounds_and_follow_the_seed():
    def played(seed):
        envs = clocks([999])
        collector = hotloop.Collector(Recorder(), envs, seed=seed)
        for _ in range(300):
            collector.step(random=True)
        return np.array(envs.envs[0].actions)

    actions = played(1)
    assert all(action in Clock.action_space for action in actions)
    np.testing.assert_allclose([actions.min(0), actions.max(0)], [[-2, 10], [2, 11]], atol=0.1)
    assert np.array_equal(actions, played(1))
    assert not np.array_equal(actions, played(2))


def test_an_environment_of_tensors_is_given_tensors():
    class OfTensors(gymnasium.vector.VectorWrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            return torch.from_numpy(obs), info

        def step(self, actions):
            *arrays, info = self.env.step(actions.numpy())
            return *map(torch.from_numpy, arrays), info

    plain, wrapped = Recorder(), Recorder()
    for agent, envs in [(plain, clocks([2, 3])), (wrapped, OfTensors(clocks([2, 3])))]:
        collector = hotloop.Collector(agent, envs)
        for _ in range(9):
            collector.step()
    assert wrapped.seen == plain.seen


@each_mode
def test_a_real_agent_learns_from_what_is_collected(mode):
    agent = hotloop.SAC(3, 2, hidden=(8,), batch_size=8, buffer_size=64, n_steps=2)
    collector = hotloop.Collector(agent, clocks([1, 2, 5], mode), seed=0)
    for _ in range(40):
        collector.step()
    assert np.isfinite(agent.update(3)["critic_loss"]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Clock(3), "make_vec"),
        (lambda: gymnasium.make_vec("CartPole-v1"), "continuous actions"),
        (lambda: gymnasium.make_vec("Pendulum-v1"), r"hotloop.SAC\(3, 1\)"),
    ],
)
def test_unsuitable_environments_are_refused(make, message):
    with pytest.raises(hotloop.HotloopError, match=message):
        hotloop.Collector(Recorder(), make())


def test_unbounded_actions_are_refused(monkeypatch):
    monkeypatch.setattr(Clock, "action_space", Box(-np.inf, np.inf, (2,)))
    with pytest.raises(hotloop.InputError, match="finite bounds"):
        hotloop.Collector(Recorder(), clocks([2]))


def test_a_lost_last_observation_is_refused():
    class Silent(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    agent = Recorder()
    collector = hotloop.Collector(agent, Silent(clocks([1], AutoresetMode.SAME_STEP)))
    with pytest.raises(hotloop.InputError, match="final_obs"):
        collector.step()
    assert not agent.seen
