"""Indices that differ from step to step give eager's result, and compile once."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hotloop
from support.fusing import Twins, assert_same, batches, refused

pytestmark = pytest.mark.host_independent
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))

# Each may read `s.table` (12 × 3), `x` (3) and `i`, and adds what it reads to `seen`.
STEADY = [
    "s.table[i] = x",
    "s.table[i, :] = x",
    "s.table[i, 0] = 1.0",
    "s.table[i, 1:] = x[:2]",
    "s.table[i].copy_(x)",
    "s.table[i] += x",
    "s.table[i][2].mul_(3)",
    "s.table[i - 9] = s.table[i + 1]",
    "s.table[i : i + 2] = x",
    "s.table[i : i + 2, :].copy_(x)",
    "s.table[i : i + 3][i % 2].zero_()",
    "s.table[:, i % 3] = x[0]",
    "s.table[..., i % 3] = s.table[:, 0] * 2",
    "s.table[i, i % 3] = x[1]",
    "s.table[:, i % 3] += x.sum()",
    "s.table[:, i % 3].mul_(2).add_(1)",
    "seen.append(s.table[i, [0, 2]])",
    "seen.append(s.table[i] * x)",
    "seen.append(s.table[-1 - i, None, ...] + 0)",
    "seen.append(s.table[i : i + 3].sum(0))",
    "seen.append(s.table[None, ..., i % 3].clone())",
    "seen.append(s.table[torch.tensor([3, 1]), i % 3])",
    "seen.append(s.table[i, torch.tensor([2, 0])])",
]
# These hold a view across other lines, or write through one that has gaps.
DELICATE = [
    "row = s.table[i]",
    "row = s.table[i : i + 2][1]",
    "row.add_(x)",
    "seen.append(row * 1)",
    "seen.append(row)",
    "s.table.mul_(0.5)",
    "s.table[:, i % 3].reshape(-1, 2).T.flatten().add_(1)",
    "s.table[:, i % 3].contiguous().add_(1)",
]


def running(*lines):
    body = "\n    ".join(["seen, row = [], s.table[0]", *lines, "return seen"])

    def make():
        s = SimpleNamespace(table=torch.randn(12, 3))
        scope = {"s": s, "torch": torch}
        exec(compile(f"def step(x, i):\n    {body}", "step.py", "exec"), scope)
        s.step = scope["step"]
        return s

    return make


@pytest.mark.parametrize("line", STEADY)
def test_a_changing_number_is_an_input(line):
    twins = Twins(running(line))
    for i in range(4):
        twins(X[i], i)
    recordings = twins.fused.recordings
    for i in (8, 4, 7):
        twins(X[i], i)
    assert twins.fused.recordings == recordings


@pytest.mark.parametrize("line", STEADY)
def test_a_tensor_of_no_dimensions_is_an_index(line):
    twins = Twins(running(line))
    twins.run(X[:6], torch.tensor([0, 5, 8, 3, 3, 1]))
    assert twins.fused.recordings == 1


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEADY) | st.sampled_from(DELICATE), min_size=2, max_size=5))
def test_any_mix_of_reads_and_writes_gives_eagers_result(lines):
    twins = Twins(running(*lines))
    for i in (0, 1, 2, 0, 7):
        twins(X[i], i)


@pytest.mark.parametrize(
    "line",
    [
        "h[i] = h[i] + x",
        "h[i, 1:] = s.table[0, :2] * x[0]",
        "h[:, i % 3] = x[0]",
        "h[:, i % 3] = h[:, i % 3] * x[0]",
        "h[..., i % 3] = h[:, (i + 1) % 3].exp()",
        "h[i, i % 3] = h.sum()",
        "h[i : i + 2, 0] = s.table[3, 1:]",
        "h = torch.zeros(12, 3); h[2:5, i % 3] = s.table[0] * x",
    ],
)
def test_gradients_pass_through_an_assignment(line):
    def make():
        last = "seen += torch.autograd.grad(h.sin().sum(), s.table)"
        s = running("h = s.table * 2", line, last)()
        s.table.requires_grad_()
        return s

    twins = Twins(make)
    twins.run(X[:6], torch.tensor([0, 5, 8, 3, 3, 1]))
    assert twins.fused.recordings == 1


@pytest.mark.parametrize("line", ["s.table[i : i + 2] = x", "seen.append(s.table[i : i + 2] * x)"])
def test_a_slice_may_count_from_the_end_while_it_keeps_its_length(line):
    twins = Twins(running(line))
    twins.run(X[:4], torch.tensor([-3, 10, -12, 0]))
    for start in (-13, -2, -1):
        with pytest.raises(hotloop.InputError, match="no longer has 2 of the 12 rows"):
            twins.fused(X[0], torch.tensor(start))
    assert_same(twins.ours.table, twins.eager.table)


def test_a_row_may_not_be_used_after_its_table_is_written():
    s = SimpleNamespace(table=torch.randn(12, 3))

    def step(i):
        row = s.table[i]
        s.table.mul_(2)
        return row + 1  # here

    refused(step, s, torch.tensor(2), match="clone")


@pytest.mark.parametrize("line", ["s.table[i] = x", "s.table[i].copy_(x)", "s.table[i:i + 2] = x"])
def test_an_index_out_of_range_stores_nothing(line):
    twins = Twins(running(line))
    twins(X[0], torch.tensor(1))
    with pytest.raises(hotloop.InputError, match="changed nothing"):
        twins.fused(X[1], torch.tensor(12))
    assert_same(twins.ours.table, twins.eager.table)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_queue_of_keys_and_a_learned_row_for_each_task(backend):
    def make():
        s = SimpleNamespace(tasks=nn.Parameter(torch.randn(4, 3)), queue=torch.randn(3, 6))
        s.pointer, s.optimizer = torch.zeros(1, dtype=torch.long), torch.optim.Adam([s.tasks], 0.1)

        def step(keys, task):
            loss = ((keys * s.tasks[task]) @ s.queue.clone()).logsumexp(1).mean()
            s.optimizer.zero_grad()
            loss.backward()
            s.optimizer.step()
            at = int(s.pointer)
            s.queue[:, at : at + len(keys)] = keys.T
            s.pointer[0] = (at + len(keys)) % 6
            return loss

        s.step = step
        return s

    keys = torch.stack([X[:8], X[4:]], 1)
    Twins(make, backend=backend).exercise(keys, torch.tensor([0, 3, 1, 1, -1, 2, 0, 3]))


def test_a_moving_write_position_is_an_input():
    def make():
        s = SimpleNamespace(rows=torch.zeros(12, 4), marks=torch.zeros(12).long())

        def step(x, at):
            s.rows[at : at + 2] = x[:2]
            s.rows[at - 5] = x[2].double()
            s.marks[at] = at * 1.5
            return s.rows.sum() * torch.tensor(at / 2)

        s.step = step
        return s

    twins, (xs, _) = Twins(make), batches(8)
    for at in range(4):
        twins(xs[at], at)
    recordings = twins.fused.recordings
    for at in range(4, 11):
        twins(xs[at % 8], at)
    assert twins.fused.recordings == recordings
    with pytest.raises(hotloop.InputError):
        twins.fused(xs[0], 12)
    twins.compare()
