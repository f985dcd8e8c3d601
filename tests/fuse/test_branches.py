"""Branches on a tensor's value, against eager torch."""

import pytest
import torch

import hotloop
from support.fusing import batches, calls_and_runs, matches_eager, on_both_back_ends, regression

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
X, Y = batches(20)


def branching(body):
    def make():
        s = regression()
        s.skipped, s.best, s.log = 0, 10.0, []
        s.step = lambda x, y: body(s, x, y)
        return s

    return make


def skips_the_optimiser(s, x, y):
    loss = s.error(x, y)
    if y.mean() > 0:
        s.descend(loss)
    return loss.detach()


def skips_what_is_not_finite(s, x, y):
    loss = s.error(x, y / (y[0] > 0))
    if not torch.isfinite(loss):
        s.skipped += 1
        print("skipped", s.skipped)
        return torch.zeros(())
    return s.descend(loss)


def adapts_its_rate(s, x, y):
    loss, group = s.error(x, y), s.optimizer.param_groups[0]
    if loss > 1.2:
        group["lr"] = max(1e-3, group["lr"] / 1.5)
    elif loss.item() < 0.7:
        group["lr"] = min(0.1, group["lr"] * 1.5)
    return s.descend(loss)


def keeps_the_best(s, x, y):
    s.best = min(s.best, s.descend(s.error(x, y)).item())
    return s.best


def checks_the_new_weights(s, x, y):
    s.descend(s.error(x, y))
    if s.error(x, y) > 1:
        s.descend(s.error(x, y))


def guards_an_index(s, x, y):
    """On the side that isn't taken, the index is out of range."""
    at = (y[0, 0] * 10).long()
    return s.descend(s.error(x, y)) + (x[at, 0] if 0 <= at < 6 else 0)


def compares(s, x, y):
    is_same = torch.equal(y[0] > 0, y[1] > 0) or torch.allclose(y[0], y[1], atol=0.5)
    return s.descend(s.error(x, y if is_same else -y))


BODIES = [skips_the_optimiser, adapts_its_rate, keeps_the_best, checks_the_new_weights, compares]


@pytest.mark.parametrize("body", [*BODIES, skips_what_is_not_finite, guards_an_index])
def test_a_step_goes_the_way_that_eager_goes(body):
    assert matches_eager(branching(body), calls_and_runs).recordings <= 12


@on_both_back_ends
@pytest.mark.parametrize("body", [skips_the_optimiser, guards_an_index])
def test_either_back_end_tells_a_branch_from_a_failure(body, backend):
    hotloop.fuse(torch.neg, backend=backend)(X)  # importing JAX draws from np.random
    matches_eager(branching(body), calls_and_runs, backend=backend)


@pytest.mark.parametrize("body", BODIES)
def test_verify_follows_branches(body):
    matches_eager(branching(body), calls_and_runs, verify=True)


def test_a_step_that_starts_again_draws_the_same_numbers():
    @hotloop.fuse
    def step():
        draw = torch.rand(())
        return (draw, 1) if draw > 0.5 else (draw, 0)

    torch.manual_seed(0)
    draws, sides = step.run(steps=200)
    assert torch.equal(draws > 0.5, sides == 1)
    torch.manual_seed(0)
    assert torch.equal(draws, hotloop.fuse(lambda: torch.rand(())).run(steps=200))


def test_a_step_with_too_many_paths_warns():
    fused = hotloop.fuse(lambda x: sum(2**i for i in range(20) if x[i] > 0))
    xs = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))
    with pytest.warns(RuntimeWarning, match="a branch on a tensor went the other way"):
        results = fused.run(xs)
    assert torch.equal(results, ((xs > 0) * 2 ** torch.arange(20)).sum(1))
