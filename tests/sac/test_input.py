"""Bad input to SAC is refused by name, and changes nothing."""

import numpy as np
import pytest

import hotloop
from support.sac_data import ACT, BATCH, OBS, filled_agent, new_agent, transitions, whole_state

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error")]

REFUSED = (hotloop.InputError, hotloop.InputTypeError)


@pytest.fixture
def agent():
    """An agent that the test must leave as it was."""
    agent = filled_agent(n_steps=2)
    before = whole_state(agent), agent.options
    yield agent
    assert (whole_state(agent), agent.options) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("obs_dim", 0),
        ("action_dim", 1.5),
        ("hidden", 64),
        ("hidden", (64, 0)),
        ("hidden", [8] * 1000),
        ("hidden", (2**16,) * 32),
        ("critic_hidden", "wide"),
        ("batch_size", True),
        ("buffer_size", 10**12),
        ("buffer_size", 10**30),
        ("seed", -1),
        ("activation", "swish"),
        ("n_critics", 0),
        ("target_critics", 3),
        ("actor_q", "max"),
        ("dropout", 1.0),
        ("layer_norm", "yes"),
        ("policy_delay", 0),
        ("target_update_interval", -1),
        ("n_steps", 10**6),
        ("gamma", 1.01),
        ("tau", np.nan),
        ("alpha", 0),
        ("alpha", "auto"),
        ("target_entropy", np.inf),
        ("lr", -1e-3),
        ("actor_lr", 10**400),
        ("max_grad_norm", 0),
        ("weight_decay", 1e5),
        ("dtype", "float16"),
        ("dtype", None),
        ("backend", "cuda"),
        ("device", "cuda:-1"),
        ("tf32", "yes"),
        ("threads", 0),
    ],
    ids=lambda x: str(x)[:16],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(REFUSED, match=name):
        hotloop.SAC(**{"obs_dim": 3, "action_dim": 1, name: value})


@pytest.mark.parametrize(("name", "value"), [("lr", np.nan), ("gamma", 2), ("tau", "small")])
def test_a_bad_setting_is_refused(agent, name, value):
    with pytest.raises(REFUSED, match=name):
        setattr(agent, name, value)


@pytest.mark.parametrize("single", [True, False], ids=["single", "batch"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(n, x) for n in ("obs", "action", "reward", "next_obs") for x in (np.nan, -np.inf, 1e39)],
        ("action", 1 + 1e-12),
        ("action", -2),
        ("terminated", 0.5),
        ("terminated", np.nan),
        ("truncated", 2),
        ("env_ids", -1),
        ("env_ids", 0.5),
        ("env_ids", 1e12),
    ],
)
def test_one_bad_number_keeps_every_transition_out(agent, single, name, value):
    data = transitions(30)
    data[name] = data.get(name, np.zeros(30)).astype(float)
    data[name].flat[-1] = value
    with pytest.raises(hotloop.InputError, match=f"^{name}"):
        agent.add(**{field: x[-1] if single else x for field, x in data.items()})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("obs", np.zeros((4, OBS + 1))),
        ("obs", np.zeros((0, OBS))),
        ("obs", np.zeros((1, 4, OBS))),
        ("obs", None),
        ("obs", [[0] * OBS, [0]]),
        ("obs", np.zeros((4, OBS), complex)),
        ("action", np.zeros(ACT)),
        ("reward", 1.0),
        ("reward", np.zeros((4, 2))),
        ("next_obs", np.zeros((3, OBS))),
        ("terminated", "no"),
        ("truncated", [False]),
        ("env_ids", [0, 1]),
    ],
)
def test_a_misshapen_batch_is_refused(agent, name, value):
    with pytest.raises(REFUSED, match=f"^{name}"):
        agent.add(**transitions(4) | {name: value})


def test_actions_at_the_bounds_are_stored():
    agent = new_agent()
    agent.add(np.zeros(OBS), np.array([-1.0, 1.0]), 0.0, np.zeros(OBS), False)
    agent.add([0] * OBS, [-1, 1], 0, [0] * OBS, 0)
    assert agent.stored == 2


@pytest.mark.parametrize(
    "obs", [0.0, [0] * (OBS + 1), np.zeros((0, OBS)), [np.nan] * OBS, [[1e39] * OBS], "obs"]
)
def test_act_refuses_bad_observations(agent, obs):
    with pytest.raises(REFUSED, match=r"^obs"):
        agent.act(obs)


def test_an_actor_that_overflows_gives_no_action():
    agent = new_agent()
    agent.load_state_dict({key: 1e30 * x for key, x in agent.state_dict().items()})
    with pytest.raises(hotloop.DivergenceError, match="overflowed"):
        agent.act(np.ones(OBS))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", -1),
        ("steps", 2.0),
        ("steps", 10**18),
        ("indices", np.zeros((1, BATCH), int)),
        ("indices", np.full((2, BATCH), 50)),
        ("indices", np.full((2, BATCH), -1)),
        ("indices", np.full((2, BATCH), 0.5)),
        ("noise", np.zeros((2, BATCH, ACT))),
        ("noise", np.full((2, 2, BATCH, ACT), np.inf)),
    ],
)
def test_update_refuses_bad_arguments(agent, name, value):
    with pytest.raises(REFUSED, match=f"^{name}"):
        agent.update(**{"steps": 2, name: value})


def test_update_needs_a_transition():
    with pytest.raises(hotloop.InputError, match="empty"):
        new_agent().update(1)


@pytest.mark.parametrize("batch", [None, (1, 2), {"obs": np.zeros((4, OBS))}])
def test_grad_names_the_fields_of_a_batch(agent, batch):
    with pytest.raises(REFUSED, match="obs, action, reward, next_obs, terminated"):
        agent.grad(batch, np.zeros((2, 4, ACT)))


def test_grad_refuses_noise_for_another_batch(agent):
    with pytest.raises(hotloop.InputError, match=r"^noise"):
        agent.grad(transitions(4), np.zeros((2, 5, ACT)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("critic.qf1.4.bias", None),
        ("critic.qf2.4.bias", [0.0]),
        ("critic.qf1.4.bias", [0.0, 0.0]),
        ("log_ent_coef", [np.nan]),
    ],
)
def test_a_bad_state_dict_loads_no_weight(agent, key, value):
    state = new_agent(seed=1).state_dict() | {key: value}
    with pytest.raises(hotloop.InputError, match=key):
        agent.load_state_dict({key: x for key, x in state.items() if x is not None})


@pytest.mark.parametrize("name", ["batch_size", "policy_delay", "obs_dim", "learning_rate"])
def test_assigning_a_fixed_option_is_refused(name):
    with pytest.raises(hotloop.InputError, match=name):
        setattr(hotloop.SAC(3, 1, (4,), buffer_size=10), name, 2)


def test_assigned_alpha_is_the_next_updates():
    agent = hotloop.SAC(1, 1, (4,), batch_size=2, buffer_size=10, seed=None)
    agent.add([0.0], [0.5], 1.0, [1.0], False)
    agent.alpha = 0.2
    assert agent.update(1)["alpha"][0] == pytest.approx(0.2)
