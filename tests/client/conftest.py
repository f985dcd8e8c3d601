"""One real server for the client's tests."""

import pytest

from hotloop_client import Client
from support.remote import TOKEN, serving


@pytest.fixture(scope="package")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state")) as url:
        yield url


@pytest.fixture
def client(url):
    with Client(url, token=TOKEN) as client:
        yield client
        for name in client.models():
            client.delete(name)
