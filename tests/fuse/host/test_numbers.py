"""Python's numbers in a step: `.item()`s, and those that change between calls."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hotloop
from support.fusing import Twins, assert_close, assert_same, batches, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.mark.filterwarnings("ignore:.*runs no backward")
def test_a_bool_gets_a_program_for_each_value():
    def make():
        s = regression()
        s.step = lambda x, y, learn: s.descend(s.error(x, y)) if learn else s.error(x, y)
        return s

    twins = Twins(make)
    for index in range(8):
        twins(X[index], Y[index], index % 2 == 0)
    assert (twins.fused.compilations, twins.fused.recordings) == (2, 3)


def test_numbers_that_keep_changing_become_inputs():
    def make():
        s = regression()
        s.scale = 1.0

        def step(x, y, count, weight):
            loss = s.error(x, y) * min(s.scale, 4.0) + (1 - weight) * s.model(x).abs().mean()
            return s.descend(loss * 2 if count % 2 == 0 else loss), count + 1

        s.step = step
        return s

    twins = Twins(make)
    for count in range(40):
        twins.both(lambda s, count=count: setattr(s, "scale", 1 + count / 8))
        twins(X[count % 8], Y[count % 8], count, 0.9**count)
    assert twins.fused.recordings < 12


def test_a_number_used_as_a_size_is_still_right():
    def make():
        s = regression()
        s.step = lambda x, y, n: s.descend(s.error(x[:n], y[:n]) + torch.ones(n).sum())
        return s

    twins = Twins(make)
    for n in (2, 3, 2, 3, 4, 3):
        twins(X[0], Y[0], n)


def test_a_step_samples_from_the_filled_part_of_its_buffer():
    buffer = SimpleNamespace(rows=torch.arange(50.0), fill=1)
    fused = hotloop.fuse(lambda: buffer.rows[torch.randint(0, buffer.fill, (32,))])
    for buffer.fill in range(2, 12):
        assert fused.run(steps=20).unique().tolist() == list(range(buffer.fill))
    assert fused.recordings == 3
    assert fused.compilations <= 2


def test_a_number_whose_type_is_tested_keeps_it():
    fused = hotloop.fuse(lambda x, scale: x * scale if type(scale) is float else x)
    for scale in (2.0, 3.0, 4.0, 5.0):
        assert_same(fused(X, scale), X * scale)


def test_the_type_of_an_item_is_a_number():
    def step(x):
        values = x.sum().item(), float(x.sum()), 1.5, x.argmax().item(), x
        return [x * (type(value) is float) + (type(value) is int) for value in values]

    assert_same(hotloop.fuse(step)(X), step(X))


def test_a_scheduled_deviation_is_an_input():
    fused = hotloop.fuse(lambda x, std: torch.distributions.Normal(x, std).log_prob(2 * x))
    for std in (1.0, 0.9, 0.8, 0.7, 0.6, 0.5):
        expected = -0.5 * (X[0] / std) ** 2 - math.log(std * math.sqrt(2 * math.pi))
        torch.testing.assert_close(fused(X[0], std), expected)
    assert fused.recordings == 3


class Buffer:
    size = 3

    def __len__(self):
        return self.size


@pytest.mark.parametrize(
    "use",
    [
        lambda b: len(b),
        lambda b: float(b.size),
        lambda b: int(b.size / 2) + round(b.size / 3) + math.floor(b.size / 4),
        lambda b: math.log(b.size) + np.sqrt(b.size),
        lambda b: b.size if type(b.size) is int else type(b),
    ],
)
def test_a_changing_number_stays_an_input_through_pythons_functions(use):
    buffer = Buffer()
    fused = hotloop.fuse(lambda x: x * use(buffer))
    for buffer.size in range(4, 12):
        assert_close(fused(X), X * use(buffer))
    assert fused.recordings == 3
    assert type(math.log) is type(len)
