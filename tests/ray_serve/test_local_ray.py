"""`local_ray` stays on this machine, and runs plain tasks too."""

import ipaddress

import pytest

pytestmark = [pytest.mark.host_independent, pytest.mark.slow]


@pytest.mark.long
def test_the_sweep_depends_on_the_seed_and_not_on_the_worker(cluster):
    first, other, again = cluster.ask("sweep", [0, 1, 0], 400)
    assert first == again != other


def test_a_local_ray_stays_on_loopback(cluster):
    addresses = cluster.ask("addresses")
    assert addresses
    assert all(ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback for x in addresses)
    programs = cluster.ask("programs")
    assert any("gcs_server" in x for x in programs)
    assert not any("dashboard/dashboard.py" in x for x in programs)
