"""`x[:n]` and `randperm(n)`, for an `n` that changes, give eager's results from few programs."""

import math
from types import SimpleNamespace

import pytest
import torch

import hotloop
from support.fusing import Twins

pytestmark = pytest.mark.host_independent


def buffer(use):
    """Rows past the 40th would spoil any result that they reached."""

    def make():
        s = SimpleNamespace(p=torch.rand(5000) + 0.1, rows=torch.randn(5000, 3), kept=None)
        s.p[40:4000], s.rows[40:4000] = 1e6, math.inf
        s.step = lambda n: use(s, n)
        return s

    return Twins(make)


def padded_uses(s, n):
    p = s.p[:n] ** 0.6
    chances, ends = p / p.sum(), p.cumsum(0)
    return (
        (chances[torch.tensor([0, -1, 5])], chances[:4] * n, chances.max(), (1 - p).min()),
        (ends[-1] * 1, torch.searchsorted(ends, torch.tensor([2.0, 1e30]))),
        (s.rows[:n].mean(0), s.rows[:n, 1].mean(), (s.rows[:n] - s.rows[0]).abs().mean()),
        ((p > 0.7).sum(), (p * s.rows[:n, 0]).amax(), torch.zeros(1, dtype=p.dtype)),
    )


def test_a_growing_prefix_compiles_once_for_each_capacity():
    twins = buffer(padded_uses)
    for n in (8, 9, 10):
        twins(n)
    before = twins.fused.compilations
    for n in (11, 40, 7, 23):
        twins(n)
    assert twins.fused.compilations == before
    twins.both(lambda s: s.rows.normal_())
    for n in (4096, 4097, 4500, 4999, 5000, 6000):
        twins(n)
    assert twins.fused.compilations <= before + 2


def stored(s, n):
    s.kept = s.p[:n] * 2


OTHER_USES = {
    "returned": lambda s, n: s.p[:n] + 1,
    "stored": stored,
    "measured": lambda s, n: s.p[0] * len(s.p[:n]),
    "in a list": lambda s, n: torch.cat([s.p[:n], s.p[:2]]).sum(),
    "written": lambda s, n: s.p[:n].mul_(2).sum(),
    "too short": lambda s, n: s.p[:n][:7] * 1,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_sees_the_exact_length(name):
    twins = buffer(OTHER_USES[name])
    for n in (8, 9, 10, 5):
        twins(n)


def test_an_index_into_the_padding_is_out_of_range():
    p = torch.arange(50.0)
    fused = hotloop.fuse(lambda n, ids: p[:n][ids])
    assert [fused(n, torch.tensor([5])).item() for n in (8, 9, 10)] == [5, 5, 5]
    with pytest.raises(hotloop.InputError, match="out of range"):
        fused(5, torch.tensor([5]))


def test_draws_from_a_prefix_are_uniform_over_it():
    weights = torch.ones(100)

    @hotloop.fuse
    def draw(n):
        return (
            torch.randperm(n)[:4],
            torch.multinomial(weights[:n], 4),
            torch.multinomial(weights[:n], 4, replacement=True),
        )

    torch.manual_seed(0)
    for n in (5, 6, 7):
        draw(n)
    before = draw.recordings
    for n in (4, 10):
        samples = draw.run(n, steps=500)
        for sample in samples:
            counts, expected = sample.flatten().bincount(), 2000 / n
            assert len(counts) == n
            assert (counts - expected).abs().max() < 4.5 * math.sqrt(expected)
        assert all((x.sort().values.diff() > 0).all() for x in samples[:2])
    assert draw.recordings <= before + 1  # for `run`
    for n in range(20, 30):
        draw(n)
    assert draw.recordings <= before + 1
