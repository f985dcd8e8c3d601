"""The optimisers' rules against `torch.optim`, on dense and sparse gradients."""

import functools
import inspect

import numpy as np
import pytest
import torch

from hotloop._fuse.graph import Graph, Sparse, Unsupported
from support.fuse_ops import aten, call, run

pytestmark = pytest.mark.host_independent

STEPS, SHAPE = 6, (7, 3)
HAS_DECOUPLED_ADAM = "decoupled_weight_decay" in inspect.signature(torch.optim.Adam).parameters

DENSE = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.3, "maximize": True}),
    *[("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True})] * HAS_DECOUPLED_ADAM,
    ("AdamW", {"weight_decay": 0.3, "betas": (0.0, 0.5), "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.1, "centered": True}),
    ("RMSprop", {"momentum": 0.7, "weight_decay": 0.2}),
    ("RMSprop", {"momentum": 0.7, "centered": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.3, "weight_decay": 0.1, "eps": 0.1, "maximize": True}),
]
SPARSE = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.3}),
    ("SparseAdam", {}),
    ("SparseAdam", {"betas": (0.5, 0.6), "eps": 0.1, "maximize": True}),
]
CASES = [(*case, False) for case in DENSE] + [(*case, True) for case in SPARSE]


def eager(kind, options, start, grads, ids):
    param = start.clone().requires_grad_()
    optimiser = getattr(torch.optim, kind)([param], lr=0.05, **options)
    with torch.sparse.check_sparse_tensor_invariants():
        for step, grad in enumerate(grads):
            if ids is not None:
                kept = ids[step] >= 0
                grad = torch.sparse_coo_tensor(ids[step][kept][None], grad[kept], SHAPE)
            param.grad = grad.clone()
            optimiser.step()
    state = {key: torch.as_tensor(x).to_dense() for key, x in optimiser.state[param].items()}
    return {"param": param.detach(), **state}, optimiser.param_groups[0]


@functools.cache
def outcomes(dtype):
    """What each case leaves, compiled and eagerly. One program holds them all."""
    torch.manual_seed(0)
    start, grads = torch.randn(SHAPE, dtype=dtype), torch.randn(STEPS, *SHAPE, dtype=dtype)
    ids = torch.randint(-1, 5, (STEPS, SHAPE[0]))
    graph, arrays, expected = Graph(), {"grads": grads.numpy(), "ids": ids.numpy()}, []
    dense = graph.input("grads", "data", SHAPE, dtype)
    sparse = Sparse(SHAPE, graph.input("ids", "data", SHAPE[:1], torch.int64), dense)
    for number, (kind, options, is_sparse) in enumerate(CASES):
        final, group = eager(kind, options, start, grads, ids if is_sparse else None)
        first = {key: torch.zeros_like(x) for key, x in final.items()} | {"param": start.clone()}
        if "dampening" in options:
            first["started"] = torch.tensor(False)
        state = {
            key: graph.input(f"{number} {key}", "state", x.shape, x.dtype)
            for key, x in first.items()
        }
        grad = sparse if is_sparse else dense
        param, state = graph.optimise(kind, state.pop("param"), grad, state, group)
        for key, value in {"param": param, **state}.items():
            graph.update(f"{number} {key}", value)
            arrays[f"{number} {key}"] = first[key].numpy()
        expected.append((first, final))
    assert run(graph, arrays, STEPS)[0] is None
    return expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("number", range(len(CASES)), ids=[str(case) for case in CASES])
def test_optimiser_leaves_what_torch_does(number, dtype):
    actual, expected = outcomes(dtype)[number]
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    actual = {key: actual[key] for key in expected}
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_a_sparse_step_leaves_other_rows_unread():
    graph, shape = Graph(), (1000, 4)
    state = {
        key: graph.input(key, "state", shape, torch.float32) for key in ("exp_avg", "exp_avg_sq")
    }
    table = graph.input("table", "state", shape, torch.float32)
    grad = Sparse(shape, graph.constant(np.array([5, -1, 5])), graph.full((3, 4), 1, torch.float32))
    options = {"lr": 0.5, "betas": (0.5, 0.5), "eps": 0.0}
    table, state = graph.optimise(
        "SparseAdam", table, grad, {**state, "step": graph.number(0, torch.int64)}, options
    )
    arrays = {key: np.ones(shape, np.float32) for key in ("table", "exp_avg", "exp_avg_sq")}
    for key, value in zip(arrays, (table, state["exp_avg"], state["exp_avg_sq"]), strict=True):
        graph.update(key, value)
    assert run(graph, arrays)[0] is None
    assert arrays["exp_avg"][5].tolist() == [1.5] * 4
    assert all((np.delete(array, 5, 0) == 1).all() for array in arrays.values())


@pytest.mark.parametrize(
    ("kind", "is_sparse", "message"),
    [
        ("LBFGS", False, "Use one of SGD"),
        ("Adam", True, "needs SGD"),
        ("SparseAdam", False, "Use Adam"),
    ],
)
def test_what_no_rule_covers_is_refused(kind, is_sparse, message):
    graph = Graph()
    param = graph.input("param", "state", SHAPE, torch.float32)
    grad = Sparse(SHAPE, graph.iota(SHAPE[0]), param) if is_sparse else param
    with pytest.raises(Unsupported, match=message):
        graph.optimise(kind, param, grad, {}, {"lr": 1, "betas": (0.9, 0.9), "eps": 1})


def test_plain_descent_on_a_dense_embedding_touches_only_its_rows():
    graph, grad = Graph(), torch.ones(2, 3)
    backward = aten.embedding_dense_backward.default
    parts = [call(graph, backward, grad, torch.tensor(i), 7, 6, False) for i in ([1, 6], [1, 2])]
    table = graph.input("table", "state", SHAPE, torch.float32)
    new, _ = graph.optimise("SGD", table, parts[0] + parts[1], {}, {"lr": 0.5})
    graph.update("table", new)
    assert "scatter_add" not in graph.key().nodes
    _, arrays = run(graph, {"table": np.zeros(SHAPE, np.float32)})
    assert arrays["table"][:, 0].tolist() == [0, -1, -0.5, 0, 0, 0, 0]
