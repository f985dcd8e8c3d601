"""`epoch` takes the steps that a loop over the loader would, on its very batches."""

import pytest
import torch
from torch.utils import data

import hotloop
from hotloop._fuse import epochs
from support.fusing import assert_close, assert_same, batches, plain, state_of

pytestmark = pytest.mark.host_independent
ROWS = data.TensorDataset(*(x.flatten(0, 1) for x in batches(7)))


def seeded():
    return torch.Generator().manual_seed(3)


def refilling():
    x, y = torch.zeros(6, 4), torch.zeros(6, 1)
    for batch in zip(*batches(4), strict=True):
        yield x.copy_(batch[0]), y.copy_(batch[1])


LOADERS = {
    "in order": lambda: data.DataLoader(ROWS, 8),
    "shuffled": lambda: data.DataLoader(ROWS, 8, shuffle=True),
    "own generator": lambda: data.DataLoader(ROWS, 8, True, drop_last=True, generator=seeded()),
    "one short batch": lambda: data.DataLoader(ROWS, 100, shuffle=True),
    "split": lambda: data.DataLoader(data.random_split(ROWS, [34, 8])[0], 8, shuffle=True),
    "from the end": lambda: data.DataLoader(data.Subset(ROWS, range(-20, 4)), 8),
    "weighted": lambda: data.DataLoader(ROWS, 8, sampler=data.WeightedRandomSampler([1] * 42, 50)),
    "a list": lambda: data.DataLoader(list(ROWS), 8, shuffle=True),
    "a generator": refilling,
}


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_matches_the_eager_loop(name, monkeypatch):
    monkeypatch.setattr(epochs, "_STACK_BYTES", 500)  # three batches
    outcomes = []
    for is_fused in (False, True):
        torch.manual_seed(0)
        s, loader = plain(), LOADERS[name]()
        if is_fused:
            losses = hotloop.fuse(s.step).epoch(loader)
        else:
            losses = torch.stack([s.step(*batch) for batch in loader])
        outcomes.append((losses, state_of(s), torch.rand(2)))
    assert_close(*outcomes)


def test_a_step_that_writes_to_the_dataset_is_seen_by_the_next():
    rows = torch.zeros(5)
    fused = hotloop.fuse(lambda x: (rows.add_(1), x.sum())[1])
    assert_same(fused.epoch(data.DataLoader(data.TensorDataset(rows)))[1:], torch.arange(1.0, 5))


def test_a_batch_that_is_no_sequence_is_one_argument(capsys):
    sums = hotloop.fuse(lambda b: b["x"].sum()).epoch([{"x": torch.ones(2)}] * 3, progress=True)
    assert sums.tolist() == [2, 2, 2]
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loader", "message"),
    [([], "no batches"), (data.DataLoader(ROWS, 99, drop_last=True), "no batches"), (3, "not int")],
)
def test_no_batches_are_an_error(loader, message):
    with pytest.raises(hotloop.HotloopError, match=message):
        hotloop.fuse(plain().step).epoch(loader)
