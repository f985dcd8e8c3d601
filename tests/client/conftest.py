"""Real servers for the client's tests: a plain one, and one with the operator's own code."""

import pytest

from hotloop_client import Client
from support.remote import OWN_CODE, TOKEN, serving


@pytest.fixture(scope="package")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state")) as url:
        yield url


@pytest.fixture(scope="package")
def own_url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state"), options=OWN_CODE) as url:
        with Client(url, token=TOKEN) as client:
            for name in client.models():
                client.model(name).snapshot("first")
        yield url


@pytest.fixture
def own(own_url):
    """A client of the second server, whose models are as their factories made them."""
    with Client(own_url, token=TOKEN) as client:
        yield client
        for name in client.models():
            client.model(name).restore("first")


@pytest.fixture
def client(url):
    with Client(url, token=TOKEN) as client:
        yield client
        for name in client.models():
            client.delete(name)
