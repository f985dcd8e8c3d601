"""The plain server keeps the promises that it shares with Ray."""

import pytest

from support.service_promises import SharedPromises

pytestmark = pytest.mark.host_independent


@pytest.fixture
def http(client):
    return client


class TestPlainServer(SharedPromises):
    pass
