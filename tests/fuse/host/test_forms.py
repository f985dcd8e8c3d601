"""Generated code takes apart only those values that have the form that it has learnt."""

import collections

import pytest
import torch
from torch.distributions import Laplace, Normal

from hotloop._fuse import tree
from hotloop._fuse.host import codegen
from hotloop._fuse.host.forms import Recogniser

pytestmark = pytest.mark.host_independent

Batch = collections.namedtuple("Batch", "x count extra policy")


def batch(**changes):
    x = torch.rand(2, 3)
    return Batch(x, 5, {"mask": None, "done": True}, Normal(x + 1, x + 2))._replace(**changes)


def taught(value):
    recogniser = Recogniser()
    for _ in range(codegen.HOT):
        recogniser.learn(*tree.flat(value))
    return recogniser


def test_a_value_of_the_same_form_gives_its_own_leaves_and_containers():
    value = batch(count=6)
    leaves, containers = taught(batch()).parts(value)
    assert [*map(id, leaves)] == [*map(id, (value.x, 6, value.policy.loc, value.policy.scale))]
    assert [*map(id, containers)] == [*map(id, (value, value.extra, value.policy))]


@pytest.mark.parametrize(
    "changes",
    [
        *({"x": x} for x in (torch.rand(3, 3), torch.rand(2, 3).double(), None, 1.0)),
        {"x": torch.rand(2, 3, requires_grad=True)},
        {"x": torch.rand(2, 3).to_sparse()},
        {"count": 5.0},
        *({"extra": {"mask": None, "done": x}} for x in (False, 1)),
        {"extra": {"done": True, "mask": None}},
        {"extra": {"mask": None}},
        {"policy": Laplace(torch.rand(2, 3), torch.ones(2, 3))},
        {"policy": Normal(torch.rand(2, 3), torch.ones(2, 3), validate_args=False)},
    ],
)
def test_any_other_form_is_turned_away(changes):
    assert taught(batch()).parts(batch(**changes)) is None


def test_a_form_with_an_opaque_object_is_left_to_the_general_way():
    value = batch(extra=object())
    assert taught(value).parts(value) is None
