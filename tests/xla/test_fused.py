"""`fuse` on XLA, with tensors on the CPU or on the GPU that `HOTLOOP_TEST_DEVICE` names.

Nothing here uses the native engine, so with exported programs it runs without Julia.
"""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hotloop
from hotloop import _backend
from hotloop._fuse.runtime import xla_runners
from hotloop._xla import tensors, wiring
from hotloop._xla.device import Device, Executable
from support.backends import as_on_a_gpu, marks_on
from support.fusing import Twins, assert_close, assert_same, batches, mlp, state_of
from support.interrupts import interrupt_often

pytestmark = pytest.mark.host_independent

DEVICE = _backend.select("xla", os.environ.get("HOTLOOP_TEST_DEVICE", "cpu")).device
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs HOTLOOP_TEST_DEVICE=cuda")
both_ways = pytest.mark.parametrize("crossing", ["as on a gpu", "plain"], indirect=True)


@pytest.fixture(autouse=True)
def crossing(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE == "cpu" and getattr(request, "param", None) != "plain":
        as_on_a_gpu(monkeypatch)


def training(model, loss=None):
    """An object whose step takes Adam down `loss(model, x, y)`."""
    model = model.to(DEVICE)
    s = SimpleNamespace(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01))

    def step(x, y):
        value = loss(model, x, y) if loss else (model(x) - y).square().mean()
        s.optimizer.zero_grad()
        value.backward()
        s.optimizer.step()
        return value.detach()

    s.step = step
    return s


def regression():
    return training(mlp(4, 8, 1))


def placed(steps):
    return [x.to(DEVICE) for x in batches(steps)]


@both_ways
def test_calls_and_runs_see_every_write_to_the_state():
    twins, (xs, ys) = Twins(regression, backend="xla"), placed(30)
    for x, y in zip(xs[:12], ys, strict=False):
        twins(x, y)
        # Neither of these moves a tensor's version counter.
        twins.both(lambda s: s.model[0].weight.data.mul_(0.9))
        twins.both(lambda s: [x["step"].numpy().__iadd__(1) for x in s.optimizer.state.values()])
    twins.exercise(xs[12:], ys[12:])


@both_ways
def test_a_hot_call_imports_and_exports_nothing(monkeypatch):
    fused, (xs, ys), seen = hotloop.fuse(regression().step, backend="xla"), placed(12), Counter()
    for x, y in zip(xs, ys, strict=True):
        fused(x, y)
    crossings = [(tensors, x) for x in ("alias", "view", "overlay")]
    for owner, name in [*crossings, (Device, "put"), (Device, "peek"), (Executable, "run")]:

        def counted(*args, name=name, original=getattr(owner, name)):  # noqa: B008
            seen[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, name, counted)
    fused(xs[0], ys[0])
    # The step counters come back in the same transfer as the status.
    assert seen - Counter(peek=1) == {"run": 1}


@both_ways
@pytest.mark.slow
@pytest.mark.long
def test_large_tensors_go_apart_and_a_failed_step_stores_nothing(monkeypatch):
    for name in ("_MOST_STAGED", "_MOST_PACKED", "_TINY"):
        monkeypatch.setattr(wiring, name, 64)

    def checked(model, x, y):
        loss = (model(x) - y).square().mean()
        torch._assert_async(loss.isfinite())
        return loss

    twins, (xs, ys) = Twins(lambda: training(mlp(4, 8, 1), checked), backend="xla"), placed(12)
    twins.exercise(xs[:9], ys[:9])
    twins(xs[0], ys[0])
    ys[3, 0] = torch.inf
    with pytest.raises(hotloop.InputError, match="step 3"):
        twins.fused.run(xs, ys)
    for x, y in zip(xs[:3], ys, strict=False):
        twins.eager.step(x, y)
    twins.both(lambda s: s.optimizer.zero_grad())
    twins.compare()


def test_interrupts_at_any_moment_leave_whole_steps():
    s = SimpleNamespace(near=torch.zeros(5, device=DEVICE), host=torch.zeros(()))

    @hotloop.fuse(backend="xla")
    def count():
        s.near += 1
        s.host += 1

    def work():
        count()
        count.run(steps=3)

    for _ in range(10):
        work()

    def check():
        assert s.near.tolist() == [s.host.item()] * 5

    interrupt_often(work, 2e-3, check)


def test_twin_networks_share_their_products():
    def twin_loss(model, x, y):
        first, second = (net(x) for net in model)
        return (torch.minimum(first, second) - y).square().mean()

    def make():
        return training(nn.ModuleList(mlp(4, 8, 8, 1) for _ in "ab"), twin_loss)

    twins = Twins(make, backend="xla")
    twins.exercise(*placed(8))
    program = twins.fused._cache.latest.program
    cpu, gpu = (program.stablehlo(tf32=False, cpu=x).forms["loop"] for x in (True, False))
    assert 2 * gpu.count("dot_general") == cpu.count("dot_general")


def on_host(tensor):
    """A copy that XLA can't read in place: it is on the CPU, and isn't aligned."""
    shifted = torch.empty(tensor.numel() + 4, dtype=tensor.dtype).numpy()[4:]
    return torch.from_numpy(shifted).view_as(tensor).copy_(tensor)


# `b` is a large buffer on the host, `i` one of its rows, and `j` several. `w` is on the device.
PAGED = {
    "read": "seen = b[j].to(w.device).sum(0) + b[j, 3:5].sum().to(w.device) + w",
    "bytes": "seen = images[j].to(w.device).float().mean(0) + w",
    "rounded": "k = (x.tanh() * 500).long(); seen = (b[k].sum(0) + k).to(w.device) + w",
    "by a state": "k = (at + j) % len(b); at.add_(1); seen = b[k].to(w.device).sum(0) + w",
    "written": "b[i, :3] = x[:3]; b[j, 11] += 1; b.index_add_(0, j % 9, x.expand(4, 12)); "
    "seen = b[j].to(w.device).sum(0) + w",
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=marks_on("xla", x in ("read", "written"))) for x in PAGED]
)
def test_only_the_touched_rows_of_a_buffer_move(name, monkeypatch):
    def make():
        s = SimpleNamespace(b=on_host(torch.randn(90_000, 12)), at=torch.zeros(4).long())
        s.images = on_host(torch.randint(256, (90_000, 12), dtype=torch.uint8))
        s.w = torch.zeros(12, device=DEVICE)
        ending = "assert x.isfinite().all(); w.copy_(seen / 2); return seen"
        exec(f"def step(i, j, x):\n    {PAGED[name]}\n    {ending}", scope := dict(vars(s)))
        s.step = scope["step"]
        return s

    sizes, alias = [], tensors.alias
    monkeypatch.setattr(tensors, "alias", lambda on, x: sizes.append(x.numel()) or alias(on, x))
    twins, rows = Twins(make, backend="xla"), torch.tensor([7, -1, 0, 7])
    for i in rows[:3]:
        twins(i, rows, torch.randn(12))
        twins.both(lambda s: [x.numpy()[7].fill(3) for x in (s.b, s.images)])
    assert isinstance(twins.fused._cache.latest.runner, xla_runners.PagingRunner)
    twins.run(rows[:2], torch.stack([rows, rows + 1]), torch.randn(2, 12))
    assert max(sizes) < 270_000
    before = state_of(twins.ours)
    with pytest.raises(hotloop.InputError, match="assertion"):
        twins.fused(rows[0], rows, torch.full((12,), torch.inf))
    assert_same(state_of(twins.ours), before)
    # A long run of a step that can't look ahead moves the whole buffer, once.
    twins.run(torch.arange(9), torch.randint(20, (9, 4)) + torch.arange(4) * 20, torch.randn(9, 12))


class _Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 5)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x.view(2, 3, 4))[0].view(6, 5) + self.rnn(x[:, None])[0].view(6, 5)


class _Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 8)

    def forward(self, x):
        q = self.inner(x).view(1, 1, 6, 8)
        chosen = nn.attention.SDPBackend.EFFICIENT_ATTENTION
        with nn.attention.sdpa_kernel([chosen, nn.attention.SDPBackend.MATH]):
            return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)[0, 0]


class _Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.after = nn.Linear(1, 1)

    def forward(self, x):
        grid = x[:, :2].tanh().view(1, 6, 1, 2)
        seen = nn.functional.grid_sample(x.view(1, 1, 6, 4), grid, align_corners=True)
        return self.after(seen.view(6, 1))


LAYERS = {
    "batch norm": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.BatchNorm2d(1), nn.Flatten(), nn.RMSNorm(4)
    ),
    "lstm": lambda: _Recurrent(nn.LSTM),
    "gru": lambda: _Recurrent(nn.GRU),
    "attention": _Attending,
    "grid": _Sampling,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
@pytest.mark.long
def test_layers_that_cuda_has_its_own_kernels_for_match_eager(name):
    Twins(lambda: training(LAYERS[name]()), backend="xla").exercise(*placed(8))


def test_a_step_is_recorded_without_cudnn_and_fused_attention_whatever_it_chooses():
    def switches():
        return torch.backends.cudnn.enabled, torch.backends.cuda.mem_efficient_sdp_enabled()

    @torch.library.custom_op("hotloop_test::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        seen.append(switches())
        return x.clone()

    def chosen(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            return probe(x)

    for step in (lambda x: probe(x), chosen):
        seen = []
        with pytest.raises(hotloop.HotloopError, match="probe"):
            hotloop.fuse(step, backend="xla")(torch.ones(3, device=DEVICE))
        assert set(seen) == {(False, False)}
        assert switches() == (True, True)


@needs_gpu
def test_pinned_memory_and_record_stream_are_accepted():
    @hotloop.fuse
    def step(x):
        moved = x.pin_memory().to(DEVICE, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream())
        return moved * 2

    x = torch.randn(5)
    assert_close(step(x), 2 * x.to(DEVICE))


@needs_gpu
def test_cudas_seed_decides_the_draws_however_steps_form_calls():
    draw, on_cpu = hotloop.fuse(lambda: torch.randn(3, device=DEVICE)), torch.get_rng_state()

    def drawn(seed, take):
        torch.cuda.manual_seed_all(seed)
        return take()

    together = drawn(1, lambda: draw.run(steps=4))
    assert_same(drawn(1, lambda: torch.stack([draw() for _ in range(4)])), together)
    assert len({*together.flatten().tolist(), *drawn(2, draw).tolist()}) == 15
    assert torch.equal(torch.get_rng_state(), on_cpu)


@needs_gpu
def test_a_hot_call_waits_for_writes_queued_on_a_busy_stream():
    weight = torch.zeros(100, device=DEVICE)
    total = hotloop.fuse(lambda: weight.sum())
    assert [total().item() for _ in range(10)] == [0] * 10
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        torch.cuda._sleep(10**9)
        weight.fill_(1)
        assert total().item() == 100
