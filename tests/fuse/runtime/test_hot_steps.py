"""A step that has been called often runs generated code, and still does just what eager would."""

import collections
import contextlib
import copy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim

import hotloop
from hotloop._fuse import audit, driver
from hotloop._fuse.host import dict_versions, tensor_words, words
from support.fusing import (
    Twins,
    assert_close,
    assert_same,
    batches,
    heat,
    matches_eager,
    plain,
    regression,
    state_of,
)

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.fixture(params=["by words", "plainly"])
def either_check(request, monkeypatch):
    """The second is how another interpreter, or an unfamiliar torch, is checked."""
    found = (words._version_at, words._lengths_at, words._fields_at, tensor_words.tensor_fields)
    if request.param == "plainly":
        for module in (words, tensor_words):
            monkeypatch.setattr(module, "IS_SUPPORTED", False)
        monkeypatch.setattr(dict_versions, "_sees_every_write", lambda: False)
    for each in found:
        each.cache_clear()
    yield
    for each in found:
        each.cache_clear()


class Scale:
    __slots__ = ("value",)

    def __call__(self):
        return self.value


class Doubled(Scale):
    __slots__ = ()

    def __call__(self):
        return 2 * self.value


def readings():
    s = SimpleNamespace(tensor=torch.arange(4.0).view(2, 2).clone(), base=torch.ones(3))
    s.view, s.scale, s.inner, s.items, s.empty = s.base[1:], Scale(), Inner(), [1.0, 2.0], []
    s.ordered, s.scale.value = collections.OrderedDict(a=1.0, b=2.0), 3.0
    s.parameter, s.helper = nn.Parameter(torch.ones(2)), lambda: 1.0

    def step(x):
        numbers = s.scale(), s.inner.value, s.items[1], len(s.empty), s.helper()
        flags = s.tensor.requires_grad, s.parameter.requires_grad, s.parameter.grad is None
        first = next(iter(s.ordered.values()))
        with torch.no_grad():
            return s.tensor * x.sum(), s.view * first, s.parameter + sum(numbers), flags

    s.step = step
    return s


class Inner:
    def __init__(self):
        self.value = 1.0


def data(view):
    return lambda s: setattr(s.tensor, "data", view(s.tensor.data))


CHANGES = {
    "memory": data(lambda x: x + 1),
    "strides": lambda s: s.tensor.t_(),
    "shape": data(lambda x: x[:1]),
    "axes": lambda s: s.tensor.unsqueeze_(0),
    "offset": lambda s: s.view.as_strided_((2,), (1,), 0).mul_(torch.arange(2)),
    "dtype": data(lambda x: x.view(torch.int32)),
    "storage": lambda s: (s.tensor.untyped_storage().resize_(1 << 20), s.tensor.add_(1)),
    "swapped": lambda s: torch.utils.swap_tensors(s.parameter, nn.Parameter(torch.zeros(2))),
    "learning": lambda s: s.tensor.requires_grad_(),
    "frozen": lambda s: s.parameter.requires_grad_(False),
    "gradient": lambda s: setattr(s.parameter, "grad", torch.ones(2)),
    "slot": lambda s: setattr(s.scale, "value", 4.0),
    "class": lambda s: setattr(s.scale, "__class__", Doubled),
    "attribute": lambda s: setattr(s.inner, "value", 5.0),
    "whole dict": lambda s: setattr(s.inner, "__dict__", {"value": 5.0}),
    "item": lambda s: s.items.reverse(),
    "filled": lambda s: s.empty.append(0),
    "order": lambda s: s.ordered.move_to_end("a"),
    "code": lambda s: setattr(s.helper, "__code__", (lambda: 7.0).__code__),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(either_check, change):
    s = readings()
    fused = hotloop.fuse(s.step)
    heat(fused, X[0])
    CHANGES[change](s)
    assert_close(fused(X[0]), s.step(X[0]))
    assert fused.recordings == 2


def test_something_deleted_gives_an_error_and_not_the_old_result(either_check):
    s = readings()
    fused = hotloop.fuse(s.step)
    heat(fused, X[0])
    s.items.pop()
    with pytest.raises((IndexError, hotloop.HotloopError), match="out of range"):
        fused(X[0])


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        *(torch.no_grad, torch.inference_mode, lambda: default_dtype(torch.float64)),
        *(lambda: torch.autocast("cpu"), lambda: torch.device("cpu")),
    ],
)
def test_a_mode_is_noticed(mode):
    def step(x):
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return x + 1, torch.ones(2), flags, torch.is_autocast_enabled("cpu")

    fused = hotloop.fuse(step)
    heat(fused, X[0])
    with mode():
        for _ in range(12):
            assert_same(fused(X[1]), step(X[1]))
    assert_same(fused(X[2]), step(X[2]))
    assert fused.recordings == 2


def test_other_arguments_are_noticed():
    def step(x, scale=2.0):
        return x[0] * scale

    fused, x = hotloop.fuse(step), X[0, :4]
    others = [(x.T,), (X[0],), (x.double(),), (torch._neg_view(x),), ([x],), (x, 3.0), (x, x)]
    for args in others:
        heat(fused, x)
        assert_same(fused(*args), step(*args))
    assert_same(fused(x, scale=5.0), step(x, 5.0))


def test_an_argument_that_shares_memory_with_the_state_is_refused():
    total = torch.zeros(8)
    fused = hotloop.fuse(lambda x: total[:4].add_(x).sum())
    heat(fused, torch.ones(4))
    before = total.clone()
    with pytest.raises(hotloop.HotloopError, match="shares its memory"):
        fused(total[2:6])
    assert_same(total, before)


def test_disabling_takes_effect(monkeypatch):
    fused = hotloop.fuse(lambda x: x * 2)
    heat(fused, X[0])
    monkeypatch.setenv("HOTLOOP_DISABLE", "1")
    monkeypatch.setattr(fused, "__wrapped__", lambda x: "eager")
    assert fused(X[0]) == "eager"


def test_every_step_that_draws_is_still_verified(monkeypatch):
    verify, verified = driver.verified_step, []
    monkeypatch.setattr(driver, "verified_step", lambda *x: verified.append(x) or verify(*x))
    fused = hotloop.fuse(lambda x: x + torch.randn(4), verify=True)
    for _ in range(6):
        fused(X[0])
    assert len(verified) == 6


def test_results_are_new_each_time():
    def step(x):
        doubled = x * 2
        return doubled, doubled, doubled.T, x, x.sum().item(), (x.sum() > 0).item()

    fused = hotloop.fuse(step)
    heat(fused, X[0].abs())
    assert_close([fused(x.abs()) for x in X], [step(x.abs()) for x in X])


def test_draws_are_those_of_a_run():
    fused = hotloop.fuse(lambda: torch.randn(3))
    heat(fused)
    torch.manual_seed(0)
    single = torch.stack([fused() for _ in range(5)]), torch.rand(1)
    torch.manual_seed(0)
    assert_same(single, (fused.run(steps=5), torch.rand(1)))


def test_a_graph_that_saved_a_parameter_sees_the_update():
    s = plain()
    fused = hotloop.fuse(s.step)
    heat(fused, X[0], Y[0])
    loss = s.error(X[0], Y[0])
    fused(X[0], Y[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def warmed(make=lambda: plain(optim.SGD)):
    """Twins whose gradients' tensors are being reused."""
    twins = Twins(make)
    for i in range(24):
        twins(X[i % 8], Y[i % 8])
    return twins, twins.ours.model[0].weight


def test_gradients_that_nobody_holds_are_reused():
    twins, weight = warmed()
    weight.grad.add_(0)
    identities = set()
    for x, y in zip(X, Y, strict=True):
        twins.fused(x, y)
        identities.add((id(weight.grad), weight.grad.data_ptr()))
    assert len(identities) == 1


def in_a_graph(grad):
    factor = torch.ones_like(grad, requires_grad=True)
    total = (factor * grad).sum()
    return lambda: torch.autograd.grad(total, factor)[0]


def as_anothers_gradient(grad):
    other = torch.zeros_like(grad)
    other.grad = grad
    return lambda: other.grad


def held(keep, read=lambda x: x):
    def hold(grad):
        kept = keep(grad)
        return lambda: read(kept)

    return hold


@pytest.mark.parametrize(
    "hold",
    [
        *map(held, [lambda x: x, lambda x: x.data, lambda x: x[:], torch.Tensor.detach, copy.copy]),
        held(torch.Tensor.numpy, torch.from_numpy),
        held(np.from_dlpack, torch.tensor),
        held(torch.Tensor.untyped_storage, lambda x: torch.empty(0).set_(x).view(8, 4)),
        in_a_graph,
        as_anothers_gradient,
    ],
)
@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_gradient_that_is_kept_keeps_its_values(hold, is_cleared):
    twins, weight = warmed()
    expected, read = weight.grad.clone(), hold(weight.grad)
    for i in range(3):
        if is_cleared:
            twins.both(lambda s: s.optimizer.zero_grad())
        twins(X[i], Y[i])
    twins.run(X, Y)
    assert_same(read(), expected)


def test_a_weak_reference_never_sees_a_later_gradient():
    twins, weight = warmed()
    expected, reference = weight.grad.clone(), weakref.ref(weight.grad)
    twins(X[0], Y[0])
    assert reference() is None or torch.equal(reference(), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "grad", torch.ones_like(x)),
        lambda x: setattr(x.grad, "data", torch.ones_like(x)),
        lambda x: x.grad.resize_(2),
        lambda x: x.grad.requires_grad_(),
        lambda x: x.grad.share_memory_(),
    ],
)
def test_a_gradient_that_was_tampered_with_is_replaced(change):
    twins, weight = warmed()
    twins.both(lambda s: change(s.model[0].weight))
    twins(X[0], Y[0])
    assert not weight.grad.requires_grad


def test_a_failed_check_leaves_the_gradients_and_the_generator():
    def make():
        s = regression(optim.SGD)

        def step(x, y):
            loss = s.descend(s.error(x, y) + 0 * torch.rand(()))
            if not loss.isfinite():
                raise ValueError("diverged")
            return loss

        s.step = step
        return s

    twins, _ = warmed(make)
    before = state_of(twins.ours), torch.get_rng_state()
    with pytest.raises(hotloop.HotloopError, match="changed nothing"):
        twins.fused(X[0] * torch.nan, Y[0])
    assert_same((state_of(twins.ours), torch.get_rng_state()), before)


def alternating():
    s = regression(optim.SGD)
    s.count, s.marks = 0, torch.zeros(())
    s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.99)

    def step(x, y, weight=1.0):
        s.count += 1
        loss = s.descend(s.error(x, y) * weight)
        s.scheduler.step()
        if s.count % 3 == 0 and s.count < 50:
            s.marks += loss
        if not loss.isfinite():
            raise ValueError("diverged")
        return loss, loss.item(), s.count

    s.step = step
    return s


def test_a_run_whose_variants_take_turns_matches_eager():
    twins, (xs, ys) = Twins(alternating), batches(70)
    twins.run(xs[:30], ys[:30])
    twins(xs[0], ys[0])
    twins.run(xs[30:], ys[30:])


def test_variants_that_take_turns_get_each_steps_own_number():
    eager, ours, (xs, ys) = *(torch.manual_seed(0) and alternating() for _ in "ab"), batches(30)
    weights = [1 / (1 + i) for i in range(30)]
    expected = torch.stack([eager.step(*x)[0] for x in zip(xs, ys, weights, strict=True)])
    assert_close(hotloop.fuse(ours.step).run(xs, ys, hotloop.each(weights))[0], expected)
    assert_close(state_of(ours), state_of(eager))


def test_a_failure_among_turns_names_its_step_and_keeps_those_before():
    twins, (xs, ys) = Twins(alternating), batches(30)
    xs[25] = torch.nan
    for x, y in zip(xs[:25], ys, strict=False):
        twins.eager.step(x, y)
    with pytest.raises(hotloop.HotloopError, match="step 25"):
        twins.fused.run(xs, ys)
    twins.compare()


@pytest.mark.parametrize("many", [False, True])
def test_hot_steps_are_audited(monkeypatch, many):
    s, layer = SimpleNamespace(count=0), nn.ReLU()

    def step(x):
        s.count += 1
        return x + 1 if many and s.count % 2 else layer(x)

    # Time passes only as the clock is read, so an audit is due after some hundreds of steps.
    ticks = iter(range(10**9))
    monkeypatch.setattr("hotloop._fuse.executor.perf_counter", ticks.__next__)
    monkeypatch.setattr(audit.AuditClock, "__init__", lambda x, *_: setattr(x, "left", 50))
    fused = hotloop.fuse(step)
    call = (lambda: fused.run(X)) if many else (lambda: fused(X[0]))
    for _ in range(12):
        call()
    monkeypatch.setattr(torch, "relu", torch.tanh)  # where no guard looks
    with pytest.raises(hotloop.HotloopError, match="no longer does what was compiled"):
        collections.deque((call() for _ in range(200)), 0)


def test_host_calls_and_branches_match_eager():
    def make():
        s = regression(optim.SGD)
        s.log, s.calls, rows = [], 0, np.random.randn(50, 5).astype(np.float32)

        @hotloop.host
        def sample():
            s.calls += 1
            batch = torch.from_numpy(rows[np.random.randint(50, size=6)])
            # Now and then the same values come in another layout.
            x = batch[:, :4] if s.calls % 7 == 6 else batch[:, :4].clone()
            return x, batch[:, 4:].clone()

        def step():
            x, y = sample()
            loss = s.descend(s.error(x, y) * (2 if y.sum() > 0 else 1))
            s.log.append((loss.item(), loss))
            return loss

        s.step = step
        return s

    matches_eager(make, lambda step, s: ([step() for _ in range(40)], step.run(steps=20)))


def storing():
    s = regression(optim.SGD)
    s.kept, s.belief = None, None

    def step(x, y):
        s.belief = torch.distributions.Normal(s.model(x).detach(), 1.0)
        s.kept = {"batch": x, "loss": s.descend(s.error(x, y)).item()}
        return s.belief.log_prob(y)

    s.step = step
    return s


def test_what_a_step_stores_is_new_each_time():
    twins, stored = Twins(storing), []
    heat(twins, X[0], Y[0])
    for x, y in zip(X, Y, strict=True):
        twins(x, y)
        stored.append([(s.belief.loc, s.kept) for s in (twins.ours, twins.eager)])
    assert_close(*zip(*stored, strict=True))
    twins.both(lambda s: setattr(s, "kept", None))
    twins(X[0], Y[0])


def test_a_copy_that_a_hot_step_stored_is_not_taken_for_its_original():
    s, x = storing(), X[0].clone()
    heat(hotloop.fuse(s.step), x, Y[0])
    x.zero_()  # in eager torch, this changes `s.kept` too
    with pytest.raises(hotloop.HotloopError, match="share memory with an argument"):
        hotloop.fuse(lambda: s.kept["batch"] + 1)()


def test_an_argument_may_go_unused():
    fused = hotloop.fuse(lambda unused, x: x * 2)
    heat(fused, Y[0], X[0])
    assert_same(fused(Y[1], X[1]), X[1] * 2)


def test_a_change_is_noticed_in_an_object_that_also_changes_harmlessly():
    def make():
        s = plain()
        s.settings = settings = SimpleNamespace(scale=1.0, shift=0.0, power=2, unread=0)
        s.step = lambda x, y: s.descend(
            s.error(x * settings.scale + settings.shift, y) ** settings.power
        )
        return s

    twins, (xs, ys) = Twins(make), batches(1)
    for name, value in [("unread", 1), ("unread", 2), ("power", 1), ("unread", 3), ("scale", 2.0)]:
        twins.both(lambda s, name=name, value=value: setattr(s.settings, name, value))
        twins(xs[0], ys[0])
        heat(twins, xs[0], ys[0])
