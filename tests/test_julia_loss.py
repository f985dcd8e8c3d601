"""`hotloop.julia_loss`, against the same functions written in torch."""

import copy
import pickle

import numpy as np
import pytest
import torch

import hotloop

SOURCE = """
using LinearAlgebra, Statistics

pair(w, c, y) = softplus(dot(w, c)) - y * dot(w, c)

function skipgram(W, C, ids, others, labels, λ = 0)
    errors = (pair(W[i, :], C[j, :], y) for (i, j, y) in zip(ids, others, labels))
    return mean(errors) + λ * sum(abs2, W)
end

planes(x, w) = tanh.(x[:, 2, :] * w)
head(x, n) = sum(x[1:n])
branching(x) = x[1] > 0 ? x[1] : 0
secret(x) = error("the secret is 42")
endless(x) = 1 + endless(x)
leaving(x) = exit(3)
"""


@pytest.fixture(scope="module")
def skipgram():
    return hotloop.julia_loss(SOURCE, "skipgram")


def in_torch(table, context, ids, others, labels, penalty=0):
    logits = (table[ids - 1] * context[others - 1]).sum(-1)
    errors = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    return errors + penalty * table.square().sum()


def problem(*steps, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    tables = [torch.randn(50, 3, generator=generator, dtype=dtype).requires_grad_() for _ in "wc"]
    ids, others = torch.randint(1, 51, (2, *steps, 20), generator=generator)
    return tables, (ids, others, torch.rand(*steps, 20, generator=generator) < 0.5)


def test_numpy_arrays_give_torchs_value_and_gradients(skipgram):
    tables, batch = problem()
    expected = in_torch(*tables, *batch, 0.1)
    arrays = [x.detach().numpy() for x in (*tables, *batch)]
    arrays[0], arrays[2] = np.asfortranarray(arrays[0]), arrays[2].astype(">i2")
    value, grads = skipgram.value_and_grad(*arrays, 0.1, wrt=[1, 0])
    assert value == pytest.approx(expected.item()) == skipgram(*arrays, 0.1)
    for grad, wanted in zip(grads, torch.autograd.grad(expected, tables[::-1]), strict=True):
        np.testing.assert_allclose(grad, wanted, atol=1e-12)
    assert skipgram.arguments == ("W", "C", "ids", "others", "labels", "λ")


def test_backward_passes_through_an_array_that_keeps_pythons_axes():
    planes = hotloop.julia_loss(SOURCE, "planes")
    x, w = torch.randn(4, 3, 2, requires_grad=True), torch.randn(2, 5, requires_grad=True)
    weights, expected, found = torch.randn(4, 5), torch.tanh(2 * x[:, 1] @ w), planes(2 * x, w)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, w), weights) for y in (found, expected))
    )


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_it_is_part_of_a_fused_program(skipgram, backend):
    def training(loss):
        tables, batches = problem(6, dtype=torch.float32)
        optimizer = torch.optim.Adam(tables, lr=0.1)

        def step(ids, others, labels):
            value = 3 * loss(tables[0].tanh(), tables[1], ids, others, labels, 0.01)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            return value.detach()

        return step, tables, batches

    step, expected, batches = training(in_torch)
    losses = torch.stack([step(*batch) for batch in zip(*batches, strict=True)])
    step, tables, _ = training(skipgram)
    fused = hotloop.fuse(step, backend=backend)
    torch.testing.assert_close(fused.run(*batches), losses)
    torch.testing.assert_close(tables, expected, atol=1e-4, rtol=0)
    assert "julia_loss" in fused.explain()
    assert "Host calls" not in fused.explain()
    hotloop.fuse(step, backend=backend, verify=True)(*(x[0] for x in batches))

    before, (ids, others, labels) = copy.deepcopy(tables), (x[0] for x in batches)
    with pytest.raises(hotloop.InputError, match="In others, an index is outside 1:50"):
        fused(ids, others * 0, labels)
    torch.testing.assert_close(tables, before, atol=0, rtol=0)


def test_a_second_derivative_is_refused_and_not_taken_for_zero(skipgram):
    tables, batch = problem()
    loss = skipgram(*tables, *batch, 0.1)
    (grad,) = torch.autograd.grad(loss, tables[0], create_graph=True)
    with pytest.raises(hotloop.InputError, match="can't differentiate"):
        (loss + grad.square().sum()).backward()


def test_a_python_integer_may_be_a_size():
    head = hotloop.julia_loss(SOURCE, "head")
    assert [head([1.0, 2.0, 4.0], n) for n in (2, 3)] == [3, 7]


def test_a_file_may_include_others_and_survives_pickling(tmp_path):
    (tmp_path / "helper.jl").write_text("twice(x) = 2x")
    (tmp_path / "loss.jl").write_bytes(
        '\ufeffinclude("helper.jl") # 🙂\r\nf(x) = sum(twice, x)\r\n'.encode()
    )
    loss = pickle.loads(pickle.dumps(hotloop.julia_loss(tmp_path / "loss.jl", "f")))
    value, (grad,) = loss.value_and_grad(torch.ones(2))
    assert (value.tolist(), grad.tolist()) == (4, [2, 2])


@pytest.mark.parametrize(
    ("change", "error", "argument", "text"),
    [
        ({2: np.zeros(20, int)}, hotloop.InputError, "ids", "outside 1:50"),
        ({1: np.ones((50, 2))}, hotloop.InputError, None, "equal lengths"),
        ({0: np.ones((50, 3), np.float16)}, hotloop.InputTypeError, "W", "float16"),
        ({0: np.ones((50, 3), int)}, hotloop.InputTypeError, "W", "no gradient"),
        ({4: np.ones(0)}, hotloop.InputError, "labels", "empty"),
        ({4: "labels"}, hotloop.InputTypeError, "labels", "labels"),
    ],
)
def test_a_wrong_argument_is_named(skipgram, change, error, argument, text):
    tables, batch = problem()
    arrays = [change.get(i, x.detach().numpy()) for i, x in enumerate((*tables, *batch))]
    with pytest.raises(error, match=text) as caught:
        skipgram.value_and_grad(*arrays)
    assert caught.value.argument == argument
    assert text in caught.value.reason
    assert "julia_loss" not in caught.value.reason


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("branching", r"(?s)`ifelse`.*<julia_loss>:13", "`if`"),
        ("secret", r"(?s)secret is 42.*<julia_loss>:14", None),
        ("endless", "without end", None),
        ("leaving", "would end the Python process", None),
    ],
)
def test_code_that_fails_gives_an_error_with_its_line(name, text, reason):
    with pytest.raises(hotloop.InputError, match=text) as caught:
        hotloop.julia_loss(SOURCE, name)(np.ones(2))
    assert caught.value.reason is None if reason is None else reason in caught.value.reason


@pytest.mark.parametrize(
    ("source", "text"),
    [("f(x) = (", "ParseError"), ("g(x) = x", "no function `f`"), ("a.jl", "Path")],
)
def test_a_source_without_the_function_is_refused(source, text):
    with pytest.raises(hotloop.InputError, match=text):
        hotloop.julia_loss(source, "f")
