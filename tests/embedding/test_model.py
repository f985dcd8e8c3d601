"""`Embedding` against torch's sparse optimisers. Tests share shapes: each new one compiles."""

import copy
import pickle
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import hotloop
from hotloop import _checkpoint
from hotloop._bridge import compile_program
from support import processes
from support.backends import on_both

VOCAB, DIM = 40, 8
OPTIMISERS = ["sgd", "adagrad", "adam"]
# Saved by release 0.1: Embedding(4, 2, "adam", lr=0.5), tables TABLE and -TABLE, FIRST_STEP.
VERSION_1 = Path(__file__).parents[1] / "data" / "embedding-v1.safetensors"
TABLE = np.arange(8).reshape(4, 2) / 8
FIRST_STEP = ([[0, 1, 1]], [[2, 3, 0]], [[1, 0, 1]])


def pairs(steps, batch, seed=0, low=0, high=VOCAB):
    rng, shape = np.random.default_rng(seed), (steps, batch)
    labels = rng.integers(2, size=shape).astype(np.float32)
    return rng.integers(low, high, shape), rng.integers(low, high, shape), labels


def torch_train(optimizer, lr, center, context, center_ids, context_ids, labels):
    tables = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (center, context)]
    kinds = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
    optimiser, losses = kinds[optimizer](tables, lr=lr), []
    for step, (*ids, y) in enumerate(zip(center_ids, context_ids, labels, strict=True), 1):
        if optimizer == "adam":  # Adam adds eps after the bias correction, SparseAdam before
            optimiser.param_groups[0]["eps"] = 1e-8 * (1 - 0.999**step) ** 0.5
        a, b = (
            torch.nn.functional.embedding(torch.tensor(i), table, sparse=True)
            for i, table in zip(ids, tables, strict=True)
        )
        each = torch.nn.functional.binary_cross_entropy_with_logits(
            (a * b).sum(-1), torch.tensor(y, dtype=torch.float64), reduction="none"
        )
        optimiser.zero_grad()
        each.sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimiser.step()
        losses.append(each.mean().item())
    return losses, *(table.detach().numpy() for table in tables)


def with_row(table, value):
    return np.concatenate([np.full((1, DIM), value), table[1:]])


def assert_same(a, b):
    assert (a.steps, a.lr) == (b.steps, b.lr)
    assert a.center.tobytes() == b.center.tobytes()
    assert a.context.tobytes() == b.context.tobytes()


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
@pytest.mark.parametrize("batch", [19, 32])
@on_both
def test_twenty_steps_match_torch(optimizer, dtype, tolerance, batch):
    model, data = hotloop.Embedding(VOCAB, DIM, optimizer, lr=0.05, dtype=dtype), pairs(20, batch)
    expected = torch_train(optimizer, 0.05, model.center, model.context, *data)
    losses = model.train(*data)
    assert losses.dtype == model.center.dtype == dtype
    for found, wanted in zip((losses, model.center, model.context), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@on_both
def test_learns_clustered_pairs_with_defaults(optimizer):
    center_ids, context_ids, _ = pairs(2000, 32)
    model, cluster = hotloop.Embedding(VOCAB, DIM, optimizer), np.arange(VOCAB) % 4
    losses = model.train(center_ids, context_ids, cluster[center_ids] == cluster[context_ids])
    assert losses[0] == pytest.approx(np.log(2), abs=0.01)
    assert losses[-50:].mean() < 0.1
    np.testing.assert_array_equal(model.center @ model.context.T > 0, cluster[:, None] == cluster)


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@on_both
def test_only_named_rows_move_even_with_momentum_elsewhere(optimizer):
    model = hotloop.Embedding(VOCAB, DIM, optimizer)
    model.train(*pairs(20, 32))
    before = copy.deepcopy(model)
    center_ids, context_ids, labels = pairs(3, 5, low=10, high=30)
    model.train(center_ids, context_ids, labels)
    for name, ids in ("center", center_ids), ("context", context_ids):
        moved = (getattr(model, name) != getattr(before, name)).any(axis=1)
        assert set(np.flatnonzero(moved)) == set(ids.flat)


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@on_both
def test_splitting_a_run_into_calls_changes_nothing(optimizer):
    whole, split = (hotloop.Embedding(VOCAB, DIM, optimizer) for _ in range(2))
    data = pairs(5000, 7)  # several chunks of padding
    parts = zip(*(np.split(x, [1, 10, 2000, 4000]) for x in data), strict=True)
    losses = np.concatenate([split.train(*part) for part in parts])
    np.testing.assert_array_equal(whole.train(*data), losses)
    assert_same(whole, split)
    assert whole.steps == 5000


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_threads_change_no_bit(optimizer):
    one, two = (hotloop.Embedding(500, 128, optimizer, threads=n) for n in (1, 2))
    data = pairs(5, 1024, high=500)
    np.testing.assert_array_equal(one.train(*data), two.train(*data))
    assert_same(one, two)


@on_both
def test_new_batch_sizes_steps_and_rates_compile_nothing():
    model = hotloop.Embedding(VOCAB, DIM)
    model.train(*pairs(1, 32))
    before = compile_program.cache_info().misses
    for batch in range(1, 33):
        model.lr = 0.1 / batch
        data = pairs(batch % 3 + 1, batch)
        _, center, _ = torch_train("sgd", 0.1 / batch, model.center, model.context, *data)
        model.train(*data)
        np.testing.assert_allclose(model.center, center, rtol=0, atol=1e-6)
    assert compile_program.cache_info().misses == before


@pytest.mark.parametrize(("batch", "most_bytes"), [(32, 500_000), (31, 2_000_000)])
def test_pairs_are_not_copied_whole(batch, most_bytes):
    model, data = hotloop.Embedding(VOCAB, DIM), pairs(20_000, batch)  # 12 MB
    model.train(*pairs(1, batch))
    tracemalloc.start()
    try:
        model.train(*data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < most_bytes


@on_both
def test_the_seed_fixes_small_random_tables():
    first, again, other = (hotloop.Embedding(VOCAB, DIM, seed=seed) for seed in (1, 1, 2))
    assert_same(first, again)
    assert (first.center != other.center).all()
    assert (first.center != first.context).all()
    assert 0 < np.abs(first.center).max() <= 0.5 / DIM


def test_tables_are_live_views_and_can_be_assigned():
    model = hotloop.Embedding(VOCAB, DIM, lr=1)
    center = model.center
    center[:] = 0
    model.context = np.ones((VOCAB, DIM))
    assert model.train([[3]], [[4]], [[1]]) == pytest.approx([np.log(2)])
    assert center[3].tolist() == [0.5] * DIM
    with pytest.raises(hotloop.InputError, match=r"context has shape \(8,\)"):
        model.context = np.zeros(DIM)
    with pytest.raises(hotloop.InputError, match=r"context\[0, 0\] is nan"):
        model.context = np.full((VOCAB, DIM), np.nan)
    assert (model.context == 1).all()


@on_both
def test_divergence_names_the_step_and_keeps_those_before_it():
    model, data = hotloop.Embedding(VOCAB, DIM), pairs(3000, 7, low=2)
    model.center, model.context = with_row(model.center, 1e30), with_row(model.context, 1e30)
    data[0][2500, 3] = data[1][2500, 3] = 0
    expected = copy.deepcopy(model)
    expected.train(*(x[:2500] for x in data))
    with pytest.raises(hotloop.DivergenceError, match=r"step 2500 .* loss is not finite"):
        model.train(*data)
    assert_same(model, expected)


@on_both
def test_too_high_a_rate_leaves_finite_tables():
    model = hotloop.Embedding(VOCAB, DIM, lr=1e6)
    with pytest.raises(hotloop.DivergenceError):
        model.train(*pairs(100, 32))
    assert np.isfinite(model.center).all()
    assert np.isfinite(model.context).all()


@on_both
def test_an_interrupt_leaves_whole_steps_and_counts_them():
    model, replayed = (hotloop.Embedding(VOCAB, DIM, "adam") for _ in range(2))
    data = pairs(50_000, 31)
    model.train(*data)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                model.train(*data)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    while remaining := model.steps - replayed.steps:
        replayed.train(*(x[:remaining] for x in data))
    assert_same(model, replayed)


@on_both
def test_calls_from_several_threads_take_turns():
    shared, alone = (hotloop.Embedding(VOCAB, DIM, "adam") for _ in range(2))
    data = pairs(2000, 32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.train(*data), range(4)))
    for _ in range(4):
        alone.train(*data)
    assert_same(shared, alone)


@pytest.mark.host_independent
def test_a_child_forked_while_the_model_is_in_use_gets_an_error():
    processes.python("""
        model, held = hotloop.Embedding(4, 2), threading.Event()
        def hold():
            with model._lock.held():
                held.set()
                threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(20)
            try:
                model.train([[0]], [[0]], [[1]])
            except hotloop.HotloopError as error:
                os._exit("forked" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
    """)


def through_file(model, folder):
    model.save(folder / "model.safetensors")
    return hotloop.Embedding.load(folder / "model.safetensors")


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@pytest.mark.parametrize(
    "clone",
    [through_file, lambda m, _: pickle.loads(pickle.dumps(m)), lambda m, _: copy.deepcopy(m)],
    ids=["file", "pickle", "deepcopy"],
)
@on_both
def test_a_copy_continues_bit_for_bit(optimizer, clone, tmp_path):
    model = hotloop.Embedding(VOCAB, DIM, optimizer)
    model.train(*pairs(10, 20))
    model.lr = 0.1 / 3
    other, data = clone(model, tmp_path), pairs(10, 20, seed=1)
    np.testing.assert_array_equal(model.train(*data), other.train(*data))
    assert_same(model, other)


@on_both
def test_a_version_1_checkpoint_loads_and_trains_on():
    model, second = hotloop.Embedding.load(VERSION_1), ([[1, 0, 2]], [[3, 3, 2]], [[1, 1, 0]])
    model.train(*second)
    both = [a + b for a, b in zip(FIRST_STEP, second, strict=True)]
    _, center, context = torch_train("adam", 0.5, TABLE, -TABLE, *both)
    np.testing.assert_allclose([model.center, model.context], [center, context], rtol=0, atol=1e-5)


@pytest.mark.host_independent
@pytest.mark.parametrize(
    "change", [{"vocab": 2**31 - 1}, {"optimizer": "sgd"}, {"dtype": "float64"}, {"lr": None}]
)
def test_a_checkpoint_whose_options_do_not_fit_is_refused(change, tmp_path):
    options, arrays = _checkpoint.read(VERSION_1, "Embedding")
    _checkpoint.write(tmp_path / "model", "Embedding", options | change, arrays)
    with pytest.raises(hotloop.CheckpointError, match="not a valid Embedding"):
        hotloop.Embedding.load(tmp_path / "model")


@pytest.mark.host_independent
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, VOCAB, r"center_ids\[299, 4\] is 40, but the table has 40 rows"),
        (1, -1, r"context_ids\[299, 4\] is -1"),
        (1, 0.5, r"context_ids\[299, 4\] is 0.5"),
        (2, np.float32(2), r"labels\[299, 4\] is 2"),
        (2, np.float32("nan"), r"labels\[299, 4\] is nan"),
    ],
)
@on_both
def test_a_fault_in_the_last_step_changes_nothing(position, value, message):
    model, data = hotloop.Embedding(VOCAB, DIM), list(pairs(300, 20))
    data[position] = data[position].astype(type(value))
    data[position][-1, 4] = value
    with pytest.raises(hotloop.InputError, match=message):
        model.train(*data)
    assert_same(model, hotloop.Embedding(VOCAB, DIM))


@pytest.mark.host_independent
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pairs(0, 4), "center_ids is empty"),
        (pairs(4, 0), "center_ids is empty"),
        (([0], [0], [1]), r"center_ids has shape \(1,\), but it must be \[steps, batch\]"),
        ((*pairs(2, 3)[:2], np.ones((3, 2))), r"labels has shape \(3, 2\)"),
        ([np.broadcast_to(0, (2**40, 4))] * 3, "center_ids as int64 would take"),
    ],
)
def test_wrong_shapes_are_refused(data, message):
    with pytest.raises(hotloop.InputError, match=message):
        hotloop.Embedding(VOCAB, DIM).train(*data)


@pytest.mark.host_independent
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vocab": 0}, ValueError, "vocab is 0"),
        ({"vocab": 2.5}, TypeError, "vocab is 2.5"),
        ({"dim": True}, TypeError, "dim is True"),
        ({"vocab": 2**31 - 1, "dim": 2**16}, ValueError, "would take .* GiB"),
        ({"optimizer": "lion"}, ValueError, "optimizer is 'lion'.*'adagrad'"),
        ({"lr": -0.1}, ValueError, "lr is -0.1"),
        ({"lr": float("nan")}, ValueError, "lr is nan"),
        ({"lr": "0.1"}, TypeError, "lr is '0.1'"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"dtype": np.float16}, ValueError, "dtype is 'float16'"),
        ({"dtype": torch.int64}, ValueError, "dtype is 'int64'"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"device": 0}, TypeError, "device is 0"),
        ({"backend": "native", "device": "cuda"}, ValueError, "for the CPU"),
        ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
        ({"threads": 0}, ValueError, "threads is 0"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, message):
    with pytest.raises(hotloop.HotloopError, match=message) as caught:
        hotloop.Embedding(**{"vocab": VOCAB, "dim": DIM} | options)
    assert isinstance(caught.value, error)


@pytest.mark.parametrize("name", ["optimizer", "seed", "learning_rate"])
def test_assigning_a_fixed_option_is_refused(name):
    with pytest.raises(hotloop.InputError, match=name):
        setattr(hotloop.Embedding(4, 2), name, 2)


@on_both
def test_finite_loss_with_an_overflowing_step_stores_nothing():
    model = hotloop.Embedding(40, 8, lr=100)
    model.center, model.context = with_row(model.center, 1e37), with_row(model.context, 1e-3)
    before = model.context.copy()
    with pytest.raises(hotloop.DivergenceError, match="norm"):
        model.train([[0]], [[0]], [[0]])
    np.testing.assert_array_equal(model.context, before)
