"""The application's arguments, and the rules that follow from them. No Ray runs."""

import pytest

import hotloop
from hotloop.ray_serve import Limits, application, from_config
from hotloop.ray_serve._owners import owner_of, share
from hotloop.ray_serve._replica import came_by_loopback

pytestmark = pytest.mark.host_independent

# By `printf NAME | sha256sum`: the 16th hex digit is even for the first, and odd for the second.
ON_OWNER_0, ON_OWNER_1 = "a", "d"


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (("127.0.0.1", 80), True),
        (("::1", 80), True),
        (("::ffff:127.0.0.1", 80), True),
        (("192.0.2.1", 80), False),
        (("::ffff:192.0.2.1", 80), False),
        (None, False),
    ],
)
def test_only_loopback_counts_as_private(server, expected):
    assert came_by_loopback({"server": server}) is expected


def test_a_name_always_has_the_same_owner():
    assert [owner_of(name, 2) for name in (ON_OWNER_0, ON_OWNER_1)] == [0, 1]


@pytest.mark.parametrize("owners", [1, 2, 3, 7])
def test_the_owners_shares_add_up_to_the_limits(owners):
    parts = [share(Limits(max_models=10, max_total_bytes=1001), i, owners) for i in range(owners)]
    assert sum(x.max_models for x in parts) == 10
    assert sum(x.max_total_bytes for x in parts) == 1001


@pytest.mark.parametrize(("found", "message"), [("owner-1-of-3", "owners=3"), ("models", "serve")])
def test_a_folder_whose_models_would_go_missing_is_refused(tmp_path, found, message):
    (tmp_path / found).mkdir()
    with pytest.raises(hotloop.InputError, match=message):
        application(tmp_path, owners=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("replicas", 0),
        ("owners", 65),
        ("cpus", -1),
        ("token", 7),
        ("allowed_hosts", "one.example"),
        ("allow_unauthenticated", "no"),
        ("state_dir", None),
        ("replica", 2),
        ("models", ["line=own_models:Line"]),
        ("losses", "file.jl:function"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, name, value):
    with pytest.raises(hotloop.HotloopError, match=name):
        from_config({"state_dir": tmp_path, name: value})
