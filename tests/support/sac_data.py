"""Small agents and random experience for the SAC tests."""

import numpy as np

import hotloop

OBS, ACT, BATCH, CAPACITY = 5, 2, 12, 64
BUSY = {
    "n_critics": 3,
    "target_critics": 2,
    "dropout": 0.1,
    "layer_norm": True,
    "policy_delay": 4,
    "target_update_interval": 3,
    "n_steps": 3,
}


def new_agent(**options):
    defaults = {"hidden": (16, 9), "batch_size": BATCH, "buffer_size": CAPACITY}
    return hotloop.SAC(OBS, ACT, **defaults | options)


def transitions(count, seed=0):
    """Consecutive steps of one environment, in which about one in five terminates."""
    random = np.random.default_rng(seed)
    states = random.normal(size=(count + 1, OBS))
    return {
        "obs": states[:-1].copy(),
        "action": random.uniform(-1, 1, (count, ACT)),
        "reward": random.normal(size=count),
        "next_obs": states[1:].copy(),
        "terminated": random.random(count) < 0.2,
    }


def filled_agent(count=50, **options):
    agent = new_agent(**options)
    agent.add(**transitions(count), env_ids=np.zeros(count, int))
    return agent


def whole_state(agent):
    """Every bit that an agent keeps."""
    return {name: x.tobytes() for name, x in agent.__getstate__()["arrays"].items()}
