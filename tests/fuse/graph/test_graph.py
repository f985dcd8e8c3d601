"""The graph builder: its keys, its checks, its refusals, and views of storage."""

import random

import numpy as np
import pytest
import torch

from hotloop._fuse.graph import Graph, Unsupported
from hotloop._fuse.lowering import lower, read_strided, weak, write_strided
from support.fuse_ops import aten, call, evaluate, run

pytestmark = pytest.mark.host_independent


def scaled_draw(factor, fill, size=3):
    graph = Graph()
    x = graph.input("x", "state", (size,), torch.float32)
    graph.input("unread", "hyper", (size,), torch.float32)
    graph.update("x", call(graph, aten.mul.Tensor, x, factor))
    graph.output("ids", call(graph, aten.randint.default, fill, [50]))
    return graph


def test_other_numbers_share_a_program_and_take_effect():
    programs = set()
    for factor, fill in [(0.5, 1), (1.0, 2), (0, 3), (3, 3)]:
        graph = scaled_draw(factor, fill)
        programs.add(graph.compile())
        _, arrays = run(graph, {"x": np.ones(3, np.float32)})
        assert arrays["x"].tolist() == [factor] * 3
        assert set(arrays["ids"][0]) == set(range(fill))
    assert len(programs) == 1
    assert "unread" not in programs.pop().ports
    assert graph.reads() == {"x", "rng"}
    assert scaled_draw(3, 3, size=4).key() != graph.key()


def test_a_decompositions_own_numbers_are_shared_and_a_users_are_not():
    def program(first, second):
        graph = Graph()
        x = graph.input("x", "hyper", (3,), torch.float32)
        assert call(graph, aten.gelu.default, x) is call(graph, aten.gelu.default, x)
        graph.output("first", call(graph, aten.leaky_relu.default, x, first))
        graph.output("second", call(graph, aten.leaky_relu.default, x, second))
        return graph.key()

    assert program(0.5, 0.5) == program(0.1, 0.2)


def test_a_weak_value_promotes_as_a_number():
    graph = Graph()
    half = weak(graph.number(0.5, torch.float64))
    values = {
        "float": call(graph, aten.mul.Tensor, torch.tensor(3.0), half),
        "int": call(graph, aten.add.Tensor, torch.tensor([3]), half),
    }
    expected = {"float": torch.tensor([1.5]), "int": torch.tensor([[3.5]])}
    torch.testing.assert_close(evaluate(graph, values), expected)


def test_any_text_names_a_port_or_a_check():
    graph, text = Graph(), '"\\\n\x00\x7f😀 $(x)'
    graph.check(graph.input(text, "data", (), torch.bool), text)
    assert run(graph, {text: np.array([True, False])}, steps=2)[0] == (1, text)


X = torch.ones(3, 2)

# Each takes one index. With it are the lowest index allowed, and the first that is too high.
INDEXED = {
    "index": (lambda i: (aten.index.Tensor, X, [i]), -3, 3),
    "index_put": (lambda i: (aten.index_put.default, X, [None, i], X[:, :1]), -2, 2),
    "index_select": (lambda i: (aten.index_select.default, X, 1, i), 0, 2),
    "index_add": (lambda i: (aten.index_add.default, X, 0, i, X[:1]), 0, 3),
    "gather": (lambda i: (aten.gather.default, X[:, 0], 0, i), 0, 3),
    "scatter": (lambda i: (aten.scatter.value, X[0], 0, i, 1), 0, 2),
    "take": (lambda i: (aten.take.default, X, i), -6, 6),
    "embedding": (lambda i: (aten.embedding.default, X, i), 0, 3),
    "embedding_bag": (lambda i: (aten._embedding_bag.default, X, i, torch.tensor([0])), 0, 3),
    "nll_loss": (lambda i: (aten.nll_loss_forward.default, X[:1], i, None, 1, -100), 0, 2),
    "one_hot": (lambda i: (aten.one_hot.default, i, 4), 0, 4),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_stops_the_step_that_has_it(name):
    arguments, low, high = INDEXED[name]
    graph = Graph()
    graph.place = "train.py:7"
    result = call(graph, *arguments(graph.input("ids", "data", (1,), torch.int64)))
    graph.output("result", result[0] if isinstance(result, tuple) else result)
    graph.update("steps", graph.input("steps", "state", (), torch.int64) + 1)
    for bad in (low - 1, high, 2**62, -(2**63)):
        arrays = {"ids": np.array([[low], [high - 1], [bad]]), "steps": np.zeros((), np.int64)}
        failure, _ = run(graph, arrays, steps=3)
        assert failure == (
            2,
            f"an index is out of range for a dimension of size {high} (train.py:7)",
        )
        assert arrays["steps"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((aten.remainder.Tensor, torch.tensor([4]), torch.tensor([0])), "divided by zero"),
        ((aten.multinomial.default, torch.tensor([1.0, -1, 2]), 1), "probabilities"),
        ((aten.multinomial.default, torch.zeros(2), 1), "not all 0"),
        ((aten.bernoulli.default, torch.tensor([1.5])), "between 0 and 1"),
        ((aten.binary_cross_entropy.default, X * 2, X), "between 0 and 1"),
        ((aten.normal.Tensor_Tensor, X, -X), "standard deviation"),
        ((aten._embedding_bag.default, X, torch.tensor([0]), torch.tensor([0, 2])), "offsets"),
    ],
    ids=lambda x: x if isinstance(x, str) else str(x[0]),
)
def test_values_that_eager_rejects_fail_a_check(arguments, message):
    with pytest.raises((RuntimeError, IndexError)):
        arguments[0](*arguments[1:])
    graph = Graph()
    call(graph, *arguments)
    assert message in run(graph)[0].message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((aten.nonzero.default, X), "use the mask as a weight"),
        ((aten.index.Tensor, X, [X > 0]), "use the mask as a weight"),
        ((aten.index_put.default, X, [X > 0], X.flatten()), "torch.where"),
        ((aten._unique2.default, X), "depends on the data"),
        ((aten.linalg_eig.default, X[:2]), "linalg_eig can't be compiled"),
        ((aten.view.dtype, X, torch.int32), "another dtype"),
        ((aten.neg.default, X.half()), "torch.float16 can't be compiled"),
    ],
    ids=lambda x: x if isinstance(x, str) else str(x[0]),
)
def test_what_cannot_be_compiled_is_refused_with_a_way_out(arguments, message):
    with pytest.raises(Unsupported, match=message):
        call(Graph(), *arguments)


def test_sparse_gradients_add_up_and_skip_the_padding():
    graph, ids, grad = Graph(), torch.tensor([[1, 2], [1, 0]]), torch.arange(12.0).view(2, 2, 3)
    sparse = call(graph, aten.embedding_backward.default, grad, ids, 4, 2, False, True)
    total, _ = lower(graph, aten.add_.Tensor, (sparse, sparse), {"alpha": 2})
    values = {"sparse": total, "dense": call(graph, aten.sub.Tensor, torch.zeros(4, 3), total)}
    expected = 3 * aten.embedding_backward(grad, ids, 4, 2, False, False)[None]
    torch.testing.assert_close(evaluate(graph, values), {"sparse": expected, "dense": -expected})


def random_view(rng, x):
    for _ in range(rng.randint(1, 4)):
        axis = rng.randrange(x.ndim)
        match rng.randrange(5):
            case 0:
                x = x.movedim(axis, 0)
            case 1 if x.ndim > 1:
                x = x.select(axis, rng.randrange(x.shape[axis]))
            case 2 if x.is_contiguous():
                x = x.flatten()[x.numel() % 2 :].view(-1, 2) if x.numel() > 1 else x
            case 3 if x.ndim > 1:
                x = x.diagonal()
            case _:
                start = rng.randrange(x.shape[axis])
                x = aten.slice(x, axis, start, start + rng.randint(1, 9), rng.randint(1, 3))
    return x


def test_random_views_are_read_and_written_as_torch_does():
    graph, rng, values, expected = Graph(), random.Random(0), {}, {}
    for number in range(150):
        base = torch.arange(120.0).view(4, 5, 6)
        storage, view = graph.constant(base), random_view(rng, base)
        place = view.stride(), view.storage_offset()
        values[f"read {number}"] = read = read_strided(storage, view.shape, *place)
        values[f"written {number}"] = write_strided(storage, -read, *place)
        expected[f"read {number}"] = view.clone()[None]
        view.neg_()
        expected[f"written {number}"] = base[None]
    torch.testing.assert_close(evaluate(graph, values), expected)


def test_a_view_that_overlaps_itself_is_not_written():
    graph = Graph()
    for strides in [(0, 1), (1, 1)]:
        with pytest.raises(Unsupported, match="share memory"):
            write_strided(graph.constant(torch.ones(6)), graph.constant(X), strides, 0)
