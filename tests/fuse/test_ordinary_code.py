"""Idioms of everyday training scripts, which must work as they are written."""

import builtins
import random

import numpy as np
import pytest
import torch

import hotloop
from fuse.test_host_calls import X, Y, fit, hosting
from support.fusing import calls_and_runs, matches_eager, regression

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]


def scripted(body):
    def make():
        s = hosting(body)()
        s.mean, s.average = np.zeros(4), np.zeros(1)
        s._pairs = list(zip(X[:3], Y[:3], strict=True))
        s._left = iter(s._pairs)
        return s

    return make


def keeps_a_loss_of_every_other_step(s, x, y):
    s.count += 1
    if s.count % 2:
        s.latest, s.pair = fit(s, x, y), (x.sum(), y.sum())
    elif not s.count % 10:
        s.log.append(s.latest.item() + s.pair[0].item())


def calls_the_tensor_class(s, x, y):
    batch = s.replay.arrays(8)
    assert isinstance(x, torch.Tensor)
    return fit(s, torch.Tensor(batch["x"]), torch.Tensor(batch["y"]) * torch.Tensor([2]))


def converts_rows_in_place(s, x, y):
    ids = np.random.randint(50, size=6)
    return fit(s, torch.FloatTensor(s.data[ids]), torch.Tensor(s.data[ids, :1]))


def columns(s):
    rows = [s.memory[i] for i in np.random.choice(len(s.memory), 6)]
    states, rewards = zip(*rows, strict=True)
    return np.stack(states), rewards


def converts_through_numpy(s, x, y):
    states, rewards = columns(s)
    return fit(s, torch.FloatTensor(np.float32(states)), torch.FloatTensor(rewards)[:, None])


def converts_a_tuple(s, x, y):
    states, rewards = columns(s)
    return fit(s, torch.Tensor(np.array(states)), torch.Tensor(rewards)[:, None])


def shuffles_its_own_array(s, x, y):
    order = np.arange(6)
    np.random.shuffle(order)
    return fit(s, x[order[:3]], y[order[:3]])


def indexes_by_a_sampled_list(s, x, y):
    rows = random.sample(range(6), 4)
    return fit(s, x[rows], y[rows, :])


def shuffles_by_a_generator(s, x, y):
    order = np.array(range(len(x)))
    s.rng.shuffle(order)
    return fit(s, x[order], y)


def normalises_by_a_running_mean(s, x, y):
    rows = s.replay.arrays(6)["x"]
    s.mean = 0.9 * s.mean + 0.1 * rows.mean(0)
    return fit(s, torch.as_tensor(rows - s.mean, dtype=torch.float32), y)


def averages_its_inputs(s, x, y):
    loss = fit(s, x - torch.from_numpy(s.mean).float(), y)
    s.mean = 0.9 * s.mean + 0.1 * x.numpy().mean(0)
    return loss


def averages_its_loss(s, x, y):
    s.average = 0.9 * s.average + 0.1 * fit(s, x, y).item()


def decays_an_array(s, x, y):
    s.mean = 0.9 * s.mean + 0.1
    return fit(s, x - torch.tensor(s.mean, dtype=torch.float32), y)


def averages_in_a_numpy_number(s, x, y):
    s.total = 0.9 * s.total + 0.1 * np.mean(s.model(x).detach().numpy())
    return fit(s, x, y)


def logs_numpy_numbers(s, x, y):
    loss = fit(s, x, y).item()
    s.log.append(np.float32(loss))
    s.rows.append(np.ones(2, dtype=np.float32) * np.float64(loss))


def restarts_a_loader(s, x, y):
    try:
        batch = next(s.iterator)
    except StopIteration:
        s.iterator = iter(s.loader)
        batch = next(s.iterator)
    return fit(s, *batch)


def restarts_a_list(s, x, y):
    try:
        x, y = next(s._left)
    except StopIteration:
        s._starts = torch.arange(20) % 3 == 0
        s._left = iter(s._pairs)
        x, y = next(s._left)
    return fit(s, x, y)


def restarts_a_loader_in_its_loop(s, x, y):
    batches = iter(s.loader)
    for _ in range(5):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(s.loader)
            batch = next(batches)
        s.log.append(fit(s, *batch).item())


def fills_a_logged_row(s, x, y):
    s.rows.append(row := {"parts": []})
    x, y = s.replay.tensors(8)
    row["loss"] = fit(s, x, y).item()
    row["parts"].append(row["loss"] * 2)


def report(s, values):
    s.log.append(len(values))
    s.rows.append(values)


def logs_a_dict_as_it_grows(s, x, y):
    values = {"loss": fit(s, x, y).item()}
    report(s, values)
    values["size"] = x.sum().item()
    report(s, values)
    del values["loss"]


@pytest.mark.parametrize(
    "body",
    [
        keeps_a_loss_of_every_other_step,
        *(calls_the_tensor_class, converts_rows_in_place, converts_through_numpy, converts_a_tuple),
        *(shuffles_its_own_array, shuffles_by_a_generator, indexes_by_a_sampled_list),
        *(normalises_by_a_running_mean, averages_its_inputs, averages_its_loss, decays_an_array),
        *(averages_in_a_numpy_number, logs_numpy_numbers),
        *(restarts_a_loader, restarts_a_list, restarts_a_loader_in_its_loop),
        *(fills_a_logged_row, logs_a_dict_as_it_grows),
    ],
)
def test_it_does_what_eager_does_and_stops_recording(body):
    fused = matches_eager(scripted(body), calls_and_runs)
    assert fused.recordings <= 6, fused.explain()


def test_listing_a_module_leaves_the_builtins_alone():
    original = getattr
    assert hotloop.fuse(lambda x: x * len(vars(builtins)))(torch.ones(())) == len(vars(builtins))
    assert getattr is original


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_draw_may_be_weighted_by_priorities_that_the_step_writes(own_generator):
    def make():
        s = regression()
        s.priority, x, y = np.ones(20), torch.randn(20, 4), torch.randn(20, 1)
        rng = np.random.default_rng(0) if own_generator else np.random

        def step():
            rows = rng.choice(20, 6, replace=False, p=s.priority / s.priority.sum())
            errors = (s.model(x[torch.as_tensor(rows)]) - y[torch.as_tensor(rows)]).square()
            s.descend(errors.mean())
            s.priority[rows] = errors.detach()[:, 0].numpy() + 0.1

        s.step = step
        return s

    assert matches_eager(make, lambda step, s: [step() for _ in range(12)]).recordings <= 3
