"""Runs the tests of operations, and of steps with host work, on XLA as well."""

import inspect

import pytest

from support.backends import FUSE_BACKENDS, fuse_on, is_sampled, marks_on

ALSO_ON_XLA = {
    *("test_host_calls", "test_branches", "test_loops", "test_epochs", "test_schedule"),
    *("test_counters", "test_aliases", "test_checks", "test_draws"),
    *("test_random", "test_recurrent", "test_prefixes"),
}


@pytest.fixture(autouse=True)
def fuse_backend(request, monkeypatch):
    fuse_on(where := getattr(request, "param", "native"), monkeypatch)
    return where


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__
    profiles = ".profile(" in inspect.getsource(metafunc.function)  # which only the engine does
    if metafunc.definition.path.stem in ALSO_ON_XLA and not profiles:
        cases = [
            pytest.param(x, marks=marks_on(x, is_sampled(f"{name} {x}", 40))) for x in FUSE_BACKENDS
        ]
        metafunc.parametrize("fuse_backend", cases, indirect=True)
