"""Runs a training step eagerly and fused, on twin copies of its state, and compares the two."""

import collections
import contextlib
import inspect
import io
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import hotloop

on_both_back_ends = pytest.mark.parametrize("backend", ["native", "xla"])


def mlp(*sizes, activation=nn.ReLU):
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def regression(optimizer=torch.optim.Adam, **options):
    """A model, its optimiser, and `descend(loss)`."""
    model = mlp(4, 8, 1)
    optimizer = optimizer(model.parameters(), **{"lr": 0.01, **options})

    def descend(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def error(x, y):
        return nn.functional.mse_loss(model(x), y)

    return SimpleNamespace(model=model, optimizer=optimizer, descend=descend, error=error)


def plain(optimizer=torch.optim.Adam, **options):
    """A `regression` with the usual `step(x, y)`."""
    s = regression(optimizer, **options)
    s.step = lambda x, y: s.descend(s.error(x, y))
    return s


def batches(steps, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(steps, 6, width, generator=generator) for width in (4, 1))


def state_of(holder):
    """Copies of the tensors, gradients, modes and optimiser state in an object's attributes."""

    def copy(value):
        if isinstance(value, torch.Tensor):
            grad = value.grad if value.is_leaf else None
            grad = None if grad is None else grad.detach().to_dense().clone()
            flag = value.is_leaf and value.requires_grad
            return {"value": value.detach().to_dense().clone(), "grad": grad, "learns": flag}
        if isinstance(value, nn.Module):
            tensors = value.state_dict(keep_vars=True)
            return copy(dict(tensors)) | {"modes": [x.training for x in value.modules()]}
        if isinstance(value, torch.optim.Optimizer):
            return copy(value.state_dict())
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, list | tuple | collections.deque):
            return [copy(item) for item in value]
        return value if isinstance(value, int | float) else None

    return copy({key: x for key, x in vars(holder).items() if not key.startswith("_")})


def assert_close(actual, expected):
    expected = tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, expected)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Twins:
    """`make()` returns an object with a `step`. Each call compares results and all state."""

    def __init__(self, make, **options):
        torch.manual_seed(0)
        self.eager = make()
        torch.manual_seed(0)
        self.ours = make()
        self.fused = hotloop.fuse(self.ours.step, **options)

    def both(self, action):
        for each in (self.eager, self.ours):
            torch.manual_seed(1)
            action(each)

    def __call__(self, *args, **kwargs):
        expected = self.eager.step(*_cloned(args), **kwargs)
        actual = self.fused(*_cloned(args), **kwargs)
        assert_close(actual, expected)
        self.compare()
        return actual

    def run(self, *args, steps=None):
        steps = steps or len(next(x for x in torch.utils._pytree.tree_leaves(args)))
        expected = []
        for i in range(steps):
            batch = tree_map(lambda x, i=i: x[i].clone() if torch.is_tensor(x) else x, args)
            expected.append(tree_map(_kept, self.eager.step(*batch)))
        actual = self.fused.run(*_cloned(args), steps=steps)
        stacked = tree_map(lambda *xs: None if xs[0] is None else torch.stack(xs), *expected)
        torch.testing.assert_close(actual, stacked, rtol=2e-4, atol=2e-5, check_dtype=False)
        self.compare()
        return actual

    def exercise(self, *args):
        """A run from the start, single steps, and another run."""
        self.run(*tree_map(lambda x: x[:3], args))
        for i in (3, 4):
            self(*tree_map(lambda x, i=i: x[i], args))
        self.run(*tree_map(lambda x: x[5:], args))

    def compare(self):
        assert_close(state_of(self.ours), state_of(self.eager))


def heat(step, *args):
    """Call a fused function, or `Twins`, until generated code checks its guards."""
    fused = getattr(step, "fused", step)
    for _ in range(100):
        step(*args)
        if fused._cache.latest.matcher.guards.generated is not bool:
            return step(*args)
    raise AssertionError(f"The step stays cold.\n{fused.explain()}")


def _kept(leaf):
    return None if leaf is None else torch.as_tensor(leaf).detach().clone()


def _cloned(args):
    return tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, args)


def refused(step, holder, *args, match, run=False):
    """The error names the line marked `# here`, and neither tensors nor the generator change."""
    fused = step if hasattr(step, "explain") else hotloop.fuse(step)
    before, seed = state_of(holder), torch.get_rng_state()
    with pytest.raises(hotloop.HotloopError, match=match) as caught:
        (fused.run if run else fused)(*args)
    assert_same(state_of(holder), before)
    assert torch.equal(torch.get_rng_state(), seed)
    file, line = re.search(r"\((\S+\.py):(\d+)", str(caught.value)).groups()
    assert file == inspect.stack(0)[1].filename
    with open(file) as source:
        assert "# here" in source.readlines()[int(line) - 1], caught.value
    return caught.value


def matches_eager(make, drive, **options):
    """Call `drive(step)` on `make()`'s step, eagerly and fused, and return the latter.

    Results, state, printed text and the host's generators must all come out alike.
    """
    outcomes = []
    for wrap in (Eager, lambda step: hotloop.fuse(step, **options)):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        s = make()
        step = wrap(s.step)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = drive(step, s)
        draws = np.random.rand(), random.random()
        outcomes.append(((result, state_of(s), draws), printed.getvalue()))
    (expected, text), (actual, our_text) = outcomes
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5, check_dtype=False)
    assert our_text == text
    return step


class Eager:
    """Has `run` as the docs define it: that many calls, with their results stacked."""

    def __init__(self, step):
        self._step = step

    def __call__(self, *args):
        return self._step(*args)

    def run(self, *args, steps=None):
        results = [self(*(x[i] for x in args)) for i in range(steps or len(args[0]))]
        return tree_map(
            lambda *xs: None if xs[0] is None else torch.stack(list(map(_kept, xs))), *results
        )


def calls_and_runs(step, s):
    """Single steps and runs in turn, on `batches`."""
    xs, ys = batches(20)
    first = [step(xs[i].clone(), ys[i]) for i in range(3)]
    return first, step.run(xs[3:12], ys[3:12]), step(xs[12], ys[12]), step.run(xs[13:], ys[13:])
