"""An agent's state: the same bits however it is run, copied, saved or stopped."""

import copy
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import hotloop
from hotloop import _checkpoint
from support.backends import on_both
from support.sac_data import (
    ACT,
    BATCH,
    BUSY,
    OBS,
    filled_agent,
    new_agent,
    transitions,
    whole_state,
)

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("options", [{}, BUSY], ids=["defaults", "busy"])
@pytest.mark.parametrize("parts", [(1, 9, 20), (256, 0, 257, 1)])
@on_both
def test_splitting_a_run_changes_no_bit(options, parts):
    whole, split = filled_agent(**options), filled_agent(**options)
    expected, pieces = whole.update(sum(parts)), [split.update(steps) for steps in parts]
    for name, values in expected.items():
        assert_array_equal(np.concatenate([piece[name] for piece in pieces]), values)
    assert whole_state(split) == whole_state(whole)
    assert split.updates == sum(parts)


@pytest.mark.parametrize("options", [{}, BUSY], ids=["defaults", "busy"])
def test_the_thread_count_changes_no_bit(options):
    states = []
    for threads in (1, 2, 3):
        agent = filled_agent(hidden=(128, 128), batch_size=128, threads=threads, **options)
        agent.update(10)
        states.append((agent.act(transitions(500)["obs"]).tobytes(), whole_state(agent)))
    assert states[0] == states[1] == states[2]


@on_both
def test_seeds_differ_in_weights_batches_and_actions():
    first, second = filled_agent(seed=0), filled_agent(seed=1)
    assert (first.state_dict()["actor.mu.bias"] != second.state_dict()["actor.mu.bias"]).all()
    second.load_state_dict(first.state_dict())
    assert (first.act(np.ones(OBS)) != second.act(np.ones(OBS))).all()
    assert first.update(1)["critic_loss"] != second.update(1)["critic_loss"]


@on_both
def test_acting_never_changes_updates():
    quiet, acting = filled_agent(), filled_agent()
    for _ in range(5):
        acting.act(np.ones(OBS))
        assert quiet.update(1) == acting.update(1)


def test_grad_and_state_dict_change_nothing():
    agent = filled_agent(**BUSY)
    before = whole_state(agent)
    agent.grad(tuple(transitions(9).values()), np.ones((2, 9, ACT)))
    for array in agent.state_dict().values():
        array.fill(0)
    for parameter in agent.to_torch().parameters():
        parameter.detach().zero_()
    assert whole_state(agent) == before


@on_both
def test_later_calls_leave_earlier_results_alone():
    agent = filled_agent()
    results = [agent.act(np.ones(OBS)), agent.update(1)["critic_loss"]]
    expected = copy.deepcopy(results)
    agent.act(np.ones(OBS)), agent.update(1)
    assert all(map(np.array_equal, results, expected))


@on_both
def test_results_come_in_the_callers_kind():
    agent, data = filled_agent(), {name: torch.tensor(x) for name, x in transitions(4).items()}
    losses, grads = agent.grad(data, torch.ones(2, 4, ACT))
    metrics = agent.update(1, indices=torch.zeros(1, BATCH, dtype=torch.int32))
    results = [agent.act(data["obs"]), *losses.values(), *grads.values(), *metrics.values()]
    assert {type(x) for x in results} == {torch.Tensor}
    assert {type(x) for x in [agent.act([0] * OBS), *agent.update(1).values()]} == {np.ndarray}


def reloaded(agent, folder):
    agent.save(folder / "agent.safetensors")
    return hotloop.SAC.load(folder / "agent.safetensors")


COPIERS = {
    "file": reloaded,
    "pickle": lambda agent, _: pickle.loads(pickle.dumps(agent)),
    "deepcopy": lambda agent, _: copy.deepcopy(agent),
}


@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.parametrize("count", [40, 100], ids=["filling", "wrapped"])
@on_both
def test_a_copy_continues_bit_for_bit(how, count, tmp_path):
    steps = list(zip(*transitions(count + 30).values(), strict=True))
    agent = new_agent(seed=3, **BUSY)
    for step in steps[:count]:
        agent.add(*step)
    agent.update(7), agent.act(np.ones(OBS))
    agent.actor_lr, agent.gamma = 1e-3, 0.9

    def go_on(agent):
        seen = []
        for step in steps[count:]:
            agent.add(*step)
            seen += [agent.act(step[0]), *agent.update(1).values()]
        return np.concatenate(seen).tobytes(), whole_state(agent)

    other = COPIERS[how](agent, tmp_path)
    assert go_on(agent) == go_on(other)


@on_both
def test_a_checkpoint_can_leave_out_the_buffer(tmp_path):
    agent = filled_agent()
    agent.update(3)
    agent.save(tmp_path / "light", buffer=False)
    light = hotloop.SAC.load(tmp_path / "light")
    assert (light.stored, light.updates) == (0, 3)
    light.add(**transitions(50))
    assert whole_state(light) == whole_state(agent)


def test_options_make_an_agent_like_this_one():
    agent = new_agent(seed=5, **BUSY)
    assert whole_state(hotloop.SAC(**agent.options)) == whole_state(agent)


def test_a_checkpoint_of_the_first_format_still_opens_and_trains():
    path = DATA / "sac-v1.safetensors"
    agent, saved = hotloop.SAC.load(path), load_file(path)
    assert (agent.stored, agent.updates, agent.options["n_steps"]) == (16, 5, 2)
    for key, weights in agent.state_dict().items():
        assert_array_equal(weights, saved[f"params.{key}"])
    # As the release that wrote the file went on.
    assert_allclose(agent.act(np.ones(OBS)), [-0.73548722, -0.81798363], rtol=1e-5)
    assert_allclose(agent.update(3)["critic_loss"], [2.5467882, 3.3662333, 1.5167536], rtol=1e-5)


def with_last_link(rows, link):
    rows[-1, -1] = link
    return rows


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("params.actor.mu.bias", lambda x: x * np.nan),
        ("params.actor.mu.bias", lambda x: x[:1]),
        ("adam.m.log_ent_coef", lambda x: None),
        ("adam.v.log_ent_coef", lambda x: x - 1),
        ("replay.total", lambda x: -x),
        ("replay.rows", lambda x: x[1:]),
        ("replay.rows", lambda x: with_last_link(x, 1)),
        ("replay.rows", lambda x: with_last_link(x, -2)),
        ("replay.open_ends", lambda x: x + 1000),
        ("n_critics", lambda x: 0),
        ("novelty", lambda x: 1),
    ],
)
def test_a_checkpoint_that_contradicts_itself_is_refused(name, change, tmp_path):
    filled_agent(n_steps=2).save(tmp_path / "agent")
    options, arrays = _checkpoint.read(tmp_path / "agent", "SAC")
    part = arrays if name in arrays else options
    if (changed := change(part.pop(name, None))) is not None:
        part[name] = changed
    _checkpoint.write(tmp_path / "agent", "SAC", options, arrays)
    with pytest.raises(hotloop.CheckpointError, match=name):
        hotloop.SAC.load(tmp_path / "agent")


def test_cut_and_foreign_files_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes((DATA / "sac-v1.safetensors").read_bytes()[:-9])
    hotloop.Embedding(4, 2).save(tmp_path / "embedding")
    for name in ("cut", "embedding"):
        with pytest.raises(hotloop.CheckpointError, match=name):
            hotloop.SAC.load(tmp_path / name)


@on_both
def test_divergence_names_the_step_and_keeps_the_steps_before():
    agent, expected = filled_agent(), filled_agent()
    for each in (agent, expected):
        each.add(np.zeros(OBS), np.zeros(ACT), 1e30, np.zeros(OBS), False)
    indices = np.zeros((6, BATCH), int)
    indices[4, 0] = 50
    with pytest.raises(hotloop.DivergenceError, match=r"step 4 .* the critic loss is not finite"):
        agent.update(6, indices=indices)
    expected.update(4, indices=indices[:4])
    assert whole_state(agent) == whole_state(expected)


@pytest.mark.parametrize("rate", ["lr", "actor_lr", "critic_lr", "alpha_lr"])
@on_both
def test_a_huge_learning_rate_leaves_finite_weights(rate):
    agent = filled_agent(target_entropy=100, **{rate: 1e30})
    with pytest.raises(hotloop.DivergenceError):
        agent.update(100)
    assert all(np.isfinite(x).all() for x in agent.__getstate__()["arrays"].values())


@on_both
def test_ctrl_c_stops_between_two_updates():
    agent, expected = filled_agent(), filled_agent()
    agent.update(1)

    def interrupt():
        while agent.updates == 1:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            agent.update(10**7)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert agent.updates < 10**7
    expected.update(agent.updates)
    assert whole_state(agent) == whole_state(expected)


@on_both
def test_threads_that_share_an_agent_take_turns():
    agent, expected = filled_agent(), filled_agent()

    def work(agent):
        for _ in range(50):
            agent.update(2), agent.act(np.ones(OBS))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [agent] * 4))
    for _ in range(4):
        work(expected)
    assert whole_state(agent) == whole_state(expected)
