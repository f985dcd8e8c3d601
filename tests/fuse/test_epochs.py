"""`epoch` takes the steps that a loop over the loader would, on its very batches."""

import pytest
import torch
from torch.utils import data

import hotloop
from hotloop._fuse import epochs
from support.fusing import assert_close, batches, plain, state_of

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
    monkeypatch.setattr(epochs, "_MOST_BYTES", 500)  # three batches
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


@pytest.mark.parametrize(
    "change",
    [
        lambda rows, dataset: rows.mul_(2),
        lambda rows, dataset: rows.data.mul_(2),
        lambda rows, dataset: setattr(rows, "data", rows * 2),
        lambda rows, dataset: setattr(dataset, "tensors", (dataset.tensors[0] * 2,)),
        lambda rows, dataset: rows.numpy().__imul__(2),  # which is refused
    ],
)
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.filterwarnings("ignore:Running eagerly")
def test_a_step_that_changes_the_dataset_is_seen_by_the_next(change, verify):
    dataset = data.TensorDataset(rows := torch.ones(8))
    fused = hotloop.fuse(
        lambda x: (change(rows, dataset), x.sum())[1], verify=verify, fallback=True
    )
    assert fused.epoch(data.DataLoader(dataset, 2)).tolist() == [2, 4, 8, 16]


def test_a_patched_dataset_is_asked_for_its_rows(monkeypatch):
    monkeypatch.setattr(
        data.TensorDataset, "__getitem__", lambda self, i: (self.tensors[0][i] * 10,)
    )
    loader = data.DataLoader(data.TensorDataset(torch.ones(4)), 2)
    assert hotloop.fuse(torch.sum).epoch(loader).tolist() == [20, 20]


def test_tensors_in_memory_are_not_read_row_by_row():
    assert epochs.InMemoryEpoch.of(LOADERS["split"]()) is not None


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
