"""Regression with Adam: a torch update through `hotloop.fuse`, beside JAX and torch."""

from collections.abc import Callable, Sequence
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
from benchmarks._cuda_graphs import timed
from benchmarks._measure import Contender, Workload, lowered, of_losses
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
    xs, ys = (torch.tensor(x, device=setup.device) for x in data)
    module, function = _ACTIVATIONS[activation]
    new_update, few = partial(torch_update, layers, module, device=setup.device), steps // 2

    def singly(update: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], Tensor]:
        return lambda: torch.stack(list(map(update, xs[:few], ys)))

    updates, contenders = {name: new_update() for name in setup.backends()}, {}
    for name, where in setup.backends().items():
        fused = hotloop.fuse(updates[name], backend=where.get("backend", "auto"))
        contenders[name] = of_losses(partial(fused.run, xs, ys), steps, CHECKED_STEPS)
    if not setup.native:
        run = singly(hotloop.fuse(new_update(), backend="xla"))
        contenders["hotloop on XLA, single calls"] = of_losses(run, few, CHECKED_STEPS)
    for suffix, options in setup.jax_forms().items():
        for name, transposed in ("JAX", True), ("JAX, weights as torch has them", False):
            contenders[name + suffix] = jax_contender(layers, function, data, transposed, options)
    for name, form in setup.torch_forms().items():
        run = singly(new_update(form, fused=True, capturable=form.graphed and xs.is_cuda))
        checked = of_losses(run, few, CHECKED_STEPS)
        contenders[name] = checked._replace(run=timed(run, setup.device, form.graphed))
    if setup.native and "inductor" in setup.peers:
        build = partial(_inductor.regression, layers, activation, LR, xs, ys)
        contenders |= _inductor.at_each_thread_count(build)
    if not setup.native:
        return contenders
    flops = partial(_work.flops, updates["hotloop"], xs[0], ys[0])
    return contenders | {"hotloop": contenders["hotloop"]._replace(flops=flops)}


def torch_update(
    layers: Layers,
    activation: type[nn.Module] = nn.ReLU,
    form: TorchForm = _EAGER,
    device: str = "cpu",
    **adam_options: bool,
) -> Callable[[Tensor, Tensor], Tensor]:
    """One update, as it is usually written."""
    model = nn.Sequential()
    for weight, bias in layers:
        linear = nn.Linear(*reversed(weight.shape))
        linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        model.extend([linear, activation()])
    del model[-1]
    optimizer = torch.optim.Adam(model.to(device).parameters(), LR, **adam_options)
    loss_of = form.loss(lambda x, y: nn.functional.mse_loss(model(x), y))

    def update(x: Tensor, y: Tensor) -> Tensor:
        loss = loss_of(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def jax_contender(
    layers: Layers,
    activation: Callable[..., Any],
    data: list[np.ndarray],
    transposed: bool,
    options: dict[str, Any],
    tables: Sequence[np.ndarray] = (),
) -> Contender:
    """`transposed` stores weights `[in, out]`. Which is faster depends on the size.

    With `tables`, the data are the ids of their rows that make up each batch.
    """
    adam = optax.adam(LR)
    params = jax.tree.map(lambda x: jnp.array(x.T if transposed else x), layers)
    state, placed = (params, adam.init(params)), jax.device_put((tables, data))

    def loss_of(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for index, (weight, bias) in enumerate(params):
            x = (activation(x) if index else x) @ (weight if transposed else weight.T) + bias
        return ((x - y) ** 2).mean()

    def step(tables: Any, state: Any, batch: Any) -> Any:
        batch = [table[batch[0]] for table in tables] or batch
        loss, grads = jax.value_and_grad(loss_of)(state[0], *batch)
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    @partial(jax.jit, donate_argnums=0, compiler_options=options)
    def loop(state: Any, tables: Any, batches: Any) -> Any:
        return jax.lax.scan(partial(step, tables), state, batches)

    def run() -> jax.Array:
        nonlocal state
        state, losses = jax.block_until_ready(loop(state, *placed))
        return losses

    return of_losses(run, len(data[0]), CHECKED_STEPS, module=lambda: lowered(loop, state, *placed))
