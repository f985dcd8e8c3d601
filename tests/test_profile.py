"""`profile()` names a step's operations and changes nothing. No test depends on a time's size."""

import numpy as np
import pytest
import torch

import hotloop
from support.sac_data import BATCH, filled_agent, new_agent, whole_state


def calls_by_size(profile, kind):
    counts = {}
    for operation in profile.operations:
        if operation.kind == kind:
            size = operation.detail.split(",")[0]
            counts[size] = counts.get(size, 0) + operation.calls
    return counts


def test_an_agents_profile_counts_its_products_and_changes_nothing():
    agent = filled_agent(threads=1)
    before = whole_state(agent)
    profile = agent.profile(steps=7)
    assert whole_state(agent) == before
    assert profile.steps == 7
    # The second layers: the actor's at obs and next_obs, and each critic's three times.
    assert calls_by_size(profile, "product")[f"{BATCH}×16 by 16×9"] == 8
    times = [operation.microseconds for operation in profile.operations]
    assert times == sorted(times, reverse=True)
    assert sum(profile.by_kind().values()) == pytest.approx(sum(profile.threads))
    assert profile.operations[0].detail[:20] in str(profile)


def test_work_that_no_timed_step_does_costs_nothing():
    agent = filled_agent(policy_delay=50)
    assert all(x.microseconds > 0 for x in agent.profile(1).operations if x.kind == "product")
    agent.update(1)
    assert any(x.microseconds == 0 for x in agent.profile(5).operations if x.kind == "product")


@pytest.mark.parametrize("batch", [32, 21])
def test_an_embeddings_profile_shows_both_tables_and_changes_nothing(batch):
    model = hotloop.Embedding(50, 8, threads=1)
    ids = np.random.default_rng(0).integers(50, size=(2, 5, batch))
    before = model.center.copy(), model.context.copy()
    profile = model.profile(*ids, np.ones((5, batch)))
    assert (profile.steps, model.steps) == (5, 0)
    assert np.array_equal(before, (model.center, model.context))
    assert calls_by_size(profile, "scatter") == {"32 rows of 8": 2}


def test_a_fused_profile_leaves_weights_optimiser_and_generator_as_they_were():
    model = torch.nn.Sequential(torch.nn.Linear(6, 20), torch.nn.Dropout(), torch.nn.Linear(20, 3))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(9, 6)

    @hotloop.fuse
    def update(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for taken in range(3):
        weights, generator = model[0].weight.clone(), torch.get_rng_state()
        profile = update.profile(x, steps=4)
        assert profile.steps == 4
        assert sum(calls_by_size(profile, "product").values()) == 5  # two forward, three backward
        assert torch.equal(weights, model[0].weight)
        assert torch.equal(generator, torch.get_rng_state())
        assert [int(state["step"]) for state in optimizer.state.values()] == [taken] * 4 * (
            taken > 0
        )
        update(x)


def test_a_profile_says_which_check_ended_it_early():
    table, position = torch.randn(5, 3), torch.zeros((), dtype=torch.long)

    @hotloop.fuse
    def walk():
        row = table[position] * 2
        position.add_(1)
        return row

    assert walk.profile(steps=5).failure is None
    profile = walk.profile(steps=9)
    assert profile.steps == 5
    assert "out of range" in profile.failure
    assert profile.failure in str(profile)


def test_what_cannot_be_profiled_is_refused_by_name():
    with pytest.raises(hotloop.InputError, match="buffer is empty"):
        new_agent().profile()
    for steps in (0, 10**6, 1.5):
        with pytest.raises(hotloop.HotloopError, match="steps"):
            filled_agent().profile(steps)
    with pytest.raises(hotloop.InputError, match="native engine"):
        filled_agent(backend="xla").profile()
    broken = filled_agent()
    broken.load_state_dict({key: x + 1e30 for key, x in broken.state_dict().items()})
    with pytest.raises(hotloop.HotloopError, match=r"No step could be timed: .* not finite"):
        broken.profile()
