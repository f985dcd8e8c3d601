"""Each operation through `hotloop.fuse` against eager torch: values, gradients and dtypes."""

import functools
import inspect
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hotloop
from hotloop._fuse.graph import Graph
from support import fuse_ops_cases as cases
from support.backends import FUSE_BACKENDS, marks_on
from support.fuse_ops import aten, call, evaluate

pytestmark = pytest.mark.host_independent

TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-10}

# Long formulas get the dtype that shows a small slip in them. Moving elements needs only one.
ONE_DTYPE = {"layers": [torch.float64], "losses": [torch.float64]}
ONE_DTYPE |= {group: [torch.float32] for group in ("order", "layout", "forms")}
# Sorts and scans have the most StableHLO of their own. `make test-long` runs every group on XLA.
ON_XLA_IN_CI = ("xla as on a gpu", "order")


def values_and_gradients(function, args):
    results = [x for x in tree_leaves(function(*args)) if x is not None]
    live = [x for x in results if x.grad_fn is not None]
    leaves = [x for x in tree_leaves(args) + results if getattr(x, "is_leaf", False)]
    leaves = [x for x in leaves if x.requires_grad]
    if live:
        weights = [torch.arange(x.numel()).view(x.shape).to(x.dtype) * 5 % 7 - 2.5 for x in live]
        results += torch.autograd.grad(live, leaves, weights, allow_unused=True)
    return [x.detach().clone() for x in results if x is not None]


def step_of(group, dtype):
    """A function that runs all of a group's cases, on inputs of its own."""
    tensors = {
        key: x.requires_grad_(x.is_floating_point()) for key, x in cases.inputs(dtype).items()
    }
    tensors["layers"] = {key: layer.to(dtype) for key, layer in cases.modules().items()}
    calls = {}
    for name, case in cases.GROUPS[group].items():
        function, *bound = case if isinstance(case, tuple) else (case,)
        names = list(inspect.signature(function).parameters)[len(bound) :]
        calls[name] = functools.partial(function, *bound), [tensors[key] for key in names]
    return lambda: {name: values_and_gradients(*each) for name, each in calls.items()}


@functools.cache
def outcomes(group, dtype, where):
    """For each case of a group, its pairs of results. One program holds them all, to save time."""
    fused = hotloop.fuse(step_of(group, dtype))
    expected, actual = step_of(group, dtype)(), fused()
    assert fused._cache.latest.backend.name == where.split()[0]
    return {name: list(zip(actual[name], each, strict=True)) for name, each in expected.items()}


@pytest.mark.parametrize(
    ("fuse_backend", "group", "dtype", "name"),
    [
        pytest.param(x, group, dtype, name, marks=marks_on(x, (x, group) == ON_XLA_IN_CI))
        for x in FUSE_BACKENDS
        for group in cases.GROUPS
        for dtype in ONE_DTYPE.get(group, TOLERANCES)
        for name in cases.GROUPS[group]
    ],
    ids=str,
    indirect=["fuse_backend"],
)
def test_operation_matches_eager(fuse_backend, group, dtype, name):
    compare(outcomes(group, dtype, fuse_backend)[name], dtype, name)


def compare(outcome, dtype, name):
    for actual, expected in outcome:
        tolerance = max(TOLERANCES[dtype], TOLERANCES.get(expected.dtype, 0))
        tolerance = max(tolerance, cases.INEXACT.get(name, 0))
        tolerance *= expected.is_floating_point()
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
        )


def test_the_rules_for_views_match_eager():
    """A recorded view needs no rule, but one inside a decomposition does."""
    graph, values, expected = Graph(), {}, {}

    class Views(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op.is_view and op not in (aten.as_strided.default, aten.detach.default):
                lowered = tree_leaves(call(graph, op, *args, **(kwargs or {})))
                for value, tensor in zip(lowered, tree_leaves(result), strict=True):
                    assert value.shape == tensor.shape, op
                    if tensor.numel():
                        name = f"{op} {len(values)}"
                        values[name], expected[name] = value, tensor.detach().clone()[None]
            return result

    step = step_of("layout", torch.float32)
    with Views():
        step()
    assert len(expected) > 50
    torch.testing.assert_close(evaluate(graph, values), expected, rtol=0, atol=0, equal_nan=True)


def test_trigamma_has_its_known_values():
    graph, x = Graph(), torch.tensor([1, 0.5, -0.5], dtype=torch.float64)
    (y,) = evaluate(graph, {"y": call(graph, aten.polygamma.default, 1, x)})["y"].tolist()
    assert y == pytest.approx([math.pi**2 / 6, math.pi**2 / 2, math.pi**2 / 2 + 4], rel=1e-14)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_cuda_cells_match_the_cpu_ones(kind):
    torch.manual_seed(0)
    graph, width = Graph(), 6 if kind == "gru" else 8
    a, b, bias, state = (torch.randn(*s) for s in ((3, width), (3, width), (width,), (3, 2)))
    grad, eye = torch.randn(3, 2), torch.eye(width)
    leaves = [x.requires_grad_() for x in (a, bias, state)]
    # The hidden gates are `b` whatever the state, as they are to the fused kernels.
    rest = eye, torch.zeros(width, 2), bias, b.requires_grad_()
    cell = getattr(aten, f"_thnn_fused_{kind}_cell").default
    *results, workspace = call(graph, cell, a, b, state, bias, torch.zeros(width))
    if kind == "gru":
        expected = [torch.gru_cell(a, state, *rest)]
        backward = aten._thnn_fused_gru_cell_backward.default
        d_a, d_b, d_state, d_bias, _ = call(graph, backward, grad, workspace, True)
    else:
        expected = list(torch.lstm_cell(a, (state.detach(), state), *rest))
        backward = aten._thnn_fused_lstm_cell_backward_impl.default
        d_a, d_state, d_bias = call(graph, backward, grad, grad, state, results[1], workspace, True)
        d_b = d_a
    expected += torch.autograd.grad(expected, [*leaves, b], [grad] * len(expected))
    values = {str(i): x for i, x in enumerate([*results, d_a, d_bias, d_state, d_b])}
    torch.testing.assert_close([x[0] for x in evaluate(graph, values).values()], expected)


@pytest.mark.parametrize("has_weight", [False, True])
def test_cudas_rms_norm_matches_the_cpus(has_weight):
    graph, (x, grad), weight = Graph(), torch.randn(2, 3, 4, 5), torch.randn(4, 5)
    leaves = [x.requires_grad_(), weight.requires_grad_()][: 1 + has_weight]
    weight = weight if has_weight else None
    expected = [torch.rms_norm(x, [4, 5], weight)]
    expected += torch.autograd.grad(expected, leaves, grad)
    y, scale = call(graph, aten._fused_rms_norm.default, x, [4, 5], weight, None)
    backward = aten._fused_rms_norm_backward.default
    grads = call(graph, backward, grad, x, [4, 5], scale, weight, [True, has_weight])
    values = {str(i): x for i, x in enumerate([y, *grads[: len(leaves)]])}
    torch.testing.assert_close([x[0] for x in evaluate(graph, values).values()], expected)


@pytest.mark.parametrize("scale", [1e19, 1e37, 1e-25])
def test_deviations_neither_overflow_nor_vanish(scale):
    def statistics(x):
        return x.std(), x.std(0), *torch.std_mean(x, 1), torch.var_mean(x)[1]

    x = torch.arange(16.0).view(4, 4) * scale
    expected = [each.float() for each in statistics(x.double())]
    torch.testing.assert_close(list(hotloop.fuse(statistics)(x)), expected, rtol=1e-6, atol=0)
