"""Logs, samplers and schedulers really run on every step, with eager torch's values."""

import collections
import io
import itertools
import logging
import math
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, TensorDataset

import hotloop
from hotloop._fuse import audit
from hotloop._fuse.host import native_state, visitor
from hotloop._fuse.host.diversion import diverted
from support.fusing import (
    assert_close,
    assert_same,
    batches,
    calls_and_runs,
    matches_eager,
    on_both_back_ends,
    regression,
    state_of,
)

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
X, Y = batches(20)
Batch = collections.namedtuple("Batch", "x y")


class Replay:
    def __init__(self):
        self.x, self.y = np.random.rand(50, 4), np.random.rand(50, 1).astype(np.float32)
        self.priorities, self.size, self.sampled = np.ones(50), 20, 0

    def __len__(self):
        return self.size

    def tensors(self, n):
        self.sampled += n
        ids = np.random.randint(self.size, size=n)
        return Batch(torch.FloatTensor(self.x[ids]), torch.from_numpy(self.y[ids]))

    def arrays(self, n):
        ids = np.random.choice(self.size, n)
        return {"x": self.x[ids], "y": self.y[ids]}

    def by_priority(self, n):
        ids = np.argsort(-self.priorities - np.random.rand(50) / 10)[:n]
        return torch.FloatTensor(self.x[ids]), torch.from_numpy(self.y[ids]), ids

    def prioritise(self, ids, errors):
        for i, error in zip(ids, errors, strict=True):
            self.priorities[i] = error


class Logger:
    def __init__(self, rows):
        self.rows, self.step = rows, 0

    def record(self, **values):
        self.step += 1
        self.rows.append({"step": self.step, **values})


def hosting(body):
    def make():
        s = regression()
        s.count, s.total, s.log, s.logs = 0, 0.0, [], collections.defaultdict(list)
        s.recent, s.rows, s.latest = collections.deque(maxlen=3), [], None
        s.replay, s.logger, s.rng = Replay(), Logger(s.rows), np.random.default_rng(0)
        s.data, s.history, s.priorities = np.random.rand(50, 4), np.zeros(30), s.replay.priorities
        s.memory = collections.deque((np.random.rand(4), random.random()) for _ in range(40))
        s.loader = DataLoader(TensorDataset(X[:4, 0], Y[:4, 0]), 2)
        s.iterator, s.stream = iter(s.loader), itertools.cycle(X)
        s.generator = (x for x in itertools.cycle(Y))
        s.step = lambda x, y: body(s, x, y)
        return s

    return make


def fit(s, x, y):
    return s.descend(s.error(x, y))


def appends(s, x, y):
    loss = fit(s, x, y)
    s.log.append(loss.item())
    s.logs["loss"].append(loss)
    s.recent.append((loss.item() * 2, s.count))
    s.total += loss.item()
    s.count += 1


def means(s, x, y):
    losses = [fit(s, x, y).item() for _ in range(2)]
    s.recent.append(losses[0])
    s.latest = np.mean(s.recent)
    return np.mean(losses), float(np.std(losses)), sum(s.recent) / 3, round(losses[0], 2)


def conversions(s, x, y):
    loss = fit(s, x, y)
    values = np.array([loss.item(), 1.0])
    s.log.append(s.model(x).detach().cpu().numpy().max().item())
    s.rows.append(s.model(x).detach()[:2, 0].tolist())
    return values.sum(), math.sqrt(loss.item()), statistics.fmean([loss.item(), 2])


def array_log(s, x, y):
    s.history[s.count] = fit(s, x, y).item()
    s.count += 1


def prints(s, x, y):
    print("step", s.count, end=": ")
    s.count += 1
    loss = fit(s, x, y)
    if s.count % 4:
        print(f"{s.count:3d} has loss {loss.item():.2f}, or {loss:.1e}", s.count)


def logs_through_an_object(s, x, y):
    s.logger.record(before=s.count)
    s.count += 1
    s.logger.record(loss=fit(s, x, y).item(), rate=s.optimizer.param_groups[0]["lr"])


def report(s):
    s.log.append((s.count, s.latest))


def logs_attributes(s, x, y):
    """Each call must see the attributes as they are at that point of the step."""
    report(s)
    s.latest = fit(s, x, y).item()
    s.count += 1
    report(s)
    s.latest = fit(s, x, y).item()
    s.count += 1


def resets_its_log(s, x, y):
    s.log.append(fit(s, x, y).item())
    s.count += 1
    if s.count % 5 == 0:
        s.rows.append(max(s.log))
        s.log = []


def samples_tensors(s, x, y):
    batch = s.replay.tensors(8)
    return fit(s, batch.x, batch.y)


def samples_arrays(s, x, y):
    batch = s.replay.arrays(8)
    return fit(s, torch.tensor(batch["x"], dtype=torch.float32), torch.from_numpy(batch["y"]))


def samples_twice(s, x, y):
    first = fit(s, *s.replay.tensors(8))
    return first + fit(s, *s.replay.tensors(4))


def samples_in_place(s, x, y):
    rows = s.data[np.random.randint(len(s.replay), size=6)]
    return fit(s, torch.as_tensor(rows.astype(np.float32)), y)


def samples_by_a_generator(s, x, y):
    return fit(s, x[s.rng.permutation(6)] * s.rng.normal(), y)


def transitions(s):
    states, rewards = zip(*random.sample(s.memory, 5), strict=True)
    return torch.tensor(np.stack(states)).float(), torch.tensor(rewards)[:, None]


def samples_a_deque(s, x, y):
    return fit(s, *transitions(s))


def branches_on_a_draw(s, x, y):
    scale = random.uniform(0.5, 1)
    return fit(s, x * scale, -y) if random.random() < 0.5 else fit(s, x, y)


def prioritises(s, x, y):
    x, y, ids = s.replay.by_priority(6)
    errors = (s.model(x) - y).square()
    s.descend(errors.mean())
    s.replay.prioritise(ids, errors.detach().numpy()[:, 0])


def takes_items(s, x, y):
    return fit(s, next(s.stream), next(s.generator))


def next_batch(s):
    try:
        return next(s.iterator)
    except StopIteration:
        s.iterator = iter(s.loader)
        return next(s.iterator)


def restarts_a_loader(s, x, y):
    return fit(s, *next_batch(s))


def changes_its_sample(s, x, y):
    batch = s.replay.tensors(8)
    batch.x.mul_(2)
    return fit(s, *batch)


BODIES = [
    *(appends, means, conversions, array_log, prints, logs_through_an_object, logs_attributes),
    *(resets_its_log, samples_tensors, samples_arrays, samples_twice, samples_in_place),
    *(samples_by_a_generator, samples_a_deque, branches_on_a_draw, prioritises, takes_items),
    *(restarts_a_loader, changes_its_sample),
]


@pytest.mark.parametrize("body", BODIES)
def test_a_step_with_host_calls_does_what_eager_does(body):
    fused = matches_eager(hosting(body), calls_and_runs)
    assert fused.recordings <= 6, fused.explain()
    assert "Adam on 4 parameters" in fused.explain()


@on_both_back_ends
def test_host_calls_feed_and_read_either_back_end(backend):
    hotloop.fuse(torch.neg, backend=backend)(X)  # importing JAX draws from np.random
    matches_eager(hosting(prioritises), calls_and_runs, backend=backend)


@pytest.mark.parametrize("body", [appends, prints, samples_in_place, branches_on_a_draw])
def test_an_audit_makes_no_host_call_and_finds_no_fault(body, monkeypatch):
    monkeypatch.setattr(audit, "COST_RATIO", 1e-6)
    fused = matches_eager(hosting(body), calls_and_runs)
    assert "compare: 0" not in fused.explain()


@pytest.mark.parametrize("body", [samples_tensors, samples_in_place, samples_a_deque])
def test_data_too_large_to_guard_is_left_to_the_host(body, monkeypatch):
    monkeypatch.setattr(native_state, "MAX_ARRAY_BYTES", 1000)
    monkeypatch.setattr(visitor, "MAX_ITEMS", 20_000)

    def make():
        s = hosting(body)()
        s._memory = s.memory = collections.deque(itertools.islice(itertools.cycle(s.memory), 30))
        if body is samples_a_deque:
            s.memory.extend([s.memory[0]] * 20_000)
        return s

    def drive(step, s):
        results = calls_and_runs(step, s)
        s.memory.clear()
        return results

    assert matches_eager(make, drive).recordings <= 4


def test_a_step_that_has_logged_may_test_a_large_array():
    weight, bounds, log = torch.ones(3), np.zeros(5000), []

    @hotloop.fuse
    def step():
        log.append(weight.sum().item())
        weight.mul_(3 if np.any(bounds != 0) else 2)

    for value in (0, 0, 1):
        bounds[-1] = value
        step()
    assert (log, weight.tolist()) == ([3, 6, 12], [12] * 3)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_large_array_that_the_step_uses_may_keep_changing(in_place):
    weight, held, log = torch.zeros(500), {"rows": np.zeros(500, np.float32)}, []

    @hotloop.fuse
    def step():
        log.append(weight.add_(torch.as_tensor(held["rows"]))[0].item())

    for _ in range(8):
        held["rows"] = np.add(held["rows"], 1, out=held["rows"] if in_place else None)
        step()
    assert log == [1, 3, 6, 10, 15, 21, 28, 36]
    assert step.recordings <= 3


@pytest.mark.parametrize("body", [samples_tensors, samples_in_place, samples_a_deque])
def test_a_buffer_may_fill_between_calls(body):
    def drive(step, s):
        losses = []
        for i in range(20):
            s.replay.size += 1
            s.replay.x[i], s.data[i] = i / 10, i / 10
            s.memory.append((np.random.rand(4), 1.0))
            losses.append(step(X[i], Y[i]))
        return losses

    assert matches_eager(hosting(body), drive).recordings <= 5


def test_a_list_that_grows_between_calls_stops_being_recorded():
    def drive(step, s):
        losses = []
        for i in range(20):
            s.log.append(i)
            losses.append(step(X[i], Y[i]))
        return losses

    def body(s, x, y):
        return fit(s, x / len(s.log), y) if len(s.log) > 1 else None

    assert matches_eager(hosting(body), drive).recordings <= 6


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "make_schedule",
    [
        lambda x: schedules.MultiStepLR(x, [3, 9]),
        lambda x: schedules.ReduceLROnPlateau(x, patience=1, factor=0.5),
        lambda x: schedules.LambdaLR(x, lambda n: [1, 0.5, 0.2][n % 3]),
        lambda x: schedules.SequentialLR(
            x, [schedules.LinearLR(x, total_iters=4), schedules.MultiStepLR(x, [3])], [4]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of:UserWarning")
def test_a_scheduler_that_cannot_be_compiled_runs_on_the_host(make_schedule, is_first):
    def make():
        s = regression()
        s.rates, s._schedule = [], make_schedule(s.optimizer)
        takes_loss = isinstance(s._schedule, schedules.ReduceLROnPlateau)

        def step(x, y):
            if is_first:
                s._schedule.step(*[1.0] * takes_loss)
            loss = fit(s, x, y)
            if not is_first:
                s._schedule.step(*[loss] * takes_loss)
            s.rates.append(s.optimizer.param_groups[0]["lr"] * 1000)

        s.step = step
        return s

    matches_eager(make, calls_and_runs)


def test_logging_files_clocks_and_progress_bars_get_every_step(tmp_path, caplog):
    from tqdm import tqdm

    s, times = regression(), []
    with (tmp_path / "log").open("w") as file, tqdm(file=io.StringIO()) as bar:

        @hotloop.fuse
        def step(x, y):
            start = time.perf_counter()
            loss = fit(s, x, y)
            logging.getLogger("fused").warning("loss %.3f", loss.item())
            file.write(f"{loss.item():.3f}\n")
            bar.set_postfix(loss=loss.item())
            bar.update()
            times.append(time.perf_counter() - start)
            return loss

        losses = [f"{x:.3f}" for x in step.run(X, Y)]
        assert (bar.n, float(bar.postfix[5:])) == (20, pytest.approx(float(losses[-1]), 0.02))
    assert (tmp_path / "log").read_text().split() == losses
    assert caplog.messages == [f"loss {x}" for x in losses]
    assert len(set(times)) > 10
    assert step.recordings <= 3


def test_tensorboard_gets_every_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    s = regression()
    s.count = 0
    with SummaryWriter(tmp_path) as writer:

        @hotloop.fuse
        def step(x, y):
            loss = fit(s, x, y)
            writer.add_scalar("tensor", loss, s.count)
            writer.add_scalar("item", loss.item(), s.count)
            writer.add_histogram("weights", s.model[0].weight, s.count)
            s.count += 1
            return loss

        losses = step.run(X, Y)
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in ("tensor", "item"):
        assert [(x.step, x.value) for x in events.Scalars(tag)] == list(enumerate(losses.tolist()))
    assert step.recordings <= 3


@pytest.mark.parametrize("how", ["option", "mark"])
def test_a_marked_function_runs_once_a_step_whatever_is_recorded(how):
    sizes, seen = itertools.cycle([6, 6, 3]), []

    def sample():
        seen.append(size := next(sizes))
        return X[len(seen)][:size], Y[len(seen)][:size]

    def run(wrap):
        torch.manual_seed(0)
        s, marked = regression(), hotloop.host(sample) if how == "mark" else sample
        step = wrap(lambda: fit(s, *marked()))
        seen.clear()
        return [step() for _ in range(9)], list(seen), state_of(s)

    assert_close(run(lambda x: hotloop.fuse(x, host=[sample])), run(lambda x: x))


def test_a_sampler_may_refill_the_memory_that_it_returned():
    shared = torch.zeros(6, 4)
    sample = hotloop.host(lambda: shared.copy_(torch.from_numpy(np.random.rand(6, 4))))
    body = lambda s, x, y: fit(s, sample(), y) + fit(s, sample(), y)  # noqa: E731
    matches_eager(hosting(body), calls_and_runs)


def test_what_a_host_call_raises_reaches_the_caller():
    s, items = regression(), iter(X[:2])
    step = hotloop.fuse(lambda y: fit(s, next(items), y))
    step(Y[0]), step(Y[1])
    before = state_of(s)
    with pytest.raises(StopIteration):
        step(Y[2])
    assert_same(state_of(s), before)


def test_a_marked_call_at_the_end_sees_the_new_weights():
    def make():
        s = regression()
        s.norms = []
        evaluate = hotloop.host(lambda: s.norms.append(s.model(X[0]).norm().item()))
        s.step = lambda x, y: (fit(s, x, y), evaluate())[0]
        return s

    matches_eager(make, calls_and_runs)


def test_a_host_call_that_would_see_weights_too_new_is_stopped():
    s, seen = regression(), []
    evaluate = hotloop.host(lambda: seen.append(s.model(X[0])))

    def step(x, y):
        fit(s, x, y)
        evaluate()
        fit(s, x, y)

    with pytest.raises(hotloop.HotloopError, match="shares a changing tensor"):
        hotloop.fuse(step)(X[0], Y[0])
    assert not seen


def test_a_host_call_that_changes_what_the_step_goes_on_to_read_is_never_silent():
    s = regression()
    s.scale, s.calls = 1.0, 0

    @hotloop.host
    def adapt(loss):
        s.calls += 1
        if s.calls == 4:
            s.scale = 2.0

    def step(x, y):
        adapt(fit(s, x, y))
        return fit(s, x * s.scale, y)

    with pytest.raises(hotloop.HotloopError, match=r"old value of `s\.scale`"):
        hotloop.fuse(step).run(X, Y)
    assert s.calls == 4


def test_a_change_by_an_early_host_call_is_seen_by_the_same_step():
    def make():
        s = regression()
        s.scale, s._calls = 1.0, itertools.count()

        @hotloop.host
        def sample():
            if next(s._calls) % 4 == 3:
                s.scale *= 0.5
            return torch.from_numpy(np.random.rand(6, 4)).float()

        def step(x, y):
            old = s.scale
            return fit(s, sample() * s.scale + old, y)

        s.step = step
        return s

    assert matches_eager(make, calls_and_runs).recordings <= 7


@pytest.mark.parametrize("body", [samples_tensors, samples_in_place])
def test_a_step_that_is_refused_later_falls_back_on_the_same_draws(body):
    def refused(s, x, y):
        return body(s, x, y) + torch.linalg.eigvals(x[:4]).real.sum()

    with pytest.warns(RuntimeWarning, match="Running eagerly"):
        matches_eager(hosting(refused), calls_and_runs, fallback=True)


def test_sampling_after_a_log_is_refused_before_anything_changes():
    def body(s, x, y):
        s.log.append(fit(s, x, y).item())
        return fit(s, *s.replay.tensors(8))

    s = hosting(body)()
    before, draws = state_of(s), np.random.get_state()[1:3]
    with pytest.raises(hotloop.HotloopError, match="Sample at the start"):
        hotloop.fuse(s.step)(X[0], Y[0])
    assert_same(state_of(s), before)
    np.testing.assert_equal(np.random.get_state()[1:3], draws)


def test_text_that_the_step_itself_uses_is_real():
    def body(s, x, y):
        s.count = (s.count + 1) % 2
        name = f"k{s.count}"
        print(name)
        return fit(s, x * {"k0": 1.0}.get(f"k{s.count}", 2.0), y)

    matches_eager(hosting(body), calls_and_runs)


def test_a_diverted_function_is_the_real_one_for_other_threads():
    def scale(x, by=2):
        return x * by

    with diverted(scale, lambda x: None), ThreadPoolExecutor() as pool:
        assert (scale(3), pool.submit(scale, 3).result()) == (None, 6)
    assert scale(3) == 6


def test_profile_and_explain_make_no_host_call():
    s = hosting(samples_tensors)()
    fused = hotloop.fuse(s.step)
    fused.run(X[:3], Y[:3])
    fused.profile(X[0], Y[0], steps=2)
    assert "Host calls before the program: Replay.tensors" in fused.explain()
    assert s.replay.sampled == 24


def a_few_steps(step, s):
    return step(X[0], Y[0]), step.run(X[1:5], Y[1:5])


@pytest.mark.parametrize(
    "body",
    [
        *(appends, means, prints, logs_through_an_object, samples_twice, samples_in_place),
        *(branches_on_a_draw, prioritises, restarts_a_loader, changes_its_sample),
    ],
)
def test_verify_makes_each_host_call_once(body):
    matches_eager(hosting(body), a_few_steps, verify=True)


def test_verify_finds_a_fault_in_a_step_with_host_calls(monkeypatch):
    s = hosting(lambda s, x, y: s.log.append(fit(s, *s.replay.tensors(8)).item()))()
    fused = hotloop.fuse(s.step, verify=True)
    fused.run(X[:2], Y[:2])
    before = state_of(s)
    monkeypatch.setattr(torch, "relu", torch.tanh)
    with pytest.raises(hotloop.HotloopError, match="No step was taken"):
        fused(X[0], Y[0])
    assert_same(state_of(s), before)
    assert s.replay.sampled == 24


def test_verify_refuses_what_it_could_not_undo():
    s = hosting(lambda s, x, y: fit(s, next(s.stream), y))()
    with pytest.raises(hotloop.HotloopError, match="verify=True would have to do twice"):
        hotloop.fuse(s.step, verify=True)(X[0], Y[0])
    assert_same(next(s.stream), X[0])


@pytest.mark.parametrize("host", [print, [3], "sample"])
def test_host_takes_a_list_of_functions(host):
    with pytest.raises(TypeError, match="list of functions"):
        hotloop.fuse(lambda: None, host=host)


def test_a_run_that_stops_has_logged_the_steps_that_stand():
    table, log = torch.arange(5.0), []
    fused = hotloop.fuse(lambda i: log.append(table[i].item()))
    with pytest.raises(hotloop.InputError, match="at step 3"):
        fused.run(torch.tensor([[4], [2], [0], [5], [1]]))
    assert log == [4, 2, 0]


def shuffles_its_own_list(s, x, y):
    order = list(range(6))
    random.shuffle(order)
    return fit(s, x[order[:3]], y[:3])


def has_its_batch_changed(s, x, y):
    hotloop.host(dict.update)(batch := {"scale": 1.0}, scale=2.0)
    return fit(s, x * batch["scale"], y)


def divides_a_logged_tensor(s, x, y):
    s.log.append(loss := fit(s, x, y))
    loss /= 32


def pads_its_text(s, x, y):
    print(f"{fit(s, x, y).item():.1f}".rjust(8))


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (shuffles_its_own_list, "changes in place"),
        (has_its_batch_changed, "changes in place"),
        (divides_a_logged_tensor, "after handing it"),
        (pads_its_text, "reads a tensor's value"),
    ],
)
def test_a_change_that_the_other_side_would_miss_is_refused_before_any_update(body, match):
    s = hosting(body)()
    before = state_of(s)
    with pytest.raises(hotloop.HotloopError, match=match):
        hotloop.fuse(s.step)(X[0], Y[0])
    assert_same(state_of(s), before)


def shares_a_new_list(s, x, y):
    if not s.count % 4:
        s.log = []
        s.rows.append(s.log)
    else:
        s.log.append(fit(s, x, y).item())
    s.count += 1


def indexes_again_after_a_log(s, x, y):
    ids = s.rng.permutation(6)[:4]
    prediction = s.model(x[ids])
    s.log.append(prediction.mean().item())
    return s.descend((prediction - y[ids]).square().mean())


def uses_old_constructors(s, x, y):
    batch = s.replay.arrays(8)
    return fit(s, torch.FloatTensor(batch["x"]), torch.FloatTensor(batch["y"]))


@pytest.mark.parametrize(
    "body", [shares_a_new_list, indexes_again_after_a_log, uses_old_constructors]
)
def test_the_hosts_objects_may_be_shared_and_used_again(body):
    matches_eager(hosting(body), calls_and_runs)


def test_new_keys_keep_the_steps_order():
    def body(s, x, y):
        s.logs["loss"].append(fit(s, x, y).item())
        s.logs["step"].append(3)

    s = hosting(body)()
    hotloop.fuse(s.step).run(X, Y)
    assert [(key, len(x)) for key, x in s.logs.items()] == [("loss", 20), ("step", 20)]


@pytest.mark.parametrize("branches", [False, True])
def test_a_marked_call_at_the_start_may_fill_a_tensor_that_the_step_reads(branches):
    rows = torch.zeros(6, 4)

    @hotloop.host
    def refill():
        rows.copy_(torch.from_numpy(np.random.rand(6, 4)))

    def body(s, x, y):
        refill()
        return fit(s, rows, -y if branches and y.mean() > 0 else y)

    matches_eager(hosting(body), calls_and_runs)


def test_a_call_between_two_updates_that_fills_what_the_second_reads_raises():
    s, rows = regression(), torch.zeros(6, 4)

    @hotloop.host
    def refill():
        rows.fill_(1)

    def step(y):
        fit(s, rows, y)
        refill()
        fit(s, rows, y)

    with pytest.raises(hotloop.HotloopError, match="shares a changing tensor"):
        hotloop.fuse(step)(Y[0])


@pytest.mark.parametrize("target", ["tensor", "data", "attribute"])
def test_a_last_call_that_sometimes_writes_what_the_step_then_reads_raises(target):
    s, scale, calls = regression(), torch.ones(3), itertools.count(1)

    @hotloop.host
    def rescale():
        if next(calls) == 5:
            (s.kept if target == "attribute" else scale.data if target == "data" else scale).mul_(2)

    def step(x, y):
        s.kept = fit(s, x, y)
        rescale()
        return s.kept * scale

    with pytest.raises(hotloop.HotloopError, match=r"old values of `(scale|s\.kept)`"):
        hotloop.fuse(step).run(X, Y)
    assert next(calls) == 6
