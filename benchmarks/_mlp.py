"""Regression with Adam: a torch update through `hotloop.fuse`, beside JAX and torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import Tensor, nn

import hotloop
from benchmarks import _inductor, _work
from benchmarks._measure import Contender, Workload
from benchmarks._sac_problem import CHECKED_STEPS, Layers, random_layers
from benchmarks._setup import Setup, TorchForm

LR = 1e-3
_EAGER = TorchForm()
_ACTIVATIONS = {"relu": (nn.ReLU, jax.nn.relu), "tanh": (nn.Tanh, jnp.tanh)}


def workload(
    setup: Setup, widths: tuple[int, ...], batch: int, steps: int, activation: str
) -> Workload:
    """Contenders with the same weights and batches. They answer with their first few losses."""
    rng = np.random.default_rng(0)
    layers = random_layers(rng, *widths)
    data = [rng.standard_normal((steps, batch, n), np.float32) for n in (widths[0], widths[-1])]
    xs, ys = map(torch.tensor, data)
    module, function = _ACTIVATIONS[activation]

    updates = {name: torch_update(layers, module) for name in setup.backends()}
    runs = {}
    for name, where in setup.backends().items():
        fused = hotloop.fuse(updates[name], backend=where.get("backend", "auto"))
        runs[name] = (partial(fused.run, xs, ys), steps)
    runs |= {
        "JAX": (_jax_run(layers, function, data, transposed=True), steps),
        "JAX, weights as torch has them": (
            _jax_run(layers, function, data, transposed=False),
            steps,
        ),
    }
    for name, form in setup.torch_forms().items():
        update, few = torch_update(layers, module, form, fused=True), steps // 2
        runs[name] = (lambda f=update, n=few: torch.stack(list(map(f, xs[:n], ys))), few)
    contenders = {
        name: Contender(run, count, lambda run=run: [run()[:CHECKED_STEPS]])
        for name, (run, count) in runs.items()
    }
    if "inductor" in setup.peers:
        build = partial(_inductor.regression, layers, activation, LR, xs, ys)
        contenders |= _inductor.at_each_thread_count(build)
    flops = partial(_work.flops, updates["hotloop"], xs[0], ys[0])
    return contenders | {"hotloop": contenders["hotloop"]._replace(flops=flops)}


def torch_update(
    layers: Layers,
    activation: type[nn.Module] = nn.ReLU,
    form: TorchForm = _EAGER,
    **adam_options: bool,
) -> Callable[[Tensor, Tensor], Tensor]:
    """One update, as it is usually written."""
    model = nn.Sequential()
    for weight, bias in layers:
        linear = nn.Linear(*reversed(weight.shape))
        linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        model.extend([linear, activation()])
    del model[-1]
    optimizer = torch.optim.Adam(model.parameters(), LR, **adam_options)
    loss_of = form.loss(lambda x, y: nn.functional.mse_loss(model(x), y))

    def update(x: Tensor, y: Tensor) -> Tensor:
        loss = loss_of(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def _jax_run(
    layers: Layers, activation: Callable[..., Any], data: list[np.ndarray], transposed: bool
) -> Callable[[], jax.Array]:
    """`transposed` stores weights `[in, out]`. Which is faster depends on the size."""
    adam = optax.adam(LR)
    params = jax.tree.map(lambda x: jnp.array(x.T if transposed else x), layers)
    state, placed = (params, adam.init(params)), jax.device_put(data)

    def loss_of(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for index, (weight, bias) in enumerate(params):
            x = (activation(x) if index else x) @ (weight if transposed else weight.T) + bias
        return ((x - y) ** 2).mean()

    def step(state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(state[0], *batch)
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    loop = jax.jit(partial(jax.lax.scan, step), donate_argnums=0)

    def run() -> jax.Array:
        nonlocal state
        state, losses = jax.block_until_ready(loop(state, placed))
        return losses

    return run
