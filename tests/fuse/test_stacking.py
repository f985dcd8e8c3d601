"""`run` gives each step its own part of a stacked container, or says that it can't."""

import collections
import functools

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.utils._pytree import register_pytree_node

import hotloop
from support.fusing import assert_close, assert_same, batches, regression, state_of

pytestmark = pytest.mark.host_independent
X, Y = batches(4)


@tensorclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Registered(collections.UserDict):
    pass


register_pytree_node(
    Registered,
    lambda x: (list(x.values()), list(x)),
    lambda values, keys: Registered(zip(keys, values, strict=True)),
)


class Named:
    def __init__(self, x, y):
        self.name, self.data = "train", {"x": x, "y": y}

    def __getitem__(self, key):
        return self.data[key]


class OwnDict(dict):
    pass


def learner(read=lambda batch: (batch["x"], batch["y"])):
    torch.manual_seed(0)
    s = regression()
    s.step = lambda batch: s.descend(s.error(*read(batch)))
    return s


STACKS = {
    "TensorDict": (TensorDict(x=X, y=Y, batch_size=[4, 6]), lambda b: (b["x"], b["y"])),
    "nested": (TensorDict(x=X, next={"y": Y}, batch_size=[4]), lambda b: (b["x"], b["next", "y"])),
    "in a list": ([TensorDict(x=X, batch_size=[4]), Y], lambda b: (b[0]["x"], b[1])),
    "tensorclass": (Pair(X, Y, batch_size=[4, 6]), lambda b: (b.x, b.y)),
    "registered": (Registered(x=X, y=Y), lambda b: (b["x"], b["y"])),
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("how", ["plain", "steps", "verify", "disabled"])
def test_each_step_gets_its_own_batch(name, how, monkeypatch):
    stack, read = STACKS[name]
    eager, ours = learner(lambda batch: batch), learner(read)
    expected = torch.stack([eager.step(batch) for batch in zip(X, Y, strict=True)])
    monkeypatch.setenv("HOTLOOP_DISABLE", str(int(how == "disabled")))
    fused = hotloop.fuse(ours.step, verify=how == "verify")
    assert_close(fused.run(stack, steps=4 if how == "steps" else None), expected)
    assert_close(state_of(ours), state_of(eager))


def test_a_step_sees_its_own_batch_size():
    fused = hotloop.fuse(lambda batch: batch["x"].sum() / batch.batch_size.numel())
    assert_close(fused.run(TensorDict(x=X, batch_size=[4, 6])), X.sum((1, 2)) / 6)


@pytest.mark.parametrize("kind", [Named, lambda x, y: OwnDict(x=x, y=y)])
@pytest.mark.parametrize("steps", [None, 4])
def test_a_stack_that_cannot_be_divided_is_refused(kind, steps):
    s = learner()
    before = state_of(s)
    with pytest.raises(hotloop.InputError, match=r"can't divide a (Named|OwnDict)") as caught:
        hotloop.fuse(s.step).run(kind(X, Y), steps=steps)
    assert "steps=" not in str(caught.value)
    assert_same(state_of(s), before)


def test_an_object_of_another_length_goes_whole_to_each_step():
    def total(batch):
        return batch["x"].sum()

    expected = X.sum().expand(3)
    assert_close(hotloop.fuse(total).run(Named(X, Y), steps=3), expected)
    table = TensorDict(x=X, batch_size=[4])
    with pytest.warns(RuntimeWarning, match="the whole TensorDict"):
        assert_close(hotloop.fuse(total).run(table, steps=3), expected)
    assert_close(hotloop.fuse(functools.partial(total, table)).run(steps=4)[:3], expected)


def test_a_registered_result_is_stacked():
    stacked = hotloop.fuse(lambda x: {"a": Registered(y=x * 2), "b": x.sum()}).run(X)
    assert type(stacked["a"]) is Registered
    assert_close((stacked["a"]["y"], stacked["b"]), (X * 2, X.sum((1, 2))))


def test_a_tensordict_result_gains_the_axis_of_steps():
    stacked = hotloop.fuse(lambda x: TensorDict(y=x * 2, batch_size=[6])).run(X)
    assert stacked.batch_size == (4, 6)
    assert_same(stacked["y"], X * 2)


def test_new_tensordicts_in_single_calls_are_batches():
    eager, ours = learner(), learner()
    fused = hotloop.fuse(ours.step)
    for x, y in zip(*batches(8), strict=True):
        assert_close(fused(TensorDict(x=x, y=y, batch_size=[6])), eager.step({"x": x, "y": y}))
    assert fused.recordings == 2


def test_a_step_may_store_in_the_tensordicts_that_it_is_given():
    fused = hotloop.fuse(lambda batch: batch.set("y", batch["x"] * 2)["y"].sum())
    for x in X[:3]:
        batch = TensorDict(x=x, batch_size=[6])
        assert_close(fused(batch), x.sum() * 2)
        assert_close(batch["y"], x * 2)


def test_a_tensordict_that_the_step_also_reaches_stays_whole():
    current = {}

    @hotloop.fuse
    def step(batch):
        current["batch"]["x"] = current["batch"]["x"] * 2
        return batch["x"].sum()

    for _ in range(3):
        current["batch"] = TensorDict(x=torch.ones(1), batch_size=[1])
        assert step(current["batch"]) == 2


def test_a_write_through_a_view_of_a_tensordict_is_kept():
    table = TensorDict(x=torch.zeros(3), batch_size=[3])
    fused = hotloop.fuse(lambda rows: rows.set_("x", rows["x"] + 1).batch_size)
    for i in range(3):
        fused(table._get_sub_tensordict(torch.tensor([i])))
    assert table["x"].tolist() == [1, 1, 1]
