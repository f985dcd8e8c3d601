"""The two embedding workloads, in hotloop, JAX and torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import hotloop
from benchmarks._cuda_graphs import finished, graphed, timed
from benchmarks._measure import Contender, Workload, lowered
from benchmarks._setup import Setup, TorchForm

LR = 0.025

Arrays = Sequence[np.ndarray]


def gradient(setup: Setup, vocab: int, dim: int, batch: int, steps: int) -> Workload:
    """The loss and both dense gradients, one call each."""
    arrays = _problem(vocab, dim, (batch,))

    def repeated(call: Callable[[], Sequence[Any]], steps: int) -> Contender:
        def run() -> None:
            for _ in range(steps):
                call()
            finished(None, setup.device)

        return Contender(run, steps, call)

    contenders = {
        name: repeated(partial(hotloop.embedding_grad, *_placed(arrays, where), **where), steps)
        for name, where in setup.backends().items()
    }
    call, module = _jax_gradient(arrays)
    contenders["JAX"] = repeated(call, steps)._replace(module=module)
    for name, form in setup.torch_forms().items():
        call, count = _torch_gradient(arrays, setup.device, form), steps // 4
        graph = Contender(graphed(call, setup.device, count), count, call)
        contenders[name] = graph if form.graphed else repeated(call, count)
    return contenders


def sgd(setup: Setup, vocab: int, dim: int, batch: int, steps: int) -> Workload:
    """Row-sparse SGD. Each contender has tables of its own, and returns them after the losses."""
    arrays = _problem(vocab, dim, (steps, batch))
    contenders = {name: _hotloop_sgd(arrays, where) for name, where in setup.backends().items()}
    for suffix, options in setup.jax_forms().items():
        contenders[f"JAX{suffix}"] = _jax_sgd(arrays, options)
    for name, form in setup.torch_forms().items():
        run = _torch_sgd(arrays, setup.device, form)
        contenders[name] = Contender(timed(run, setup.device, form.graphed), steps, run)
    return contenders


def _placed(arrays: Arrays, where: dict[str, str]) -> Sequence[Any]:
    """On XLA's device, as JAX's and torch's inputs are on theirs."""
    return [torch.tensor(x, device=where["device"]) for x in arrays] if where else arrays


def _problem(vocab: int, dim: int, shape: tuple[int, ...]) -> Arrays:
    rng = np.random.default_rng(0)
    tables = 0.1 * rng.standard_normal((2, vocab, dim), np.float32)
    labels = rng.integers(2, size=shape).astype(np.float32)
    return *tables, *rng.integers(vocab, size=(2, *shape)), labels


def _hotloop_sgd(arrays: Arrays, where: dict[str, str]) -> Contender:
    center, context, *pairs = arrays
    model = hotloop.Embedding(*center.shape, optimizer="sgd", lr=LR, **where)
    model.center, model.context = center, context
    run = partial(model.train, *_placed(pairs, where))
    return Contender(run, len(pairs[0]), lambda: (run(), model.center, model.context))


def _jax_loss(centers: jax.Array, contexts: jax.Array, labels: jax.Array) -> jax.Array:
    z = (centers * contexts).sum(-1)
    return (jax.nn.softplus(z) - labels * z).mean()


def _jax_gradient(arrays: Arrays) -> tuple[Callable[[], Sequence[Any]], Callable[[], str]]:
    @jax.jit
    def gradient(center: Any, context: Any, i: Any, j: Any, labels: Any) -> Any:
        differentiated = jax.value_and_grad(lambda a, b: _jax_loss(a[i], b[j], labels), (0, 1))
        loss, grads = differentiated(center, context)
        return loss, *grads

    placed = jax.device_put(arrays)
    return lambda: jax.block_until_ready(gradient(*placed)), partial(lowered, gradient, *placed)


def _jax_sgd(arrays: Arrays, options: dict[str, Any]) -> Contender:
    def step(tables: Any, pairs: Any) -> Any:
        (center, context), (i, j, labels) = tables, pairs
        loss, (a, b) = jax.value_and_grad(_jax_loss, (0, 1))(center[i], context[j], labels)
        rate = LR * len(labels)  # LR is per pair, and the loss is a mean
        return (center.at[i].add(-rate * a), context.at[j].add(-rate * b)), loss

    loop = jax.jit(partial(jax.lax.scan, step), donate_argnums=0, compiler_options=options)
    tables, pairs = tuple(map(jax.numpy.array, arrays[:2])), jax.device_put(arrays[2:])

    def run() -> Sequence[Any]:
        nonlocal tables
        tables, losses = jax.block_until_ready(loop(tables, pairs))
        return losses, *tables

    return Contender(run, len(pairs[0]), run, module=lambda: lowered(loop, tables, pairs))


def _torch_gradient(arrays: Arrays, device: str, form: TorchForm) -> Callable[[], Sequence[Any]]:
    center, context, i, j, labels = (torch.tensor(x, device=device) for x in arrays)
    tables = center.requires_grad_(), context.requires_grad_()

    @form.loss
    def pair_loss() -> torch.Tensor:
        z = (center.index_select(0, i) * context.index_select(0, j)).sum(-1)
        return binary_cross_entropy_with_logits(z, labels)

    def gradient() -> Sequence[Any]:
        loss = pair_loss()
        return loss.detach(), *torch.autograd.grad(loss, tables)

    return gradient


def _torch_sgd(arrays: Arrays, device: str, form: TorchForm) -> Callable[[], Sequence[Any]]:
    center, context, *pairs = (torch.tensor(x, device=device) for x in arrays)

    @form.loss
    def pair_loss(a: torch.Tensor, b: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return binary_cross_entropy_with_logits((a * b).sum(-1), labels)

    def step(i: torch.Tensor, j: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        a = center.index_select(0, i).requires_grad_()
        b = context.index_select(0, j).requires_grad_()
        loss = pair_loss(a, b, labels)
        d_a, d_b = torch.autograd.grad(loss, (a, b))
        center.index_add_(0, i, d_a, alpha=-LR * len(labels))
        context.index_add_(0, j, d_b, alpha=-LR * len(labels))
        return loss.detach()

    return lambda: (torch.stack(list(map(step, *pairs))), center, context)
