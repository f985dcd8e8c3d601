"""The replay buffer, against a plain list of everything that was added."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import hotloop
from hotloop._sac.replay import Replay
from support.backends import on_both
from support.sac_data import ACT, BATCH, OBS, filled_agent, new_agent, transitions, whole_state

pytestmark = pytest.mark.host_independent

RING, GAMMA, N_STEPS = 23, 0.5, 3


class Step(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool
    env: int
    episode: int


def constant_critic_agent(n_steps=N_STEPS):
    """Its critic says 0 and its target says `100 + next_obs[0]`, so a loss shows its target."""
    shape = {"hidden": (), "batch_size": 1, "buffer_size": RING, "n_critics": 1, "dtype": "float64"}
    frozen = {"lr": 0, "tau": 0, "alpha": 0, "learn_alpha": False}
    agent = hotloop.SAC(1, 1, n_steps=n_steps, gamma=GAMMA, **shape, **frozen)
    weights = {"critic.qf0.0.weight": [[0, 0]], "critic.qf0.0.bias": [0]}
    weights |= {"critic_target.qf0.0.weight": [[1, 0]], "critic_target.qf0.0.bias": [100]}
    agent.load_state_dict(agent.state_dict() | weights)
    return agent


def targets(agent):
    """The Bellman target of each stored transition, oldest first, if none is negative."""
    indices = np.arange(agent.stored)[:, None]
    return np.sqrt(2 * agent.update(agent.stored, indices=indices)["critic_loss"])


def expected_target(history, start):
    first = history[start]
    episode = [s for s in history[start:] if (s.env, s.episode) == (first.env, first.episode)]
    steps = episode[:N_STEPS]
    value = 0 if steps[-1].terminated else 100 + steps[-1].next_obs[0]
    return sum(GAMMA**k * s.reward for k, s in enumerate(steps)) + GAMMA ** len(steps) * value


class Environments:
    def __init__(self, count, random):
        self.random, self.obs, self.episode = random, random.random((count, 1)), [0] * count

    def step(self, env):
        random, obs, episode = self.random, self.obs[env].copy(), self.episode[env]
        end = random.choice(["no", "terminated", "truncated", "unsaid"], p=[0.7, 0.1, 0.1, 0.1])
        self.obs[env] = next_obs = random.random(1)
        self.episode[env] += end != "no"
        if end == "unsaid":  # the other two go on from the same observation, so the flags decide
            self.obs[env] = random.random(1)
        flags = bool(end == "terminated"), bool(end == "truncated")
        return Step(obs, np.zeros(1), random.random(), next_obs, *flags, env, episode)


@pytest.mark.parametrize("seed", range(30))
@on_both
def test_n_step_returns_follow_each_episode_around_the_ring(seed):
    random, agent, history = np.random.default_rng(seed), constant_critic_agent(), []
    count = random.choice([1, 2, 5, RING - 1, RING, RING + 7])
    envs = Environments(count, random)
    for _ in range(30):
        how = random.choice(["one", "all", "some"])
        some = random.integers(count, size=random.choice([1, 2, 6, 2 * RING + 1]))
        steps = [envs.step(i) for i in {"one": [0], "all": range(count), "some": some}[how]]
        history += steps
        if how == "one":
            agent.add(*steps[0][:6])
        else:
            *fields, ids, _ = map(np.array, zip(*steps, strict=True))
            agent.add(*fields, env_ids=ids if how == "some" else None)
        kept = range(len(history))[-RING:]
        assert targets(agent) == pytest.approx([expected_target(history, i) for i in kept])


def test_time_limit_still_bootstraps():
    agent = constant_critic_agent(n_steps=1)
    agent.add([[0], [0]], [[0], [0]], [1, 1], [[4], [4]], [False, True], truncated=[True, False])
    assert targets(agent) == pytest.approx([1 + GAMMA * 104, 1])


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.from_numpy])
@on_both
def test_one_at_a_time_stores_the_same_as_a_batch(n_steps, convert):
    agent = new_agent(n_steps=n_steps)
    for step in zip(*map(convert, transitions(150).values()), strict=True):
        agent.add(*step)
    assert whole_state(agent) == whole_state(filled_agent(150, n_steps=n_steps))


@on_both
def test_indices_count_from_the_oldest_transition():
    wrapped, plain = filled_agent(100), new_agent()
    plain.add(**{name: x[-wrapped.stored :] for name, x in transitions(100).items()})
    indices = np.arange(5 * BATCH).reshape(5, BATCH)
    ours, expected = wrapped.update(5, indices=indices), plain.update(5, indices=indices)
    assert_array_equal(ours["critic_loss"], expected["critic_loss"])


@on_both
def test_the_buffer_keeps_copies():
    agent = new_agent()
    data = {name: torch.tensor(x).float() for name, x in transitions(50).items()}
    agent.add(**data)
    for tensor in data.values():
        tensor.zero_()
    assert whole_state(agent) == whole_state(filled_agent())


def test_memory_is_within_a_tenth_of_the_raw_data():
    size, envs = 200_000, 4096
    data = transitions(envs)
    tracemalloc.start()
    agent = new_agent(buffer_size=size, n_steps=3)
    for _ in range(size // envs + 2):
        agent.add(**data)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    raw = size * (4 * (2 * OBS + ACT + 1) + 1)
    assert raw < used < 1.1 * raw


@pytest.mark.parametrize("method", ["_write", "_write_one"])
@on_both
def test_an_interrupted_add_is_finished(monkeypatch, method):
    data = {name: x[0] if method == "_write_one" else x for name, x in transitions(30, 1).items()}
    agent, expected, write = (
        filled_agent(n_steps=3),
        filled_agent(n_steps=3),
        getattr(Replay, method),
    )
    expected.add(**data)
    interrupts = [KeyboardInterrupt()]

    def interrupted(replay, *arguments):
        total = replay.total
        write(replay, *arguments)
        if interrupts:
            replay.total = total
            raise interrupts.pop()

    monkeypatch.setattr(Replay, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        agent.add(**data)
    assert whole_state(agent) == whole_state(expected)
