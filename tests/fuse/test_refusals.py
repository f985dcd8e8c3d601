"""What a program can't repeat is refused, with the line at fault, and changes nothing."""

import io
import itertools
import random
import sys
import types
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hotloop
from support.fusing import assert_same, batches, refused, regression

pytestmark = pytest.mark.host_independent


def test_a_refusal_after_a_first_step_says_that_it_stands():
    s = SimpleNamespace(total=torch.zeros(()), started=False)

    def step():
        s.total.add_(len(range(s.total.long())) if s.started else 1)
        s.started = True

    with pytest.raises(hotloop.HotloopError, match="at step 1; the steps before it stand"):
        hotloop.fuse(step).run(steps=3)
    assert s.total == 1


X, Y = batches(8)


def with_batch_norm():
    s = regression()
    s.model.insert(2, nn.BatchNorm1d(8, affine=False))
    s.step = lambda x, y: s.descend(s.error(x, y))
    return s


# Each of these runs after a step has been taken, which must then be undone.
def caught_read(s, loss):
    try:
        return [0, 1][loss.long()]  # here
    except Exception:
        return loss


def detour(s, loss):
    return torch.from_numpy(loss.numpy() + np.ones(1))  # here


def detour_in_a_hook(s, loss):
    out = s.model(X[0])
    out.register_hook(lambda grad: torch.tensor(grad.tolist()))  # here
    out.sum().backward()


def indexed_by_a_list_of_tensors(s, loss):
    return X[:, [loss.long() * 0]]  # here


def split_at_a_tensor(s, loss):
    return X.tensor_split(loss.long().view(1))  # here


def old_constructor(s, loss):
    return torch.FloatTensor([loss])  # here


def saved(s, loss):
    torch.save(loss, io.BytesIO())  # here


def counted_size(s, loss):
    s.count += 1
    return loss * torch.ones(s.count).sum()  # here


def formatted(s, loss):
    return f"{loss:.3f}"  # here


def seeded(s, loss):
    torch.manual_seed(0)  # here


def looped_iterator(s, loss):
    for index in s.indices:  # here
        return loss * index
    return None


def masked(s, loss):
    return X[loss * X > 0]  # here


def unknown_operation(s, loss):
    return torch.linalg.eigvals(X[0, :4] * loss)  # here


def half(s, loss):
    return loss.half()  # here


def autocast(s, loss):
    with torch.autocast("cpu"):
        return s.model(X[0])  # here


def growing(s, loss):
    s.seen = torch.cat([s.seen, loss.view(1)])  # here


def new_parameter(s, loss):
    s.model.extra = nn.Parameter(loss * 2)  # here


def two_names_for_one_tensor(s, loss):
    s.seen.add_(1)
    s.seen = s.other_name = loss.view(1) * 2  # here


def old_history(s, loss):
    (s.derived * 2).sum().backward()  # here


def hook_added(s, loss):
    s.model[0].weight.register_hook(torch.neg)  # here


def unknown_optimiser(s, loss):
    s.other.step(lambda: loss)  # here


def out_of_range(s, loss):
    return X[torch.tensor([8])]  # here


def own_mistake(s, loss):
    return s.misspelt  # here


@pytest.mark.parametrize(
    ("hazard", "rewrite"),
    [
        *((x, "return it") for x in (caught_read, indexed_by_a_list_of_tensors)),
        *((x, "return it") for x in (split_at_a_tensor, old_constructor)),
        (saved, "new BytesIO"),
        *((x, "Sample at the start") for x in (detour, detour_in_a_hook)),
        (counted_size, "keep it in a tensor"),
        *((x, "outside the fused") for x in (formatted, seeded)),
        (looped_iterator, "pass it as an argument"),
        (masked, "shape"),
        (unknown_operation, "eig|complex"),
        *((x, "float32") for x in (half, autocast)),
        (growing, "fixed size"),
        (new_parameter, "Update it in place"),
        (two_names_for_one_tensor, "clone"),
        (old_history, "detach"),
        (hook_added, "Register it once"),
        (unknown_optimiser, "steps LBFGS"),
        (out_of_range, "out of bounds"),
        (own_mistake, "AttributeError"),
    ],
)
def test_what_cannot_be_repeated_is_refused_and_nothing_changes(hazard, rewrite, capsys):
    s = with_batch_norm()
    s.count, s.log, s.array = 0, [], np.zeros(2)
    s.rng, s.loader, s.indices = np.random.default_rng(0), (x for x in X), itertools.count()
    s.seen, s.derived = torch.zeros(1), s.model[0].bias.exp()
    s.other = optim.LBFGS(s.model.parameters())
    draws = random.getstate(), np.random.get_state()[1:3], s.rng.bit_generator.state

    def step(x, y):
        return hazard(s, s.step(F.dropout(x), y))

    refused(step, s, X[0], Y[0], match=rewrite)
    after = random.getstate(), np.random.get_state()[1:3], s.rng.bit_generator.state
    np.testing.assert_equal(after, draws)
    assert (s.array[0], capsys.readouterr().out) == (0, "")
    assert_same(next(s.loader), X[0])
    assert sys.getprofile() is None
    assert type(getattr) is types.BuiltinFunctionType


def test_recording_on_every_call_warns():
    values = [torch.zeros(())]
    fused = hotloop.fuse(lambda x: x * sum(values))
    with pytest.warns(RuntimeWarning, match="recorded anew.*values changed"):
        for _ in range(5):
            values.append(torch.ones(()))
            fused(X)


class Config:
    value = 2.0


@pytest.mark.parametrize(
    ("step", "rewrite"),
    [
        (lambda s: X * ((s.model(X).sum() > 0).item() is True), "without `is`"),  # here
        (lambda s: X * s.model[0].bias._version, "outside"),  # here
        (lambda s: X * __import__("math").pi, "import_module"),  # here
        (lambda s: checkpoint(lambda: torch.seed(), use_reentrant=False), "directly"),  # here
        (lambda s: setattr(s.proxy, "value", str(s.model(X).shape)), "outside"),  # here
        (lambda s: X[torch.rand(8) > 0.5], "shape"),  # here
        (lambda s: X[torch.ones(8).mul_(X[:, 0, 0]) > 0], "shape"),  # here
        (lambda s: X[torch.zeros(8).index_fill_(0, Y.argmax() % 8, 1) > 0], "shape"),  # here
    ],
)
def test_a_refusal_has_the_line_and_a_rewrite(step, rewrite):
    s, config = regression(), Config()
    s.proxy = weakref.proxy(config)
    refused(lambda: step(s), s, match=rewrite)
    assert config.value == 2


def test_a_loss_without_its_backward_pass_warns():
    model = torch.nn.Linear(4, 1)
    with pytest.warns(RuntimeWarning, match="fuse the whole step"):
        hotloop.fuse(lambda x: model(x).sum())(X[0])
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        hotloop.fuse(lambda x: model(x).sum())(X[0])


def test_one_error_lists_every_blocker_with_its_line():
    s = regression()

    def step(x, y):
        errors = (s.model(x) - y)[y > 0]
        s.log = torch.linalg.eigvals(x[:4]).numel()
        sizes = range(int(errors.sum().abs()))
        s.descend(errors.mean() + x.half().sum())
        return len(sizes)

    with pytest.raises(hotloop.HotloopError) as caught:
        hotloop.fuse(step)(X[0], Y[0])
    lines = str(caught.value).splitlines()
    for line, source in zip(lines, ["[y > 0]", "eigvals", "range(int(", "half()"], strict=False):
        assert source in line
    assert len(lines) == 4


def test_a_blocker_in_an_optimiser_is_named_by_its_class():
    weight = nn.Parameter(torch.ones(4, 4))
    optimizer = optim.Muon([weight])
    with pytest.raises(hotloop.HotloopError, match="steps Muon"):
        hotloop.fuse(lambda: (weight.sum().backward(), optimizer.step()))()
