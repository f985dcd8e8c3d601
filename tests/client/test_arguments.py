"""Arguments reach the server as they were given, or are refused with their name."""

import numpy as np
import pytest

import hotloop_client
import hotloop_client as remote
from client.helpers import (
    AGENT,
    STEP,
    URL,
    mocked,
)
from hotloop_client import Client

pytestmark = pytest.mark.host_independent


def test_a_prefix_in_the_url_is_kept():
    client, sent = mocked(204, url=f"{URL}/behind/proxy/")
    client.delete("007")
    assert sent[0].url.path == "/behind/proxy/v1/models/007"


@pytest.mark.parametrize("name", ["", ".", "..", "a/state", "a?b", "a#b", "%61", "a\n", "é", 7])
def test_a_name_that_could_reach_another_route_is_never_sent(name):
    client, sent = mocked()
    with pytest.raises((remote.InputError, remote.InputTypeError), match="name is"):
        client.delete(name)
    assert not sent


@pytest.mark.parametrize("bad", ["text", [[1], [1, 2]], [1j], [None], np.ma.masked_array([1])])
def test_what_is_no_array_is_named(bad):
    with pytest.raises((remote.InputError, remote.InputTypeError), match="labels"):
        mocked()[0].embedding_grad([[0.0]], [[0.0]], [0], [0], bad)


@pytest.mark.parametrize("bad", [{"url": "localhost:80"}, {"timeout": 0}, {"token": "a\nb"}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(remote.InputError, match=next(iter(bad))):
        remote.Client(**{"url": URL} | bad)


@pytest.mark.parametrize("name", ["007", "1e3", "true", "a.b-c_d", "state", "x" * 64])
def test_a_name_stays_text(client, name):
    assert client.create_embedding(name, 5, 2).name == name
    assert client.models() == [name]


def test_a_change_that_would_stay_on_this_side_is_refused(client):
    tables, agent = client.create_embedding("t", 5, 2), client.create_sac("a", **AGENT)
    with pytest.raises(ValueError, match="read-only"):
        tables.center[0] = 1
    for model, name in [(tables, "lr"), (tables, "center"), (agent, "gamma"), (agent, "gama")]:
        with pytest.raises(AttributeError):
            setattr(model, name, 0.5)


def test_the_servers_refusals_become_exceptions(url, client):
    model = client.create_embedding("tables", 5, 2)
    with pytest.raises(ValueError, match=r"context_ids\[0, 0\] is 9") as caught:
        model.train([[0]], [[9]], [[1]])
    error = caught.value
    assert (error.status, error.code, error.field) == (422, "invalid", "context_ids")
    with pytest.raises(hotloop_client.LimitError, match="max_model_bytes"):
        client.create_embedding("huge", 10**7, 1000)
    with pytest.raises(hotloop_client.ConflictError):
        client.create_embedding("tables", 6, 2)
    with pytest.raises(hotloop_client.ConflictError):
        client.sac("tables")
    with pytest.raises(hotloop_client.NotFoundError):
        client.delete("nobody")
    model.load_state_dict(dict.fromkeys(("center", "context"), np.full((5, 2), 1e30)))
    with pytest.raises(hotloop_client.DivergenceError):
        model.train(*STEP)
    with Client(url, token="wrong") as stranger, pytest.raises(hotloop_client.AuthenticationError):
        stranger.models()
