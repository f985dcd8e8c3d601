"""`hotloop.fuse` against eager torch: calls, results, gradients and optimisers."""

import copy
import dataclasses
import os
import pickle
import signal
import threading
import warnings
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import hotloop
from support.fusing import Twins, assert_close, assert_same, batches, mlp, regression, state_of

pytestmark = pytest.mark.host_independent
X, Y = batches(8)
on_both_back_ends = pytest.mark.parametrize("backend", ["native", "xla"])


def plain(optimizer=optim.Adam, **options):
    s = regression(optimizer, **options)
    s.step = lambda x, y: s.descend(s.error(x, y))
    return s


@on_both_back_ends
def test_steps_match_eager_and_share_one_program(backend):
    twins = Twins(plain, backend=backend)
    twins.exercise(X, Y)
    assert f"back end: {backend}" in twins.fused.explain()
    assert twins.fused.compilations == 1
    assert twins.fused.recordings == 2


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "fused": True}),
        (optim.Adam, {"lr": torch.tensor(0.02)}),
        (optim.AdamW, {"foreach": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ],
)
def test_optimiser_state_is_what_torch_would_make(optimizer, options):
    twins = Twins(lambda: plain(optimizer, **options))
    twins.exercise(X, Y)
    twins.both(lambda s: s.step(X[0], Y[0]))
    twins(X[1], Y[1])


def test_groups_a_shared_parameter_and_uneven_step_counts():
    def make():
        s = regression()
        first, last = s.model[0], s.model[2]
        s.a = optim.Adam([{"params": first.parameters(), "lr": 0.1}, {"params": [last.bias]}])
        s.b = optim.SGD(last.parameters(), lr=0.05, momentum=0.5)

        def step(x, y):
            s.model.zero_grad()
            s.error(x, y).backward()
            s.a.step()
            s.b.step()

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    twins.both(lambda s: s.a.state[s.model[0].bias]["step"].add_(50))
    twins.run(X, Y)


def test_closures_hooks_and_subclasses_of_optimisers_run():
    class Clipped(optim.Adam):
        def step(self, closure=None):
            loss = super().step(closure)
            for parameter in self.param_groups[0]["params"]:
                parameter.data.clamp_(-0.3, 0.3)
            return loss

    def make():
        s = regression(Clipped)
        s.total = torch.zeros(())
        s.optimizer.register_step_post_hook(lambda *_: s.total.add_(s.model[2].bias.data[0]))

        def step(x, y):
            def closure():
                s.optimizer.zero_grad()
                loss = s.error(x, y)
                loss.backward()
                return loss

            return s.optimizer.step(closure)

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def test_an_optimiser_of_tensor_operations_is_recorded_as_it_is():
    class Sign(optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state["m"] = torch.zeros_like(p)
                    p.sub_(state["m"].lerp_(p.grad, 0.1).tanh(), alpha=group["lr"])

    Twins(lambda: plain(Sign)).exercise(X, Y)


@pytest.mark.parametrize("schedule", ["exponential", "cycle"])
def test_a_scheduler_goes_on_without_warnings_compiles_or_recordings(schedule):
    def make():
        s = plain()
        if schedule == "cycle":  # it moves the betas too
            s.scheduler = optim.lr_scheduler.OneCycleLR(s.optimizer, 0.1, total_steps=20)
        else:
            s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.7)
        return s

    twins = Twins(make)
    with warnings.catch_warnings(action="error"):
        for x, y in zip(X, Y, strict=True):
            twins(x, y)
            twins.both(lambda s: s.scheduler.step())
    assert twins.fused.compilations == 1
    assert twins.fused.recordings <= 3


@pytest.mark.parametrize("habit", ["last", "never", "in place", "middle", "outside"])
def test_gradients_carry_over_as_in_eager(habit):
    def make():
        s = regression(optim.SGD)

        def step(x, y):
            if habit == "in place":
                s.optimizer.zero_grad(set_to_none=False)
            s.error(x, y).backward()
            s.optimizer.step()
            if habit in ("last", "middle"):
                s.optimizer.zero_grad()
            if habit == "middle":
                s.model(x).mean().backward()

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    if habit == "outside":
        twins.both(lambda s: s.optimizer.zero_grad())
    twins.both(lambda s: s.error(X[0], Y[0]).backward())
    twins.run(X, Y)


def test_results_and_gradients_are_not_overwritten_by_the_next_call():
    s = regression()
    fused = hotloop.fuse(lambda x, y: (s.descend(s.error(x, y)), s.model[0].weight))
    fused(X[0], Y[0])
    kept = (*fused(X[1], Y[1]), s.model[0].weight.grad)
    copies = [x.clone() for x in kept]
    fused(X[2], Y[2])
    assert_same(list(kept), copies)


def test_a_graph_built_before_a_step_notices_the_change():
    s = plain()
    fused = hotloop.fuse(s.step)
    fused.run(X, Y)
    stale = s.error(X[0], Y[0])
    fused(X[0], Y[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


Batch = namedtuple("Batch", "x y")


def test_nested_arguments_and_results_with_logged_numbers():
    def make():
        s = regression()

        def step(batch, extra):
            loss = s.descend(s.error(batch.x, batch.y) * extra["weights"][0].mean())
            logs = {"item": loss.item(), "float": float(loss), "half": loss.item() / 2 + 1}
            return Batch(loss, [logs, None, 3, int((batch.y > 0).sum())])

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(Batch(X, Y), {"weights": [Y.abs()]})
    logs, _, _, count = twins(Batch(X[0], Y[0]), {"weights": [Y[0]]}).y
    assert [*map(type, logs.values()), type(count)] == [float, float, float, int]
    assert "float" not in globals()


def test_dataclasses_and_keywords_are_arguments():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Pair:
        x: torch.Tensor
        y: torch.Tensor

    fused = hotloop.fuse(lambda *, pair: Pair(pair.x.sum(), pair.y.T * 2))
    result = fused.run(pair=Pair(X, Y))
    assert_close((result.x, result.y), (X.sum((1, 2)), Y.mT * 2))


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


@on_both_back_ends
def test_draws_are_fresh_and_follow_the_seed_however_steps_form_calls(backend):
    fused = hotloop.fuse(lambda: F.dropout(torch.randn(64), 0.5), backend=backend)
    torch.manual_seed(3)
    whole = fused.run(steps=6)
    torch.manual_seed(3)
    assert_same(torch.cat([fused()[None], fused.run(steps=5)]), whole)
    assert len(whole.unique(dim=0)) == 6
    assert not torch.equal(fused.run(steps=6), whole)


def test_draws_follow_their_own_generator():
    generator = torch.Generator().manual_seed(1)
    fused = hotloop.fuse(lambda: torch.rand(4, generator=generator))
    before, first = torch.get_rng_state(), fused.run(steps=2)
    generator.manual_seed(1)
    assert_same(fused.run(steps=2), first)
    assert torch.equal(torch.get_rng_state(), before)


@on_both_back_ends
def test_views_aliases_and_arguments_changed_in_place(backend):
    def make():
        s = SimpleNamespace(flat=torch.randn(30), out=torch.zeros(6, 4))
        s.part, s.turned = s.flat[3:27].view(6, 4), torch.randn(4, 6).T

        def step(x, y):
            x[:, ::2].mul_(y)
            torch.add(s.part, x, out=s.out)
            s.flat[::7] = 0.5
            s.turned.data.lerp_(s.out, 0.3)
            torch._foreach_mul_([s.part[1], s.turned[:, 2]], 0.9)
            fresh = torch.empty(0)
            torch.sum(s.turned, 0, out=fresh)
            return s.part.diagonal().clone(), fresh.unsqueeze_(0), x

        s.step = step
        return s

    twins = Twins(make, backend=backend)
    twins.exercise(X, Y)
    x = X.clone()
    twins.fused.run(x, Y)
    assert_close(x[..., ::2], X[..., ::2] * Y)


def test_tensors_stored_on_an_object_are_carried_and_left_as_eager_would():
    def make():
        s = regression()
        s.cell, s.hidden, s.target = nn.GRUCell(4, 3), None, mlp(4, 8, 1)
        s.alpha, s.logs = 0.5, {}

        def step(x, y):
            hidden = s.cell(x, s.hidden)
            loss = s.descend(s.alpha * s.error(x, y) + hidden.sum())
            s.hidden, s.alpha, s.logs["loss"] = hidden.detach(), loss.sigmoid().item(), loss
            for old, new in zip(s.target.parameters(), s.model.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data
            return loss

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    recordings, held = twins.fused.recordings, twins.ours.hidden
    kept = held.clone()
    twins.both(lambda s: setattr(s, "alpha", 0.1))
    twins.run(X, Y)
    assert twins.fused.recordings == recordings
    assert_same(held, kept)


def test_tensors_that_are_only_handed_on_are_followed():
    def make():
        s = SimpleNamespace(pair=(torch.zeros(6, 1), torch.ones(6, 1)))

        def step(x, y):
            oldest, s.pair = s.pair[0], (s.pair[1], y)
            return defaultdict(list, oldest=oldest)

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def test_hooks_custom_functions_and_a_gradient_penalty():
    class Reverse(torch.autograd.Function):
        strength = 0.5

        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.strength * grad

    def make():
        s = regression()
        s.limit = 0.05
        s.model[0].weight.register_hook(lambda grad: grad.clamp(-s.limit, s.limit))

        def step(x, y):
            x.requires_grad_(True)
            out = s.model(x.tanh())
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            other = s.model(x)
            other.register_hook(lambda grad: grad * 0.5)
            return s.descend((slope.norm(dim=1) - 1).pow(2).mean() + Reverse.apply(other).mean())

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    Reverse.strength = 2.0
    twins(X[0], Y[0])
    twins.both(lambda s: setattr(s, "limit", 0.001))
    twins(X[0], Y[0])


class Learner:
    def __init__(self):
        self.model = mlp(4, 8, 1)
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.01)

    @hotloop.fuse
    def update(self, x, y):
        loss = F.mse_loss(self.model(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def test_a_decorated_method_trains_each_instance_and_its_copies_apart():
    first = Learner()
    first.update.run(X, Y)
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    before = state_of(first)
    losses = [each.update.run(X, Y) for each in copies]
    assert_same(state_of(first), before)
    expected = [Learner.update.__wrapped__(first, x, y) for x, y in zip(X, Y, strict=True)]
    assert_close(losses, [torch.stack(expected)] * 2)
    assert first.update is first.update


def test_a_fused_function_may_call_another():
    def make():
        s = plain()
        inner = hotloop.fuse(s.step)
        s.step = lambda x, y: inner(x, y) + inner(x * 2, y)
        return s

    Twins(make).exercise(X, Y)


def test_disabling_runs_eagerly(monkeypatch):
    monkeypatch.setenv("HOTLOOP_DISABLE", "1")
    log = []
    fused = hotloop.fuse(lambda x: log.append(1) or {"sum": x.sum().item()})
    assert_close(fused.run(X)["sum"].float(), X.sum((1, 2)))
    fused(X)
    assert (len(log), fused.recordings) == (9, 0)


def test_explain_tells_what_is_guarded_and_why_it_was_recorded_again():
    s = regression()
    s.gamma = 0.9
    fused = hotloop.fuse(lambda x, y: s.descend(s.gamma * s.error(x, y)))
    assert "not been recorded" in fused.explain()
    fused.run(X, Y)
    s.gamma = 0.8
    fused(X[0], Y[0])
    fused(X[0, :3], Y[0, :3])
    text = " ".join(fused.explain().split())
    assert "s.gamma changed from 0.9 to 0.8: same program" in text
    assert "new form, shape or dtype: compiled" in text
    for part in ("addmm ×2", "Adam on 4 parameters", "model.0.weight", "s.gamma = 0.8"):
        assert part in text


def test_verify_passes_a_true_step_and_catches_a_false_one(monkeypatch):
    Twins(plain, verify=True).exercise(X, Y)
    s = plain()
    fused = hotloop.fuse(s.step, verify=True)
    fused.run(X, Y)
    # A change inside torch itself is the one thing that no guard watches.
    monkeypatch.setattr(torch, "relu", torch.tanh)
    with pytest.raises(hotloop.HotloopError, match="when compiled than eagerly"):
        fused(X[0], Y[0])


@on_both_back_ends
def test_a_failed_check_keeps_the_steps_before_it(backend):
    def make():
        table = nn.Embedding(5, 2)
        optimizer = optim.Adam(table.parameters())

        def step(ids):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()

        return SimpleNamespace(table=table, optimizer=optimizer, step=step)

    twins = Twins(make, backend=backend)
    ids = torch.tensor([[0, 1], [2, 3], [4, 4], [1, 5], [0, 0]])
    with pytest.raises(ValueError, match=r"step 3.*test_calls.py:\d+"):
        twins.fused.run(ids)
    for row in ids[:3]:
        twins.eager.step(row)
    twins.eager.optimizer.zero_grad()
    twins.compare()


@on_both_back_ends
def test_ctrl_c_leaves_whole_steps_and_their_gradient(backend):
    weight, count = nn.Parameter(torch.zeros(256, 256, dtype=torch.float64)), torch.zeros(())
    optimizer = optim.SGD([weight], lr=1.0)

    @hotloop.fuse(backend=backend)
    def step():
        optimizer.zero_grad()
        (weight.sum() * count.add_(1)).backward()
        optimizer.step()

    step.run(steps=2)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        step.run(steps=10**7)
    n = int(count)
    assert weight.unique().tolist() == [-n * (n + 1) / 2]
    assert weight.grad.unique().tolist() == [n]


def test_threads_take_turns():
    total = torch.zeros(3)
    fused = hotloop.fuse(lambda x: total.add_(x)[0].item())
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(fused, [torch.ones(3)] * 100))
    assert sorted(seen) == list(range(1, 101))


def test_threads_record_and_train_their_own_models():
    def train(twins):
        twins.exercise(X, Y)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [Twins(plain) for _ in range(3)]))


def test_a_refusal_after_a_first_step_says_that_it_stands():
    s = SimpleNamespace(total=torch.zeros(()), started=False)

    def step():
        s.total.add_(bool(s.total) if s.started else 1)
        s.started = True

    with pytest.raises(hotloop.HotloopError, match="at step 1; the steps before it stand"):
        hotloop.fuse(step).run(steps=3)
    assert s.total == 1


def test_torchs_default_dtype_and_device_are_followed():
    fused = hotloop.fuse(lambda: torch.ones(2) / 3)
    assert fused().dtype == torch.float32
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cpu")
        assert fused().tolist() == [1 / 3] * 2
        Twins(plain).exercise(X.double(), Y.double())
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.run(X, Y[:3]), "one entry per step"),
        (lambda f: f.run(X, Y, steps=3), "steps=3"),
        (lambda f: f.run(X[:0], Y[:0]), "at least one"),
        (lambda f: f.run(), "Pass steps="),
        (lambda f: f.run(steps=0), "from 1 to"),
        (lambda f: f.run(X[:1].expand(2**31 - 1, 6, 4), Y[:1].expand(2**31 - 1, 6, 1)), "GiB"),
        (lambda f: f.run(X.clone().requires_grad_(), Y), "detached"),
        (lambda f: f(np.zeros((6, 4)), Y[0]), "torch.as_tensor"),
        (lambda f: hotloop.fuse(3), "takes a function"),
        (lambda f: hotloop.fuse(f, backend="gpu"), "backend"),
    ],
)
def test_bad_calls_change_nothing(call, message):
    s = plain()
    before = state_of(s)
    with pytest.raises(hotloop.HotloopError, match=message):
        call(hotloop.fuse(s.step))
    assert_same(state_of(s), before)
