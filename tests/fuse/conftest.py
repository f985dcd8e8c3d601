"""Runs the tests of operations, and of steps with host work, on XLA as well."""

import inspect

import pytest
import torch

from support.backends import FUSE_BACKENDS, fuse_on, is_sampled, marks_on

ALSO_ON_XLA = {
    *("test_host_calls", "test_branches", "test_loops", "test_epochs", "test_schedule"),
    *("test_counters", "test_aliases", "test_checks", "test_draws"),
    *("test_random", "test_recurrent", "test_prefixes"),
}
# Parts of the ids of tests that need more than the oldest torch has, or gets right.
NEED_A_NEWER_TORCH = (
    *("may_compute_with_its_count", "-averaged]"),  # a changing number as `value=` or `alpha=`
    *("hardswish 0", "far erfinv"),  # torch 2.5's own results are off
    *("cudas_rms_norm", "in_an_optimiser_is_named"),  # `_fused_rms_norm`, Muon
)


def pytest_runtest_setup(item):
    if torch.__version__ < "2.10" and any(x in item.name for x in NEED_A_NEWER_TORCH):
        pytest.skip("needs torch 2.10")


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
