"""A request past a limit is refused, and the error names what to change."""

import pytest

from support.server import BINARY, error_of
from support.service_data import (
    AGENT,
    GRAD,
    JSON,
    WORDS,
    new_agent,
)

pytestmark = pytest.mark.host_independent


def test_limits_refuse(client):
    streamed = client.post(
        GRAD, content=iter([bytes(2**16)] * 17), headers={"Content-Type": BINARY}
    )
    assert error_of(streamed) == (413, "too_large", "body")
    assert client.post(GRAD, content=bytes(2**18 + 1), headers=JSON).status_code == 413
    assert error_of(client.post(GRAD, content="[" * 10**5, headers=JSON)) == (422, "limit", "body")
    steps = client.post(f"{new_agent(client, 'bounded')}/update", json={"steps": 10**6 + 1})
    assert error_of(steps) == (422, "limit", "steps")
    assert "\nhotloop_buffered_bytes 0\n" in client.get("/metrics").text


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        (AGENT, "hidden", [50_000, 50_000]),
        (AGENT, "hidden", [4] * 30),
        (AGENT, "actor_hidden", [50_000, 50_000]),
        (AGENT, "critic_hidden", [50_000, 50_000]),
        (AGENT, "buffer_size", 2**40),
        (AGENT | {"hidden": [256, 256]}, "batch_size", 2**20),
        (AGENT | {"hidden": [256, 256]}, "obs_dim", 2**20),
        (AGENT | {"hidden": [256, 256], "batch_size": 1024}, "action_dim", 2**16),
        (AGENT, "n_critics", 64),
        (WORDS, "vocab", 2**31 - 1),
        (WORDS | {"vocab": 10_000}, "dim", 2**16),
    ],
)
def test_an_oversized_model_is_blamed_on_the_argument_at_fault(client, model, field, value):
    reply = client.put("/v1/models/huge", json=model | {field: value})
    assert error_of(reply) == (422, "limit", field)
