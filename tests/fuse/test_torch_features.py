"""Parts of torch that read values or work around the dispatcher, against eager torch."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, from_modules
from torch import nn, optim
from torch.func import hessian, jvp, vmap
from torch.utils.checkpoint import checkpoint

import hotloop
from support.fusing import (
    Twins,
    assert_close,
    assert_same,
    batches,
    calls_and_runs,
    matches_eager,
    on_both_back_ends,
    plain,
    regression,
)

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
X, Y = batches(20)


def fit(s, x, y):
    return s.descend(s.error(x, y))


def averaged(s, **options):
    s.average = optim.swa_utils.AveragedModel(s.model, **options)
    return lambda x, y: (fit(s, x, y), s.average.update_parameters(s.model))[0]


def exponentially_averaged(s):
    return averaged(s, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))


def averaged_at_once(s):
    return averaged(s, multi_avg_fn=optim.swa_utils.get_swa_multi_avg_fn())


def cumulative_norm(s):
    s.norm = nn.BatchNorm1d(4, momentum=None)
    return lambda x, y: fit(s, s.norm(x), y)


def scaled(s):
    """Its gradients are infinite now and then, so that it both grows and backs off."""
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)

    def step(x, y):
        s.optimizer.zero_grad()
        scaler.scale((loss := s.error(x, y)) / (y[0, 0] > -0.5)).backward()
        scaler.unscale_(s.optimizer)
        nn.utils.clip_grad_value_(s.model.parameters(), 1)
        scaler.step(s.optimizer)
        scaler.update()
        s.optimizer.zero_grad()
        return loss.detach(), scaler.get_scale()

    return step


def compiled(s):
    model = torch.compile(s.model, backend="eager")
    return lambda x, y: s.descend((model(x) - y).square().mean())


def forward_mode(s):
    s.model[1] = nn.Tanh()
    return lambda x, y: s.descend((jvp(s.model, (x,), (x.cos(),))[1] - y).square().mean())


def curvature(s):
    s.model[1] = nn.Tanh()
    return lambda x, y: s.descend(vmap(hessian(s.model))(x).square().mean() + s.error(x, y))


def ensemble(s):
    members = [nn.Linear(4, 1) for _ in range(3)]
    s.weights, shell = from_modules(*members, as_module=True), copy.deepcopy(members[0]).to("meta")
    s.optimizer.add_param_group({"params": list(s.weights.parameters())})
    s.stacked = list(s.weights.parameters())

    def member(own, x):
        with own.to_module(shell, preserve_module_state=False):
            return shell(x)

    weights = vars(s).pop("weights")
    return lambda x, y: s.descend((torch.vmap(member, (0, None))(weights, x) - y).square().mean())


def lazy_module(s):
    s.head = nn.LazyLinear(4)
    s.optimizer.add_param_group({"params": list(s.head.parameters())})
    return lambda x, y: fit(s, s.head(x), y)


def built_on_first_use(s):
    s.head = None

    def step(x, y):
        if s.head is None:
            s.head = nn.Linear(x.shape[1], 4)
            s.optimizer.add_param_group({"params": list(s.head.parameters())})
        return fit(s, s.head(x), y)

    return step


@pytest.mark.parametrize(
    "feature",
    [
        *(averaged, exponentially_averaged, averaged_at_once, cumulative_norm, scaled, compiled),
        *(forward_mode, curvature, ensemble, lazy_module, built_on_first_use),
    ],
)
def test_it_trains_as_in_eager_torch(feature):
    def make():
        s = regression()
        s.step = feature(s)
        return s

    assert matches_eager(make, calls_and_runs).recordings <= 6


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"]
)
def test_an_optimiser_with_no_rule_of_its_own_takes_eagers_steps(name):
    assert matches_eager(lambda: plain(getattr(optim, name)), calls_and_runs).recordings <= 8


@on_both_back_ends
@pytest.mark.parametrize("shape", [(9, 2, 4), (7, 3), (5,)])
def test_bytes_are_read_in_place_and_wrap_as_torchs_do(shape, backend):
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, shape, dtype=torch.uint8, generator=generator)

    def step(ids, given):
        rows = frames[ids]
        parts = rows / 255, rows + given, rows * 3 - 200, ~rows, rows.sum(), frames[1:] > given
        return *parts, (rows.float() / 2).to(torch.uint8), frames.index_select(0, ids).amax()

    fused = hotloop.fuse(step, backend=backend)
    for _ in range(3):
        ids = torch.randint(len(frames), (4,), generator=generator)
        given = torch.randint(256, shape[1:], dtype=torch.uint8, generator=generator)
        torch.testing.assert_close(fused(ids, given), step(ids, given))
        frames.add_(77)
    assert_same(fused.run(ids[None], given[None])[1][0], step(ids, given)[1])
    assert fused.recordings == 1


@on_both_back_ends
@pytest.mark.parametrize("shape", [(9, 2, 4), (7, 3)])
def test_bytes_are_written_in_place(shape, backend):
    def make():
        s = SimpleNamespace(frames=torch.randint(256, shape, dtype=torch.uint8))
        s.ages = torch.full((5,), 250, dtype=torch.uint8)

        def step(ids, rows):
            before = s.frames[ids]
            s.frames[ids] = rows + before
            s.frames[0, 1] = 200
            s.ages.add_(3)[1:3] *= 5
            return before, s.frames[ids.flip(0)], s.ages.sum()

        s.step = step
        return s

    ids = torch.tensor([[1, 4], [4, 0], [6, 1], [2, 3], [0, 6], [5, 4], [1, 2]])
    rows = torch.randint(256, (7, 2, *shape[1:]), dtype=torch.uint8)
    Twins(make, backend=backend).exercise(ids, rows)


@pytest.mark.parametrize(
    ("step", "match"), [(lambda x: x.add_(1), "multiple of 4"), (lambda x: X[0, 0, :3][x], "bool")]
)
def test_writing_part_of_a_shared_word_or_masking_by_bytes_is_refused(step, match):
    frames = torch.from_numpy(torch.ones(4, dtype=torch.uint8).numpy()[:3])
    with pytest.raises(hotloop.HotloopError, match=match):
        hotloop.fuse(lambda: step(frames))()
    assert frames.tolist() == [1] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_twice_with_the_same_dropout(reentrant):
    weights, norm = torch.ones(64, requires_grad=True), nn.BatchNorm1d(4)

    def part(w):
        norm(X[0])
        return (nn.functional.dropout(w, 0.5) * w).sin()

    @hotloop.fuse
    def step():
        weights.grad = None
        y = checkpoint(part, weights, use_reentrant=reentrant)
        noise = torch.rand(64)
        y.sum().backward()
        return y, noise, torch.rand(64)

    for calls in (1, 2):
        y, noise, later = step()
        assert 8 < y.count_nonzero() < 56
        assert_close(weights.grad, (y != 0) * 4 * torch.tensor(2.0).cos())
        assert not torch.equal(noise, later)
        assert norm.num_batches_tracked == 2 * calls


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    y: torch.Tensor

    def __getitem__(self, key):
        return getattr(self, key)

    def __setitem__(self, key, value):
        setattr(self, key, value)


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("kind", [dict, Fields, lambda **x: TensorDict(x, batch_size=[6])])
def test_what_a_step_assigns_in_its_batch_reaches_the_caller(kind, is_sampled):
    given = []

    def make():
        s = regression()
        given[:] = [kind(x=x, y=y) for x, y in zip(X[:6], Y, strict=False)]
        sample = hotloop.host(iter(given).__next__)

        def step(batch=None):
            batch = sample() if is_sampled else batch
            batch["x"] = batch["x"] * 2
            batch["error"] = (s.model(batch["x"]) - batch["y"]).detach()
            return fit(s, batch["x"], batch["y"])

        s.step = step
        return s

    def drive(step, s):
        losses = [step() if is_sampled else step(x) for x in given]
        return losses, [(x["x"], x["error"]) for x in given]

    fused = matches_eager(make, drive)
    assert fused.recordings <= 4, fused.explain()
