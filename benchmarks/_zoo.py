"""The zoo: ordinary torch training steps under `fuse`, each beside the same model in JAX."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import Tensor, nn

import hotloop
from benchmarks import _work
from benchmarks._measure import Contender, Workload
from benchmarks._sac_problem import CHECKED_STEPS
from benchmarks._setup import Setup

Params = dict[str, jax.Array]


class Model(NamedTuple):
    """One model in both libraries. JAX's arrays have the names that torch gives them."""

    module: nn.Module
    loss: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer
    data: tuple[Tensor, ...]
    """The arguments of `loss`, with a leading axis of steps."""
    jax_loss: Callable[..., Any]
    """Takes the parameters, any buffers, and a batch. With buffers, it returns their next too."""
    jax_optimizer: optax.GradientTransformation
    jax_data: tuple[Tensor, ...] | None = None
    """`data` in the layout that JAX is fastest with, if that differs."""
    largest_norm: float | None = None

    def step(self, *batch: Tensor) -> Tensor:
        loss = self.loss(*batch)
        self.optimizer.zero_grad()
        loss.backward()
        if self.largest_norm is not None:
            nn.utils.clip_grad_norm_(self.module.parameters(), self.largest_norm)
        self.optimizer.step()
        return loss.detach()


def workload(setup: Setup, model: str, steps: int, **options: object) -> Workload:
    """Contenders with the same weights and batches. They answer with their first few losses."""
    file, name = model.split(".")

    def build() -> Model:
        torch.manual_seed(0)
        return getattr(importlib.import_module(f"benchmarks._zoo_{file}"), name)(steps, **options)

    ours, eager, few = build(), build(), max(CHECKED_STEPS, steps // 4)
    # Neither library's start-up counts towards a model's first call.
    hotloop.fuse(torch.sin)(torch.ones(1))
    jax.jit(jnp.sin)(1.0)
    runs: dict[str, tuple[Callable[[], Any], int]] = {
        "hotloop": (partial(hotloop.fuse(ours.step).run, *ours.data), steps),
        "JAX": (_jax_run(ours, scans=True), steps),
        "JAX, a jitted step": (_jax_run(ours, scans=False), steps),
    }
    if "torch" in setup.peers:
        batches = [x[:few] for x in eager.data]
        runs["torch eager"] = (lambda: torch.stack(list(map(eager.step, *batches))), few)
    contenders = {
        name: Contender(run, count, lambda run=run: [run()[:CHECKED_STEPS]])
        for name, (run, count) in runs.items()
    }
    flops = partial(_work.flops, ours.step, *(x[0] for x in ours.data))
    return contenders | {"hotloop": contenders["hotloop"]._replace(flops=flops)}


def _in_jax_layout(module: nn.Module) -> dict[str, np.ndarray]:
    """The parameters, with a layer's weights as `[*window, inputs, outputs]`."""
    arrays = {}
    for name, x in module.named_parameters():
        if isinstance(module.get_submodule(name.rpartition(".")[0]), _LAYERS) and x.ndim > 1:
            x = x.permute(*range(2, x.ndim), 1, 0)
        arrays[name] = x.detach().numpy()
    return arrays


_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.RNNBase)


def _jax_run(model: Model, scans: bool) -> Callable[[], Any]:
    """All steps in one `scan`, or a loop over a jitted step, which is faster for convolutions."""
    precision = partial(jax.enable_x64, model.data[0].dtype == torch.float64)
    named = model.module.named_buffers()
    statistics = {name: x.numpy() for name, x in named if x.is_floating_point()}
    data = [x.numpy() for x in model.jax_data or model.data]
    with precision():
        params, buffers, batches = jax.tree.map(
            lambda x: jnp.array(x.copy()),
            (
                _in_jax_layout(model.module),
                statistics,
                data if scans else [*zip(*data, strict=True)],
            ),
        )
        state = params, buffers, model.jax_optimizer.init(params)

    def loss_of(params: Params, buffers: Params, batch: Any) -> Any:
        if statistics:
            return model.jax_loss(params, buffers, *batch)
        return model.jax_loss(params, *batch), buffers

    def step(state: Any, batch: Any) -> Any:
        params, buffers, moments = state
        (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(params, buffers, batch)
        changes, moments = model.jax_optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, changes), buffers, moments), loss

    jitted = jax.jit(partial(jax.lax.scan, step) if scans else step, donate_argnums=0)

    def run() -> np.ndarray:
        nonlocal state
        losses = []
        with precision():
            for batch in [batches] if scans else batches:
                state, loss = jitted(state, batch)
                losses.append(loss)
            jax.block_until_ready(state)
        return np.ravel(losses)

    return run


def layers(activation: type[nn.Module], *widths: int) -> nn.Sequential:
    """Linear layers, with `activation` between them."""
    net = nn.Sequential(nn.Linear(*widths[:2]))
    for inputs, outputs in itertools.pairwise(widths[1:]):
        net.extend([activation(), nn.Linear(inputs, outputs)])
    return net


def linear(p: Params, name: str, x: jax.Array) -> jax.Array:
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def through_layers(p: Params, name: str, x: jax.Array, activation: Callable[..., Any]) -> jax.Array:
    """The module `name` that `layers` made."""
    for index in range(0, sum(key.startswith(f"{name}.") for key in p), 2):
        x = linear(p, f"{name}.{index}", activation(x) if index else x)
    return x


def layer_norm(p: Params, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def squared_error(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(x - y).mean()


gelu = partial(jax.nn.gelu, approximate=False)
