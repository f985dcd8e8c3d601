"""Convolutions and pools of random shapes and settings, with their gradients, against torch."""

import functools
import math
import random

import pytest
import torch
from torch.nn import functional

import hotloop

pytestmark = pytest.mark.host_independent


def convolution(rng, rank):
    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    groups, inputs, outputs = rng.choice([1, 1, 2, 5]), rng.randint(1, 3), rng.randint(1, 7)
    taps, stride = each(1, 2, 3, 4), each(1, 1, 2, 3)
    options = {"stride": stride, "padding": each(0, 1, 2), "dilation": each(1, 1, 2)}
    name, weight = f"conv{rank}d", (groups * outputs, inputs, *taps)
    if rng.random() < 0.4:
        name, weight = f"conv_transpose{rank}d", (groups * inputs, outputs, *taps)
        options["output_padding"] = [rng.randrange(n) for n in stride]
    function = functools.partial(getattr(functional, name), groups=groups, **options)
    return function, groups * inputs, [weight, (groups * outputs,)]


def pool(rng, rank):
    taps = [rng.randint(1, 3) for _ in range(rank)]
    options = {
        "kernel_size": taps,
        "stride": [rng.randint(1, 3) for _ in taps],
        "padding": [rng.randint(0, n // 2) for n in taps],
        "ceil_mode": rng.random() < 0.5,
    }
    if rng.random() < 0.5:
        name, options["dilation"] = f"max_pool{rank}d", rng.randint(1, 2)
    else:
        name, options["count_include_pad"] = f"avg_pool{rank}d", rng.random() < 0.5
    return functools.partial(getattr(functional, name), **options), rng.randint(1, 9), []


def with_gradients(function, tensors):
    y = function(*tensors)
    weights = (torch.arange(y.numel()) * 5 % 7 - 3).view(y.shape).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, tensors, weights)


def random_cases(kind, count):
    """Small whole numbers, so that sums are exact in any order, and maxima often tie."""
    rng, cases = random.Random(count), []
    torch.manual_seed(count)
    while len(cases) < count:
        rank = rng.randint(1, 3)
        function, channels, others = kind(rng, rank)
        sides = [rng.randint(1, [40, 12, 5][rank - 1]) for _ in range(rank)]
        shapes = [(rng.choice([1, 2, 3, 16]), channels, *sides), *others]
        tensors = [torch.randint(-3, 4, shape).float().requires_grad_() for shape in shapes]
        try:
            y = function(*tensors)
        except RuntimeError:  # the window is larger than the image
            continue
        if y.numel() and y.isfinite().all():
            cases.append((function, tensors))
    return cases


ALL_ON_XLA = pytest.param("xla", 40, marks=[pytest.mark.slow, pytest.mark.long])


@pytest.mark.parametrize(("backend", "count"), [("native", 40), ("xla", 6), ALL_ON_XLA])
@pytest.mark.parametrize("kind", [convolution, pool])
def test_values_and_gradients_match_eager(kind, backend, count):
    cases = random_cases(kind, count)
    fused = hotloop.fuse(lambda: [with_gradients(*case) for case in cases], backend=backend)
    for case, actual in zip(cases, fused(), strict=True):
        shapes = [x.shape for x in case[1]]
        torch.testing.assert_close(actual, with_gradients(*case), msg=f"{case[0]} on {shapes}")


def test_max_pooling_keeps_nan_and_the_first_of_equal_pixels():
    x = torch.tensor([[[[1, 1, math.nan, 2, -math.inf, -math.inf]]]])

    def pooled(x):
        return functional.max_pool2d(x, (1, 2), return_indices=True)

    torch.testing.assert_close(hotloop.fuse(pooled)(x), pooled(x), equal_nan=True)
