"""A step that touches a few rows of a buffer gives eager's result, and never copies the buffer."""

import re
from types import SimpleNamespace

import pytest
import torch

import hotloop
from support.fusing import Twins, assert_same

pytestmark = pytest.mark.host_independent

# `i` is one row of `b`, and `j` several. `cube` is `b` with its rows as 3 × 4 matrices.
STEPS = {
    "fields": "b[i, :3] = x[:3]; b[i, 3:] = x[3:]; seen = b[j].sum(0)",
    "column": "b[j, 11] = b[j, 0] + 1; b[j[:2], 2:5] += x[:3]; seen = b[j, 11] + b[j, 3]",
    "before": "old = b[j]; b[i] = x; b[7, 1:3] = x[:2]; seen = old.sum(0) + b[i] + b[7]",
    "cube": "cube[j, :, 1] = x[:3]; cube[i, 1, 2:] = x[:2]; seen = cube[j, 1:].sum(0)",
    "sideways": "b.T[:, j] = x[:, None]; b[:, 5].index_add_(0, j % 9, x[:4]); seen = b.T[2:9, j]",
    "chased": "b[j, 0] = x[:4]; k = (b[j, 0] > 0).long(); b[k, 1] = 2.0; seen = b[k] + b[j]",
}


def stepping(lines, rows):
    def make():
        s = SimpleNamespace(b=torch.randn(rows, 12))
        scope = {"b": s.b, "cube": s.b.view(rows, 3, 4)}
        check = "assert seen.isfinite().all()"
        exec(f"def step(i, j, x):\n    {lines}\n    {check}\n    return seen", scope)
        s.step = scope["step"]
        return s

    return Twins(make)


@pytest.mark.parametrize("name", STEPS)
def test_a_few_rows_cost_no_pass_over_the_buffer(name):
    twins, rows = stepping(STEPS[name], 40_000), torch.tensor([7, -1, 0, 300])
    for i in rows[:3]:
        twins(i, rows, torch.randn(12))
    kernels = twins.fused.profile(rows[0], rows, torch.randn(12)).operations
    sizes = [int(n) for kernel in kernels for n in re.findall(r"\d+", kernel.detail)]
    assert 0 < max(sizes) < 1000, kernels
    before = twins.ours.b.clone()
    with pytest.raises(hotloop.InputError, match="assertion"):
        twins.fused(rows[0], rows, torch.full((12,), torch.inf))
    assert_same(twins.ours.b, before)
