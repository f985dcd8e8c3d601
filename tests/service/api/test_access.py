"""Who may use the service, and which names a model may have."""

import pytest

from support.processes import finish, started
from support.server import SERVE, error_of, serving
from support.service_data import (
    GRAD,
    PAIRS,
    WORDS,
    listed,
)

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize("name", ["%2e%2e", ".hidden", "a%00", "a%0A", "a%5Cb", "x" * 65])
def test_a_name_cannot_be_a_path(client, name):
    assert error_of(client.put(f"/v1/models/{name}", json=WORDS)) == (422, "invalid", "name")


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "rebound.example:8000", 403),
        ("Origin", "http://other.example", 403),
        ("Origin", "null", 403),
        ("Content-Type", "text/plain", 415),
        ("Content-Type", "application/x-www-form-urlencoded", 415),
        ("Accept", "text/html", 406),
    ],
)
def test_a_web_page_cannot_drive_it(client, header, value, status):
    reply = client.post(GRAD, json=listed(PAIRS), headers={header: value})
    assert error_of(reply)[::2] == (status, header)


def test_a_network_address_needs_a_token():
    with started(*SERVE, "--host", "0.0.0.0", HOTLOOP_TOKEN=None) as process:
        assert "HOTLOOP_TOKEN" in finish(process, 1).stderr


def test_a_token_is_required_once_set_and_models_are_counted():
    with serving("--max-models", 1, HOTLOOP_TOKEN="secret") as (_, client):
        assert client.get("/healthz").is_success
        for headers in {}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}:
            assert client.get("/v1/models", headers=headers).status_code == 401
        client.headers.update({"Authorization": "Bearer secret", "Host": "any.example"})
        assert client.put("/v1/models/a", json=WORDS).status_code == 201
        assert error_of(client.put("/v1/models/b", json=WORDS)) == (422, "limit", "name")
