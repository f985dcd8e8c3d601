"""A compiled step's random numbers."""

import pytest
import torch
from torch.nn import functional as F

import hotloop
from support.fusing import assert_same, on_both_back_ends

pytestmark = pytest.mark.host_independent


@on_both_back_ends
def test_draws_are_fresh_and_follow_the_seed_however_steps_form_calls(backend):
    fused = hotloop.fuse(lambda: F.dropout(torch.randn(64), 0.5), backend=backend)
    torch.manual_seed(3)
    whole = fused.run(steps=6)
    torch.manual_seed(3)
    assert_same(torch.cat([fused()[None], fused.run(steps=5)]), whole)
    assert len(whole.unique(dim=0)) == 6
    assert not torch.equal(fused.run(steps=6), whole)


def test_draws_follow_their_own_generator():
    generator = torch.Generator().manual_seed(1)
    fused = hotloop.fuse(lambda: torch.rand(4, generator=generator))
    before, first = torch.get_rng_state(), fused.run(steps=2)
    generator.manual_seed(1)
    assert_same(fused.run(steps=2), first)
    assert torch.equal(torch.get_rng_state(), before)


def test_single_calls_draw_as_a_run_does_and_a_failed_one_draws_nothing():
    fused, ids = hotloop.fuse(lambda i: torch.rand(3)[i]), torch.zeros(6, 1, dtype=torch.int64)
    torch.manual_seed(0)
    expected = fused.run(ids)
    torch.manual_seed(0)
    first = [fused(i) for i in ids[:4]]
    with pytest.raises(hotloop.InputError):
        fused(ids[0] + 3)
    assert_same(torch.stack([*first, *map(fused, ids[4:])]), expected)
