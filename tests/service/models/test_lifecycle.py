"""Creating, describing and deleting models."""

import pytest

from support.server import error_of
from support.service_data import (
    AGENT,
    PATH,
    WORDS,
)

pytestmark = pytest.mark.host_independent


def test_a_model_is_created_once_and_can_be_deleted(client):
    path = "/v1/models/life"
    assert [client.put(path, json=WORDS).status_code for _ in range(2)] == [201, 200]
    assert error_of(client.put(path, json=WORDS | {"dim": 3})) == (409, "exists", "name")
    assert error_of(client.post(f"{path}/update", json={})) == (409, "wrong_kind", "name")
    before, half_bad = client.get(f"{path}/state").json(), {"center": [[1, 1]] * 2, "context": [1]}
    assert error_of(client.put(f"{path}/state", json=half_bad)) == (422, "invalid", "context")
    assert client.get(f"{path}/state").json() == before
    assert "life" in client.get("/v1/models").json()["models"]
    assert client.delete(path).status_code == 204
    assert error_of(client.get(path)) == (404, "not_found", "name")


def test_a_model_matches_its_own_options_and_a_conflict_names_the_difference(client):
    options = client.put(PATH, json=AGENT).json()["options"]
    assert client.put(PATH, json={"kind": "sac", **options}).status_code == 200
    other = client.put(PATH, json={"kind": "sac", **options, "tau": 0.5})
    assert other.status_code == 409
    assert "another tau." in other.json()["error"]["message"]
    for change in ({"lr": 0.1}, {"weight_decay": 0.1}, {"seed": 99}):
        assert client.put(PATH, json=AGENT | change).status_code == 409
