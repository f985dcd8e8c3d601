"""A dict's entries are watched in memory: a change shows, and one that was undone doesn't."""

import random
import sys

import pytest
import torch

import hotloop
from hotloop._fuse.host.dict_words import EntryWatch

pytestmark = [
    pytest.mark.host_independent,
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="its dicts get ordinary tests"),
]

VALUES = [None, True, 1, 1.0, "a", "b"]


def attributes(entries):
    """A dict that shares its keys with another object's, which leave gaps in it."""
    kind = type("Kind", (), {})
    first, second = kind(), kind()
    for name in "abcdefgh":
        setattr(first, name, None)
    for name, value in entries.items():
        setattr(second, name, value)
    return vars(second)


@pytest.mark.parametrize("make", [dict, attributes])
def test_no_change_to_the_entries_is_missed(make):
    rng, passes = random.Random(0), 0
    for _ in range(300):
        mapping = make({x: rng.choice(VALUES) for x in rng.sample("abcdefgh", rng.randint(1, 6))})
        watch, before = EntryWatch(), {key: id(x) for key, x in mapping.items()}
        assert watch.watch([mapping]) == {id(mapping)}
        for _ in range(8):
            key = rng.choice("abcdefghi")
            if rng.random() < 0.7:
                mapping[key] = rng.choice(VALUES)
            else:
                mapping.pop(key, None) if rng.random() < 0.9 else mapping.clear()
            if watch.is_same():
                assert {key: id(x) for key, x in mapping.items()} == before
                passes += 1
    assert passes > 20


@pytest.mark.parametrize("make", [dict, attributes])
def test_a_flag_that_is_set_back_is_no_change_and_a_counter_is_given_up(make):
    flagged, counting, watch = make({"b": True}), make({"c": 0}), EntryWatch()
    watch.watch([flagged, counting])
    flagged["b"] = False
    assert not watch.is_same()
    flagged["b"] = True
    assert watch.is_same()
    counting["c"] += 1
    watch.give_up_changed()
    assert watch.watch([flagged, counting]) == {id(flagged)}


@pytest.mark.parametrize("change", ["value", "method", "mode"])
def test_a_model_that_switches_modes_between_steps_is_still_guarded(change):
    layers = torch.nn.Linear(3, 3), torch.nn.LeakyReLU(0.5), torch.nn.Dropout(1.0), torch.nn.Tanh()
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(16, 3)
    fused = hotloop.fuse(model)
    for _ in range(80):
        model.train().eval()
        fused(x)
    guards = fused._cache.latest.matcher.guards
    assert guards.generated() and guards._entries._watched
    if change == "value":
        model[1].negative_slope = 0.1
    elif change == "method":
        model[3].forward = torch.sin
    else:
        model[2].train()
    torch.testing.assert_close(fused(x), model(x))
