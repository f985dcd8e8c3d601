"""`embedding_grad` against torch in float64. Tests share shapes, since each new one compiles."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hotloop
from hotloop._bridge import compile_program
from support.backends import on_both

CENTERS, CONTEXTS, DIM = 11, 7, 5


def problem(count=20, dtype=np.float32, seed=0, shape=(CENTERS, CONTEXTS, DIM)):
    rng, (centers, contexts, dim) = np.random.default_rng(seed), shape
    return {
        "center": rng.standard_normal((centers, dim)).astype(dtype),
        "context": rng.standard_normal((contexts, dim)).astype(dtype),
        "center_ids": rng.integers(centers, size=count),
        "context_ids": rng.integers(contexts, size=count),
        "labels": rng.choice([0, 1, 0.25], count).astype(dtype),
    }


def torch_grad(center, context, center_ids, context_ids, labels):
    a, b, y = (torch.tensor(x, dtype=torch.float64) for x in (center, context, labels))
    z = (a.requires_grad_()[center_ids] * b.requires_grad_()[context_ids]).sum(-1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(z, y)
    loss.backward()
    return loss.item(), a.grad.numpy(), b.grad.numpy()


def assert_close(found, expected, tolerance=1e-5):
    for x, y in zip(found, expected, strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


@on_both
def test_one_pair_worked_on_paper():
    args = problem()
    args["center"][3], args["context"][4] = [2, 0, 0, 0, 0], [0, 6, 0, 0, 0]
    loss, d_center, d_context = hotloop.embedding_grad(
        args["center"], args["context"], [3], [4], [True]
    )
    assert loss == pytest.approx(np.log(2))
    assert d_center[3].tolist() == [0, -3, 0, 0, 0]
    assert d_context[4].tolist() == [-1, 0, 0, 0, 0]
    assert np.count_nonzero(d_center) == np.count_nonzero(d_context) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("scale", [1, 30, 1e6])
@on_both
def test_matches_torch_with_repeated_ids_at_any_logit(dtype, tolerance, scale):
    for count in (20, 32, 9, 31, 150):
        args = problem(count, dtype, seed=count)
        args["center"] *= scale
        found = hotloop.embedding_grad(**args)
        assert all(x.dtype == dtype for x in found)
        assert_close(found, torch_grad(**args), tolerance)


@pytest.mark.parametrize("shape", [(1, 1, 1), (100_277, 100_277, 2), (300, 2, 131)])
def test_matches_torch_at_awkward_shapes(shape):
    args = problem(100, shape=shape)
    assert_close(hotloop.embedding_grad(**args), torch_grad(**args))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@on_both
def test_sparse_gives_distinct_ids_and_summed_rows(dtype):
    for count in (1, 5, 32, 20):
        args = problem(count, dtype, seed=count)
        loss, (i, d_center), (j, d_context) = hotloop.embedding_grad(**args, sparse=True)
        assert i.tolist() == sorted(set(args["center_ids"]))
        assert j.tolist() == sorted(set(args["context_ids"]))
        expected = torch_grad(**args)
        assert_close((loss, d_center, d_context), (expected[0], expected[1][i], expected[2][j]))


@on_both
def test_rows_that_no_pair_names_are_not_read():
    args = problem()
    args["center_ids"] = args["center_ids"].clip(1, CENTERS - 2)
    expected = torch_grad(**args)
    args["center"][[0, -1]] = np.nan
    assert_close(hotloop.embedding_grad(**args), expected)


def test_a_new_number_of_pairs_rarely_compiles():
    before = compile_program.cache_info().misses
    for count in range(1, 129):
        args = problem(count, seed=count)
        assert_close(hotloop.embedding_grad(**args), torch_grad(**args))
    assert compile_program.cache_info().misses - before <= 3


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_tables_are_not_copied(wrap):
    args = problem(shape=(100_000, 100_000, 8))
    tables = {name: wrap(args[name]) for name in ("center", "context")}
    hotloop.embedding_grad(**args, sparse=True)
    tracemalloc.start()
    try:
        hotloop.embedding_grad(**args | tables, sparse=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < args["center"].nbytes / 10


@pytest.mark.parametrize("count", [20, 32])
@on_both
def test_keeps_none_of_the_callers_arrays(count):
    args = problem(count)
    _, *grads = hotloop.embedding_grad(**args)
    references = [weakref.ref(array) for array in (*args.values(), *grads)]
    del args, grads
    assert all(reference() is None for reference in references)


@on_both
def test_a_later_call_leaves_earlier_results_alone():
    first = hotloop.embedding_grad(**problem(seed=1))
    hotloop.embedding_grad(**problem(seed=2))
    assert_close(first, torch_grad(**problem(seed=1)))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


CONVERSIONS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": read_only,
    "misaligned": misaligned,
    "float64": lambda x: x.astype(np.float64),
    "torch": torch.from_numpy,
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@on_both
def test_each_argument_may_have_another_form(convert):
    args = problem(32)
    for name, array in args.items():
        assert_close(hotloop.embedding_grad(**args | {name: convert(array)}), torch_grad(**args))


@pytest.mark.parametrize("ids", [np.uint8, np.int16, np.int32, np.uint64])
@pytest.mark.parametrize("labels", [bool, np.int64, np.float16])
@on_both
def test_other_integer_and_label_types_are_converted(ids, labels):
    args = problem()
    args["labels"] = args["labels"].round()
    given = {"center_ids": args["center_ids"].astype(ids), "labels": args["labels"].astype(labels)}
    assert_close(hotloop.embedding_grad(**args | given), torch_grad(**args))


def test_negative_zero_is_a_label():
    args = problem() | {"labels": np.full(20, -0.0, np.float32)}
    assert_close(hotloop.embedding_grad(**args), torch_grad(**args))


@on_both
def test_tensors_give_tensors_whatever_torchs_defaults():
    args = problem()
    tensors = {name: torch.from_numpy(array) for name, array in args.items()}
    tensors["center"] = torch.nn.Parameter(tensors["center"])
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    try:
        dense = hotloop.embedding_grad(**tensors)
        _, (ids, rows), _ = hotloop.embedding_grad(**tensors, sparse=True)
        losses = hotloop.Embedding(CENTERS, DIM).train(*(t[None] for t in [*tensors.values()][2:]))
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    assert {(x.dtype, x.device.type) for x in (*dense, rows, losses)} == {(torch.float32, "cpu")}
    assert ids.dtype == torch.int64
    assert_close(dense, torch_grad(**args))


@on_both
def test_threads_at_once_get_their_own_results():
    problems = [problem(10 + seed % 23, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: hotloop.embedding_grad(**args), problems))
    for found, args in zip(results, problems, strict=True):
        assert_close(found, torch_grad(**args))


HUGE = np.broadcast_to(np.float32(0), (2**40, DIM))


@pytest.mark.host_independent
@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("center_ids", [0, 11], ValueError, r"center_ids\[1\] is 11, but the table has 11 rows"),
        ("context_ids", [7, 0], ValueError, r"context_ids\[0\] is 7, but the table has 7 rows"),
        ("center_ids", [0, -1], ValueError, r"center_ids\[1\] is -1"),
        ("center_ids", np.array([0, 2**64 - 1], np.uint64), ValueError, "18446744073709551615"),
        ("center_ids", [0, 1.5], ValueError, r"center_ids\[1\] is 1.5, but ids are whole"),
        ("center_ids", [0, np.nan], ValueError, r"center_ids\[1\] is nan"),
        ("center_ids", [0, np.inf], ValueError, r"center_ids\[1\] is inf"),
        ("center_ids", [True, False], TypeError, "center_ids holds bools"),
        ("center_ids", ["a", "b"], TypeError, "center_ids must hold real numbers"),
        ("center_ids", [], ValueError, "center_ids is empty"),
        ("center_ids", [[0, 1]], ValueError, r"center_ids has shape \(1, 2\)"),
        ("context_ids", [0, 1, 2], ValueError, r"context_ids has shape \(3,\)"),
        ("labels", [1], ValueError, r"labels has shape \(1,\)"),
        ("labels", 1, ValueError, r"labels has shape \(\)"),
        ("labels", None, TypeError, "labels must hold real numbers"),
        ("labels", [1, -1], ValueError, r"labels\[1\] is -1"),
        ("labels", [1, 1 + 1e-12], ValueError, r"labels\[1\] is 1.000000000001"),
        ("labels", np.float32([1.0000001, 0]), ValueError, r"labels\[0\] is 1.0000001"),
        ("labels", np.float32([0, np.nan]), ValueError, r"labels\[1\] is nan"),
        ("center", np.zeros(5), ValueError, r"center has shape \(5,\)"),
        ("center", np.zeros((0, 5)), ValueError, r"center has shape \(0, 5\)"),
        ("center", np.zeros((11, 5), complex), TypeError, "center must hold real numbers"),
        ("center", HUGE, ValueError, "copy of center would take"),
        ("context", np.zeros((7, 4)), ValueError, r"context has shape \(7, 4\)"),
        ("context", [[1.0], [1.0, 2.0]], ValueError, "context can't be read"),
        ("sparse", "no", TypeError, "sparse is 'no'"),
        ("backend", "jax", ValueError, "backend is 'jax'"),
        ("threads", 0, ValueError, "threads is 0"),
    ],
)
@on_both
def test_bad_input_is_refused_by_name(name, value, error, message):
    with pytest.raises(hotloop.HotloopError, match=message) as caught:
        hotloop.embedding_grad(**problem(2) | {name: value})
    assert isinstance(caught.value, error)


@pytest.mark.host_independent
def test_a_batch_past_the_limit_is_refused():
    with pytest.raises(hotloop.InputError, match="the most at dim 65536 is 2048"):
        hotloop.embedding_grad(**problem(2049, shape=(1, 1, 65536)))
