"""Data, comparisons and a mock server for the client's tests."""

import httpx
import numpy as np
import torch

import hotloop_client as remote
from hotloop_client import Retry

URL = "http://127.0.0.1:1"  # never dialled: it goes only with a mock transport
AGENT = {"obs_dim": 3, "action_dim": 1, "hidden": (16, 16), "batch_size": 8, "buffer_size": 64}
PAIRS = [0, 1, 1], [3, 4, 0], [1, 0, 1]
STEP = [[x] for x in PAIRS]

_random = np.random.default_rng(0)
OBS, NOISE = _random.normal(size=(8, 3)), _random.normal(size=(2, 8, 1))
BATCH = OBS, np.tanh(OBS[:, :1]), OBS[:, 1], OBS[::-1], OBS[:, 2] > 1
TABLES = _random.normal(size=(2, 5, 2))


def mocked(*outcomes, kind=remote.Client, url=URL):
    """A client whose attempts meet `outcomes` in turn, and the list of requests that it sends."""
    sent = []

    def answer(request):
        sent.append(request)
        if isinstance(outcome := outcomes[len(sent) - 1], Exception):
            raise outcome
        status, text = (outcome, "") if isinstance(outcome, int) else (200, outcome)
        return httpx.Response(status, text=text)

    options = {"transport": httpx.MockTransport(answer)}
    return kind(url, retry=Retry(3, first_wait=0), httpx_options=options), sent


def assert_same(actual, expected):
    """Equal in structure, type and every bit."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def use_agent(agent):
    agent.add(*BATCH)
    agent.add([1, 2, 3], [0.5], -1.0, [3, 2, 1], False, truncated=True)
    results = [agent.update(3), agent.update(0), agent.act(OBS), agent.act(OBS[0], True)]
    results += [agent.update(1, indices=[range(8)], noise=NOISE[None]), agent.grad(BATCH, NOISE)]
    agent.load_state_dict({key: x / 2 for key, x in agent.state_dict().items()})
    results += [agent.act(torch.tensor(OBS, requires_grad=True), True), agent.state_dict()]
    names = ["stored", "updates", "alpha", "obs_dim", "action_dim", "lr", "tau", "target_entropy"]
    return results + [getattr(agent, name) for name in names]
