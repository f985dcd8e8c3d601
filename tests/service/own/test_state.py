"""An operator's model goes on after a restart as if there had been none."""

import errno
import os
import random
import shutil
import types
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import hotloop
from hotloop._service.models.kind import MisfitError
from hotloop._service.own.places import Survey
from hotloop._service.own.shadow import Shadow
from hotloop._service.own.tuning import Tuning
from service.own.test_steps import ROWS, STEP, XS, YS
from support.own_models import Line, Sampler
from support.owners import ask, fault, handle, stored_owner, whole_state

pytestmark = pytest.mark.host_independent

BATCH = {"batch": {"a": [1.5], "b": [2.0]}}
HISTORIES = {
    Line: [("run update", {"x": XS, "y": YS}), ("configure", {"lr": 0.5, "scale": 2.0})],
    Sampler: [("call add", ROWS)] * 3 + [("run train", {"steps": 5}), ("call remember", BATCH)],
}
FUTURES = {
    Line: [("call update", STEP)] * 2,
    Sampler: [("call remember", BATCH), ("call add", ROWS), ("run train", {"steps": 5})],
}


def play(owner, requests):
    replies = [handle(owner, *request) for request in requests]
    assert all(x.status < 300 for x in replies), replies
    return replies


@pytest.mark.parametrize("kind", [Line, Sampler])
def test_a_restart_or_a_snapshot_gives_the_same_future(start, tmp_path, kind):
    owner = start(kind())
    play(owner, [*HISTORIES[kind], ("put_snapshot then",)])
    about = ask(owner, "describe")
    shutil.copytree(tmp_path / "own", tmp_path / "crashed" / "own")
    future = play(owner, FUTURES[kind])
    assert ask(owner, "restore_snapshot then") == about
    assert play(owner, FUTURES[kind]) == future
    restarted = start(kind(), "crashed/own")
    assert ask(restarted, "describe") == about
    assert play(restarted, FUTURES[kind]) == future


def test_a_stored_folder_still_opens(start, tmp_path):
    # The requests of HISTORIES[Line] wrote it.
    shutil.copytree(Path(__file__).parents[2] / "data" / "service-own-v1", tmp_path / "own")
    stored, fresh = start(Line()), start(Line(), "fresh")
    play(fresh, HISTORIES[Line])
    expected = ask(fresh, "call update", STEP)["result"]
    assert ask(stored, "call update", STEP)["result"] == pytest.approx(expected, rel=1e-4)
    assert ask(stored, "restore_snapshot then")["steps"] == 6


def test_the_journal_gets_only_what_changed(start, tmp_path):
    owner, journal = start(made := Sampler()), tmp_path / "own" / "journal"
    for _ in range(6):
        before = journal.stat().st_size
        play(owner, [("call add", ROWS)])
    assert journal.stat().st_size - before < made.rows.nbytes / 30
    line, journal = start(Line(), "line"), tmp_path / "line" / "journal"
    before = journal.read_bytes()
    play(line, [("call predict", {"x": XS[0]}, key) for key in "abc"])
    assert journal.read_bytes() == before


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float64])
def test_a_difference_carries_any_change(dtype):
    rng, live = np.random.default_rng(0), np.zeros((37, 301), dtype)
    shadow, replayed = Shadow({"a": live.T}), Shadow({"a": live.T})
    for count in (0, 1, 5, 10_000):
        live.flat[rng.integers(live.size, size=count)] = rng.integers(1, 9)
        live[-1, -1] = count == 5
        difference = shadow.whole_difference({"a": live.T})
        assert bool(difference) == bool(count)
        for each in (shadow, replayed):
            each.apply(difference)
        np.testing.assert_array_equal(replayed.arrays["a"], live.T, strict=True)


def without_words():
    del (line := Line()).words
    return line


def with_a_buffer():
    (line := Line()).register_buffer("extra", torch.ones(1))
    return line


@pytest.mark.parametrize(
    ("edited", "words"),
    [
        (lambda: Line(width=4), r"layer.weight is float32\[1, 3\], and the code's float32\[1, 4\]"),
        (lambda: Line().double(), "float64"),
        (lambda: Line(optimiser=torch.optim.SGD), "optimizer is Adam, and the code's SGD"),
        (without_words, "has words.weight, which the code lacks"),
        (with_a_buffer, "lacks extra"),
    ],
)
def test_a_state_that_no_longer_fits_is_refused_and_kept(start, tmp_path, edited, words):
    play(owner := start(Line()), [("configure", {"lr": 0.5})])
    owner.close()
    before = (tmp_path / "own" / "journal").read_bytes()
    with pytest.raises(MisfitError, match=words):
        start(edited())
    assert fault(stored_owner(tmp_path / "own"), "describe") == (507, "damaged", "name")
    assert (tmp_path / "own" / "journal").read_bytes() == before


def test_an_edited_constant_takes_effect_unless_a_client_has_set_it(start):
    start(Line()).close()
    owner = start(Line(scale=3.0))
    assert ask(owner, "describe")["settings"]["scale"] == 3
    play(owner, [("configure", {"scale": 5})])
    owner.close()
    assert ask(start(Line(scale=4.0)), "describe")["settings"]["scale"] == 5


def test_a_schedule_goes_on_from_a_new_rate_and_bad_settings_change_nothing(start):
    owner = start(made := Line())
    play(owner, [("call update", STEP), ("configure", {"lr": 0.6, "optimizer.betas.0": 0.5})])
    assert made.optimizer.param_groups[0]["betas"] == (0.5, 0.999)
    play(owner, [("call update", STEP)])
    assert made.optimizer.param_groups[0]["lr"] == pytest.approx(0.6 * 2 / 3)
    before = whole_state(made)
    for name, value in {"taken": 0, "lr": -1, "optimizer.betas.1": 1, "scale": "x"}.items():
        body = {"optimizer.eps": 1.0, name: value}
        assert fault(owner, "configure", body) == (422, "invalid", name)
    np.testing.assert_equal(whole_state(made), before)


def test_weights_can_be_replaced_and_tables_read(start):
    owner = start(made := Line())
    state = {name: (x * 0 + 2).tolist() for name, x in made.state_dict().items()}
    assert fault(owner, "put_state", state | {"layer.bias": [1, 2]})[2] == "layer.bias"
    play(owner, [("put_state", state)])
    assert ask(owner, "call predict", {"x": [[1.0, 1, 1]]}) == {"result": [[8]]}
    owner.close()
    assert ask(start(Line()), "rows", {"ids": [4]}) == {"rows": [[2, 2, 2]]}


class Keeper:
    """Its own `state_dict` gives copies, and holds a list that would otherwise be left out."""

    def __init__(self):
        self.total, self.seen = torch.zeros(2), []

    def state_dict(self):
        return {"total": self.total.clone(), "seen": list(self.seen)}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])
        self.seen[:] = state["seen"]

    @hotloop.fuse
    def add(self, x):
        self.total += x
        self.seen.append(x.sum().item())


def test_an_objects_own_state_dict_is_what_is_stored(start):
    play(owner := start(Keeper()), [("call add", {"x": [1.0, i]}) for i in range(4)])
    owner.close()
    start(made := Keeper())
    assert (made.total.tolist(), made.seen) == ([4, 6], [1, 2, 3, 4])


class Host:
    def __init__(self):
        self.counts, self.rng, self.dice = np.zeros(3), np.random.default_rng(0), random.Random(0)
        self.first = self.second = torch.zeros(1)

    @hotloop.host
    def draw(self):
        self.counts[self.rng.integers(3)] += self.dice.random()
        return torch.tensor(self.counts)

    @hotloop.fuse
    def step(self):
        total = self.draw().sum()
        self.first, self.second = self.first + 1, self.second + 2
        return total + self.first * self.second


def test_what_host_calls_change_is_stored_too(start):
    unbroken = play(start(Host(), "unbroken"), [("call step",)] * 5)
    play(owner := start(Host()), [("call step",)] * 3)
    owner.close()
    assert play(start(Host()), [("call step",)] * 2) == unbroken[3:]


def test_the_weights_are_the_modules_state_dict_and_no_tensor_is_stored_twice(start):
    (made := Line()).memory = torch.nn.Sequential(torch.nn.LSTM(2, 2), torch.nn.BatchNorm1d(2))
    made.trained, made.tied = list(made.parameters()), made.layer
    made.register_buffer("scratch", torch.ones(1), persistent=False)
    owner = start(made)
    assert ask(owner, "get_state").keys() == made.state_dict().keys()
    assert ask(owner, "describe")["not_durable"] == ["log"]
    stored = {x for x in load_file(handle(owner, "get_checkpoint").file) if "#" not in x}
    assert stored - made.state_dict().keys() == {"scratch", "torch.default_generator"}


def test_a_change_that_cannot_be_stored_is_undone(start, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    owner, twin = start(Line()), start(Line(), "twin")
    for each in (owner, twin):
        play(each, [("call update", STEP)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for request in [("call update", STEP), ("configure", {"lr": 9}), ("put_snapshot a",)]:
            assert fault(owner, *request) == (507, "storage", None)
    assert ask(owner, "list_snapshots") == {"snapshots": []}
    assert play(owner, FUTURES[Line]) == play(twin, FUTURES[Line])


def test_a_damaged_journal_can_be_recovered_or_given_up(start, tmp_path):
    play(owner := start(Line()), [("call update", STEP)] * 2)
    owner.close()
    journal = tmp_path / "own" / "journal"
    for way_out, steps in [("recover", 1), ("delete", 0)]:
        journal.write_bytes(journal.read_bytes()[:-1])
        owner = start(made := Line())
        assert fault(owner, "call update", STEP) == (507, "damaged", "name")
        play(owner, [(way_out,)])
        assert ask(owner, "describe")["steps"] == made.taken == steps
        owner.close()


def test_a_tensor_that_only_a_closure_holds_is_reported(start, caplog):
    total = torch.zeros(1)
    owner = start(types.SimpleNamespace(step=hotloop.fuse(lambda: total.add_(1).sum())))
    play(owner, [("call step",)])
    assert ask(owner, "describe")["not_durable"] == ["total"]
    assert "not durable" in caplog.text


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, scale: torch.optim.lr_scheduler.OneCycleLR(optimizer, scale, 100),
        lambda optimizer, scale: torch.optim.lr_scheduler.CyclicLR(optimizer, scale / 9, scale),
    ],
)
def test_a_new_rate_scales_the_peak_of_a_cycle_too(schedule):
    def started(scale):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, 0.9)
        return SimpleNamespace(optimizer=optimizer, scheduler=schedule(optimizer, scale))

    changed, halved = started(0.1), started(0.05)
    Tuning(changed, Survey(changed).places).change({"lr": halved.optimizer.param_groups[0]["lr"]})
    for each in [changed, halved] * 20:
        each.optimizer.step()
        each.scheduler.step()
    assert changed.scheduler.get_last_lr() == pytest.approx(halved.scheduler.get_last_lr())
