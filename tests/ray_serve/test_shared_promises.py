"""Behind Serve's proxy, the service keeps the promises of the plain server."""

import pytest

import hotloop_client
from hotloop_client import Client
from support.service_promises import SharedPromises

pytestmark = [pytest.mark.host_independent, pytest.mark.slow]


def test_the_token_and_the_limits_still_hold(cluster):
    with Client(cluster.url, token="wrong") as stranger:
        for attempt in (stranger.models, lambda: stranger.create_embedding("x", 5, 2)):
            with pytest.raises(hotloop_client.AuthenticationError):
                attempt()
    model = cluster.client.create_embedding("limited", 5, 2)
    with pytest.raises(hotloop_client.LimitError, match="max_model_bytes"):
        cluster.client.create_embedding("huge", 10**7, 1000)
    with pytest.raises(hotloop_client.InputError, match="center_ids"):
        model.train([[5]], [[0]], [[1]])
    assert model.steps == 0
    path, headers = "/v1/models/limited/train", {"Content-Type": "application/json"}
    streamed = cluster.http.post(path, content=iter([b" " * 2**17] * 3), headers=headers)
    assert streamed.status_code == 413
    assert cluster.http.post(path, data={"a": "form"}).status_code == 415
    assert cluster.http.get("/docs").status_code == 200
    cluster.client.delete("limited")
    with pytest.raises(hotloop_client.NotFoundError):
        model.describe()


@pytest.fixture
def http(cluster):
    return cluster.http


class TestOnRay(SharedPromises):
    pass
