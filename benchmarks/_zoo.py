"""The zoo: ordinary torch training steps under `fuse`, each beside the same model in JAX."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import Tensor, nn

import hotloop
from benchmarks import _work
from benchmarks._cuda_graphs import timed
from benchmarks._measure import Contender, Workload, lowered, of_losses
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

    def to(self, device: str) -> "Model":
        self.module.to(device)
        return self._replace(data=tuple(x.to(device) for x in self.data))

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
    file, function = model.split(".")

    def build() -> Model:
        torch.manual_seed(0)
        module = importlib.import_module(f"benchmarks._zoo_{file}")
        return getattr(module, function)(steps, **options)

    # Neither library's start-up counts towards a model's first call.
    if setup.native:
        hotloop.fuse(torch.sin)(torch.ones(1))
    jax.jit(jnp.sin)(1.0)
    contenders, start = {}, build()
    for name, where in ({"hotloop": {}} if setup.native else setup.backends()).items():
        ours = build().to(setup.device)
        run = partial(hotloop.fuse(ours.step, backend=where.get("backend", "auto")).run, *ours.data)
        flops = partial(_work.flops, ours.step, *(x[0] for x in ours.data))
        contenders[name] = of_losses(run, steps, CHECKED_STEPS, flops=None if where else flops)
    for suffix, compiler_options in setup.jax_forms().items():
        contenders[f"JAX{suffix}"] = _jax_contender(start, True, compiler_options)
    contenders["JAX, a jitted step"] = _jax_contender(start, False, {})
    for name, form in setup.torch_forms().items():
        if not form.compiled:
            few = max(CHECKED_STEPS, steps // 4)
            contenders[name] = _torch_contender(build(), few, setup.device, form.graphed)
    return contenders


def _torch_contender(model: Model, steps: int, device: str, as_graph: bool) -> Contender:
    model = model.to(device)
    for group in model.optimizer.param_groups if as_graph and device != "cpu" else ():
        group.update(fused=True, capturable=True)
    batches = [x[:steps] for x in model.data]

    def run() -> Tensor:
        # A distribution's checks wait for the GPU, which nothing in a graph may do.
        with mock.patch.object(torch.distributions.Distribution, "_validate_args", not as_graph):
            return torch.stack(list(map(model.step, *batches)))

    return of_losses(run, steps, CHECKED_STEPS)._replace(run=timed(run, device, as_graph))


def _in_jax_layout(module: nn.Module) -> dict[str, np.ndarray]:
    """The parameters, with a layer's weights as `[*window, inputs, outputs]`."""
    arrays = {}
    for name, x in module.named_parameters():
        if isinstance(module.get_submodule(name.rpartition(".")[0]), _LAYERS) and x.ndim > 1:
            x = x.permute(*range(2, x.ndim), 1, 0)
        arrays[name] = x.detach().numpy()
    return arrays


_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.RNNBase)


def _jax_contender(model: Model, scans: bool, options: dict[str, Any]) -> Contender:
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

    function = partial(jax.lax.scan, step) if scans else step
    jitted = jax.jit(function, donate_argnums=0, compiler_options=options)

    def run() -> np.ndarray:
        nonlocal state
        losses = []
        with precision():
            for batch in [batches] if scans else batches:
                state, loss = jitted(state, batch)
                losses.append(loss)
            jax.block_until_ready(state)
        return np.ravel(losses)

    def module() -> str:
        with precision():
            return lowered(jitted, state, batches)

    return of_losses(run, len(data[0]), CHECKED_STEPS, module=module if scans else None)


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
