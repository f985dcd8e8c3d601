"""Less usual ways to reach state, and ordinary code that reads values which can't change."""

import copy
import enum
import functools
import importlib
import math
import sys
import types
import warnings
import weakref

import pytest
import torch
from torch import distributions, nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hotloop
from support.fusing import Twins, assert_close, assert_same, batches, refused, regression
from support.processes import finish, started

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


class Config:
    value = 2.0


def through_a_proxy(owner):
    proxy = weakref.proxy(owner)
    return lambda: proxy.value, functools.partial(setattr, owner, "value")


def on_an_atom(owner):
    owner.value_of = 2.0
    return lambda: owner.value_of, functools.partial(setattr, owner, "value_of")


def in_a_cache(size):
    source = [2.0]
    read = functools.lru_cache(size)(lambda: source[0])
    read()

    def change(x):
        source[0] = x
        read.cache_clear()
        read()

    return read, change


def imported(read):
    module = sys.modules["fused_corner"] = types.ModuleType("fused_corner")
    module.corner = 2.0
    return read, functools.partial(setattr, module, "corner")


@pytest.mark.parametrize(
    "state",
    [
        lambda: through_a_proxy(Config()),
        lambda: through_a_proxy(type("Settings", (Config,), {})),
        lambda: on_an_atom(type("Rate", (float,), {})(1)),
        lambda: on_an_atom(enum.Enum("Task", "walk").walk),
        lambda: in_a_cache(None),
        lambda: in_a_cache(4),
        lambda: imported(lambda: importlib.import_module("fused_corner").corner),
    ],
)
def test_a_change_to_hidden_state_takes_effect(state):
    read, change = state()
    fused = hotloop.fuse(lambda x: x * read())
    assert_same(fused(X), X * 2)
    for value in (3.0, 4.0, 5.0):
        change(value)
        assert_same(fused(X), X * value)


def test_a_full_cache_may_drop_items():
    rate = functools.lru_cache(1)(lambda name: len(name))
    fused = hotloop.fuse(lambda x, name: x * rate(name))
    for name in ("a", "bb", "a"):
        assert_same(fused(X, name), X * len(name))


def test_the_type_of_an_item_is_a_number():
    def step(x):
        values = x.sum().item(), float(x.sum()), 1.5, x.argmax().item(), x
        return [x * (type(value) is float) + (type(value) is int) for value in values]

    assert_same(hotloop.fuse(step)(X), step(X))


@pytest.mark.parametrize(
    ("step", "rewrite"),
    [
        (lambda s: X * ((s.model(X).sum() > 0).item() is True), "without `is`"),  # here
        (lambda s: X * s.model[0].bias._version, "outside"),  # here
        (lambda s: s.average.update_parameters(s.model), "lerp_"),  # here
        (lambda s: X * __import__("math").pi, "import_module"),  # here
        (lambda s: s.norm(X[0]), "momentum"),  # here
        (lambda s: checkpoint(s.model, X, use_reentrant=False), "directly"),  # here
        (lambda s: setattr(s.proxy, "value", s.proxy.value + 1), "outside"),  # here
        (lambda s: X[torch.rand(8) > 0.5], "shape"),  # here
        (lambda s: X[torch.ones(8).mul_(X[:, 0, 0]) > 0], "shape"),  # here
        (lambda s: X[torch.zeros(8).index_fill_(0, Y.argmax() % 8, 1) > 0], "shape"),  # here
        (lambda s: 1 if torch.zeros(2).copy_(X[0, 0, :2])[0] else 2, "torch.where"),  # here
    ],
)
def test_a_refusal_has_the_line_and_a_rewrite(step, rewrite):
    s, config = regression(), Config()
    s.average, s.norm = optim.swa_utils.AveragedModel(s.model), nn.BatchNorm1d(4, momentum=None)
    s.proxy = weakref.proxy(config)
    refused(lambda: step(s), s, match=rewrite)
    assert config.value == 2


def off_diagonal(z):
    return (z @ z.T)[~torch.eye(6, dtype=torch.bool)].view(6, 5).logsumexp(1)


def same_label(z):
    labels = torch.cat([torch.arange(3)] * 2)
    mask = (labels[None] == labels[:, None]).fill_diagonal_(False)
    scores = z @ z.T
    scores[mask] *= 2
    return scores[:, labels > 0].sum() + scores[torch.where(mask)].square()


def gaussian(z):
    covariance = z.T @ z + torch.eye(4)
    return distributions.MultivariateNormal(z[0], covariance_matrix=covariance).log_prob(z)


@pytest.mark.parametrize(
    "loss",
    [
        *(off_diagonal, same_label, gaussian),
        lambda z: torch.cov(z.T),
        lambda z: z + z[torch.where(torch.arange(6) > 9)].sum(),
        lambda z: sum(z[i] * int(i) for i in torch.arange(3)),
    ],
)
def test_losses_that_read_only_constants_or_validate(loss):
    def make():
        s = regression(optim.SGD)
        s.step = lambda x, y: s.descend(loss(x * s.model(x)).mean())
        return s

    Twins(make).exercise(X, Y)


@pytest.mark.parametrize("bad", [[[1.0, 0.5], [0.0, 1.0]], [[1.0, 2.0], [2.0, 1.0]]])
def test_a_covariance_is_validated_on_every_step(bad):
    fused = hotloop.fuse(lambda x: distributions.MultivariateNormal(x[0], x).entropy())
    fused(torch.eye(2))
    with pytest.raises(hotloop.InputError, match="covariance_matrix of MultivariateNormal"):
        fused(torch.tensor(bad))


def test_a_moving_write_position_is_an_input():
    def make():
        s = types.SimpleNamespace(rows=torch.zeros(12, 4), marks=torch.zeros(12).long())

        def step(x, at):
            s.rows[at : at + 2] = x[:2]
            s.rows[at - 5] = x[2].double()
            s.marks[at] = at * 1.5
            return s.rows.sum() * torch.tensor(at / 2)

        s.step = step
        return s

    twins = Twins(make)
    for at in range(4):
        twins(X[at], at)
    recordings = twins.fused.recordings
    for at in range(4, 11):
        twins(X[at % 8], at)
    assert twins.fused.recordings == recordings
    with pytest.raises(hotloop.InputError):
        twins.fused(X[0], 12)
    twins.compare()


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_verify_allows_a_gradient_that_is_all_rounding(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))
    optimizer = kind(model.parameters(), 1e-4, momentum=0.9)

    def step(x, y):
        loss = F.mse_loss(model(x), y, reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    x, y = torch.randn(4, 16, 3, 8, 8), 10 * torch.randn(4, 16, 2)
    first = F.mse_loss(model(x[0]), y[0], reduction="sum")
    assert_close(hotloop.fuse(step, verify=True).run(x, y)[0], first)


def test_changes_are_noticed_after_many_calls_too():
    class Settings:
        __slots__ = ("shift",)

    settings, scales, layer = Settings(), {"x": 2.0}, torch.nn.Dropout(1.0).eval()
    settings.shift = 1.0
    fused = hotloop.fuse(lambda x: layer(x) * scales["x"] + settings.shift)
    changes = [
        (lambda: None, 7),
        (lambda: scales.update(x=4.0), 13),
        (lambda: setattr(settings, "shift", 5.0), 17),
        (layer.train, 5),
    ]
    for change, expected in changes:
        change()
        assert [fused(torch.tensor(3.0)).item() for _ in range(30)] == [expected] * 30


def test_a_scheduled_deviation_is_an_input():
    fused = hotloop.fuse(lambda x, std: torch.distributions.Normal(x, std).log_prob(2 * x))
    for std in (1.0, 0.9, 0.8, 0.7, 0.6, 0.5):
        expected = -0.5 * (X[0] / std) ** 2 - math.log(std * math.sqrt(2 * math.pi))
        torch.testing.assert_close(fused(X[0], std), expected)
    assert fused.recordings == 3


def test_explain_names_the_line_that_uses_a_number():
    fused = hotloop.fuse(lambda x, c: x * math.exp(c))
    for c in (1.0, 2.0, 3.0, 4.0):
        fused(X[0], c)
    assert "math.exp(c)" in fused.explain().splitlines()[-1]


def test_a_constant_mask_selects():
    fused = hotloop.fuse(lambda x: x.masked_select(~torch.eye(2, dtype=torch.bool)))
    assert fused(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist() == [2.0, 3.0]


def test_a_loss_without_its_backward_pass_warns():
    model = torch.nn.Linear(4, 1)
    with pytest.warns(RuntimeWarning, match="fuse the whole step"):
        hotloop.fuse(lambda x: model(x).sum())(X[0])
    with warnings.catch_warnings(action="error"), torch.no_grad():
        hotloop.fuse(lambda x: model(x).sum())(X[0])


@pytest.mark.parametrize("many", [False, True])
def test_a_kept_argument_that_is_refilled_is_refused(many):
    s = types.SimpleNamespace(previous=torch.zeros(2))

    def step(x):
        change, s.previous = x - s.previous, x
        return change

    fused = hotloop.fuse(step)
    call, obs = (fused.run, torch.ones(1, 2)) if many else (fused, torch.ones(2))
    assert call(3 * obs).flatten().tolist() == [3, 3]
    assert call(obs).flatten().tolist() == [-2, -2]
    with pytest.raises(hotloop.HotloopError, match=r"`s.previous`, .* with an argument"):
        call(obs.fill_(5))
    s.previous = torch.ones(2)
    assert call(obs).flatten().tolist() == [4, 4]


def test_one_tensor_under_two_names_may_not_be_changed_through_one():
    s = types.SimpleNamespace(total=torch.zeros(2), shown=torch.zeros(2))

    def step(x):
        s.total = s.shown = s.total + x

    fused = hotloop.fuse(step)
    fused(torch.ones(2))
    fused(torch.ones(2))
    s.shown.zero_()
    with pytest.raises(hotloop.HotloopError, match=r"memory with `s.shown`"):
        fused(torch.ones(2))


def keep_the_argument(s, x):
    s.a = x


def keep_one_twice(s, x):
    s.a = s.b = x * 2


def keep_a_row(s, x):
    s.a = s.table[0]


@pytest.mark.parametrize(
    ("keep", "use"),
    [
        (keep_the_argument, lambda s: s.a.add_(1)),
        (keep_one_twice, lambda s: s.a.add_(1) + s.b),
        (keep_a_row, lambda s: s.table.add_(1).sum() + s.a),
    ],
)
def test_another_function_may_not_change_what_was_stored_as_one(keep, use):
    s = types.SimpleNamespace(a=torch.zeros(2), b=torch.zeros(2), table=torch.zeros(3, 2))
    hotloop.fuse(lambda x: keep(s, x))(torch.ones(2))
    fused = hotloop.fuse(lambda: use(s))
    with pytest.raises(hotloop.HotloopError, match="clone"):
        fused()
    s.a, s.b = torch.ones(2), torch.ones(2)
    expected = use(copy.deepcopy(s))
    assert_same(fused(), expected)


def test_a_kept_argument_may_not_be_changed_in_place():
    s = types.SimpleNamespace(previous=torch.ones(2))

    def step(x):
        half, s.previous = s.previous.mul_(0.5), x  # here
        return x - half

    refused(step, s, torch.ones(2), match="clone")


def test_a_process_may_start_xla_in_its_first_call():
    program = """
import torch, hotloop
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
@hotloop.fuse(backend="xla")
def update(x):
    model(x).sum().backward()
    optimizer.step()
update(torch.ones(3, 2))
print(model.bias.grad.item())
"""
    unset = dict.fromkeys(["TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY"])
    with started(sys.executable, "-c", program, **unset) as process:
        assert finish(process).stdout == "3.0\n"
