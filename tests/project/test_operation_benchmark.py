"""The benchmark of single operations covers the engine's table."""

import pytest
from benchmarks import _operation_cases as cases

from hotloop import _bridge

pytestmark = pytest.mark.host_independent


def test_every_operation_has_a_case_or_a_reason_for_none():
    operations = _bridge.operations()
    assert cases.without_cases(operations) == []
    assert set(cases.TWINS).union(*cases.NO_TWIN.values()) <= set(operations)


def test_every_case_runs_in_torch():
    makers = cases.inputs(1024)
    for case in (case for group in cases.TWINS.values() for case in group):
        function, names = cases.function_of(case)
        function(*(makers[name]() for name in names))
