import pytest

from support.server import serving
from support.service_promises import LIMITS


@pytest.fixture(scope="package")
def client():
    """One server for every test that needs no options or restarts of its own."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
    with serving(*options, "--max-queue", 8) as (_, client):
        yield client
