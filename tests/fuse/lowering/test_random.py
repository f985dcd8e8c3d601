"""Compiled draws follow the laws that torch's do."""

import functools
import itertools
import math

import pytest
import torch
from torch import distributions as D

from hotloop._fuse.graph import Graph
from support.fuse_ops import aten, call, evaluate

pytestmark = pytest.mark.host_independent

STEPS, WIDTH = 40, 500
COUNT = STEPS * WIDTH
BLANK = torch.zeros(WIDTH)
WEIGHTS = torch.tensor([0, 2, 0, 1, 5, 0.0])
MANY = torch.arange(50.0) % 7


def beta_2_3(x):
    return 6 * x**2 - 8 * x**3 + 3 * x**4


# Each draw, with its distribution function.
CONTINUOUS = {
    "rand": ((aten.rand.default, [WIDTH]), D.Uniform(0, 1).cdf),
    "randn_like": ((aten.randn_like.default, BLANK.double()), D.Normal(0, 1).cdf),
    "uniform_": ((aten.uniform_.default, BLANK, -2, 3), D.Uniform(-2, 3).cdf),
    "normal_": ((aten.normal_.default, BLANK, 1, 3), D.Normal(1, 3).cdf),
    "normal": ((aten.normal.Tensor_Tensor, BLANK + 2, torch.tensor(0.5)), D.Normal(2, 0.5).cdf),
    "exponential_": ((aten.exponential_.default, BLANK, 2), D.Exponential(2).cdf),
    "log_normal_": ((aten.log_normal_.default, BLANK, 0, 0.5), D.LogNormal(0, 0.5).cdf),
    "cauchy_": ((aten.cauchy_.default, BLANK, 1, 2), D.Cauchy(1, 2).cdf),
    "small gamma": ((aten._standard_gamma.default, BLANK + 0.3), D.Gamma(0.3, 1).cdf),
    "large gamma": ((aten._standard_gamma.default, BLANK + 4), D.Gamma(4, 1).cdf),
}

# Each draw, with the weights of 0, 1, 2, ….
DISCRETE = {
    "randint": ((aten.randint.low, 2, 5, [WIDTH]), [0, 0, 1, 1, 1]),
    "randint_like": ((aten.randint_like.default, BLANK, 3), [1, 1, 1]),
    "random_": ((aten.random_.to, BLANK.long(), 4), [1, 1, 1, 1]),
    "bernoulli_": ((aten.bernoulli_.float, BLANK, 0.2), [4, 1]),
    "bernoulli": ((aten.bernoulli.default, BLANK + 0.75), [1, 3]),
    "geometric_": ((aten.geometric_.default, BLANK, 0.5), [0] + [0.5**n for n in range(40)]),
    "one of each row": ((aten.multinomial.default, WEIGHTS.repeat(WIDTH, 1), 1), WEIGHTS),
    "many of a row": ((aten.multinomial.default, MANY, WIDTH, True), MANY),
}

OTHERS = {
    "again": (aten.rand.default, [WIDTH]),
    "beta": (aten._sample_dirichlet.default, torch.tensor([2.0, 3.0]).repeat(WIDTH, 1)),
    "two of each row": (aten.multinomial.default, WEIGHTS.repeat(WIDTH, 1), 2),
    "randperm": (aten.randperm.default, WIDTH),
}


@functools.cache
def draws(seed=0):
    graph = Graph()
    calls = {name: case[0] for name, case in (CONTINUOUS | DISCRETE).items()} | OTHERS
    values = {name: call(graph, *case) for name, case in calls.items()}
    values["dropped"], values["kept"] = call(
        graph, aten.native_dropout.default, BLANK + 1, 0.2, True
    )
    return evaluate(graph, values, steps=STEPS, seed=seed)


def assert_follows(sample, cdf):
    """Kolmogorov's test, at a level of about 1e-5."""
    levels = cdf(sample.flatten().double().sort().values)
    assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 2.5 / math.sqrt(len(levels))


def assert_counts(sample, weights):
    chances = torch.as_tensor(weights).double() / sum(weights)
    counts = sample.flatten().long().bincount(minlength=len(chances))
    expected = chances * sample.numel()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + (chances > 0)).all()


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draw_follows_its_law(name):
    assert_follows(draws()[name], CONTINUOUS[name][1])


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draw_follows_its_law(name):
    assert_counts(draws()[name], DISCRETE[name][1])


def test_dirichlet_shares_are_beta():
    assert_follows(draws()["beta"][..., 0], beta_2_3)


def test_sampling_without_replacement_renormalises():
    first, second = draws()["two of each row"].unbind(-1)
    chances = WEIGHTS / WEIGHTS.sum()
    pairs = chances[:, None] * chances / (1 - chances[:, None]) * (1 - torch.eye(6))
    assert_counts(6 * first + second, pairs.flatten())


def test_permutations_are_whole_and_unordered():
    orders = draws()["randperm"]
    assert (orders.sort().values == torch.arange(WIDTH)).all()
    assert_counts(orders.view(-1, 2).diff() > 0, [1, 1])


def test_dropout_keeps_the_mean():
    assert_counts(draws()["kept"], [1, 4])
    assert torch.equal(draws()["dropped"], draws()["kept"] * 1.25)


def test_draws_differ_by_step_by_call_and_by_seed():
    samples = [draws()["rand"], draws()["again"], draws()["rand"].roll(1, 0), draws(1)["rand"]]
    for a, b in itertools.combinations(samples, 2):
        correlation = torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1]
        assert correlation.abs() < 4.5 / math.sqrt(COUNT)
