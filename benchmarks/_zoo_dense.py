"""The zoo's models that are made of dense layers or tables."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks import _zoo
from benchmarks._zoo import Model, Params


def _with_adam(
    net: nn.Module,
    loss: Callable[..., Tensor],
    data: tuple[Tensor, ...],
    jax_loss: Callable[..., Array],
) -> Model:
    return Model(net, loss, torch.optim.Adam(net.parameters()), data, jax_loss, optax.adam(1e-3))


def residual_mlp(steps: int, width: int = 128, depth: int = 3) -> Model:
    norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth + 1))
    blocks = nn.ModuleList(_zoo.layers(nn.GELU, width, 2 * width, width) for _ in range(depth))
    stem, head = nn.Linear(32, width), nn.Linear(width, 1)
    net = nn.ModuleDict({"stem": stem, "norms": norms, "blocks": blocks, "head": head})

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = stem(x)
        for norm, block in zip(norms, blocks, strict=False):
            x = x + block(norm(x))
        return mse_loss(head(norms[depth](x)), y)

    def jax_loss(p: Params, x: Array, y: Array) -> Array:
        x = _zoo.linear(p, "stem", x)
        for i in range(depth):
            x += _zoo.through_layers(
                p, f"blocks.{i}", _zoo.layer_norm(p, f"norms.{i}", x), _zoo.gelu
            )
        return _zoo.squared_error(
            _zoo.linear(p, "head", _zoo.layer_norm(p, f"norms.{depth}", x)), y
        )

    data = torch.randn(steps, 128, 32), torch.randn(steps, 128, 1)
    optimizer = torch.optim.AdamW(net.parameters())
    return Model(net, loss, optimizer, data, jax_loss, optax.adamw(1e-3, weight_decay=0.01))


def classifier(steps: int) -> Model:
    net = nn.Sequential(nn.Linear(128, 1000))
    return _with_adam(
        net,
        lambda x, labels: cross_entropy(net(x), labels),
        (torch.randn(steps, 128, 128), torch.randint(1000, (steps, 128))),
        lambda p, x, labels: _zoo.cross_entropy(_zoo.linear(p, "0", x), labels),
    )


def ensemble(steps: int, members: int = 10) -> Model:
    """Each layer of all members is one batched product, as in model-based RL."""
    sizes = list(itertools.pairwise((20, 64, 64, 18)))
    weights = nn.ParameterList(torch.randn(members, *size) / math.sqrt(size[0]) for size in sizes)
    biases = nn.ParameterList(torch.zeros(members, 1, outputs) for _, outputs in sizes)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        for i in range(len(sizes)):
            x = torch.bmm(x.relu() if i else x, weights[i]) + biases[i]
        return mse_loss(x, y)

    def jax_loss(p: Params, x: Array, y: Array) -> Array:
        for i in range(len(sizes)):
            x = (jax.nn.relu(x) if i else x) @ p[f"weights.{i}"] + p[f"biases.{i}"]
        return _zoo.squared_error(x, y)

    data = torch.randn(steps, members, 64, 20), torch.randn(steps, members, 64, 18)
    return _with_adam(nn.ModuleDict({"weights": weights, "biases": biases}), loss, data, jax_loss)


def factorisation(steps: int, rows: int = 20_000) -> Model:
    tables = (0.1 * torch.randn(rows, 32) for _ in range(2))
    net = nn.Sequential(*(nn.Embedding.from_pretrained(x, freeze=False) for x in tables))
    return _with_adam(
        net,
        lambda i, j, score: mse_loss((net[0](i) * net[1](j)).sum(1), score),
        (*torch.randint(rows, (2, steps, 256)), torch.randn(steps, 256)),
        lambda p, i, j, score: _zoo.squared_error(
            (p["0.weight"][i] * p["1.weight"][j]).sum(1), score
        ),
    )


def burgers(steps: int, dtype: str, viscosity: float = 0.01 / math.pi) -> Model:
    """A physics-informed network (Raissi et al. 2017, arXiv:1711.10561). A point is `(x, t)`."""
    kind = getattr(torch, dtype)
    net = nn.ModuleDict({"u": _zoo.layers(nn.Tanh, 2, 32, 32, 32, 1)}).to(kind)

    def loss(points: Tensor, boundary: Tensor, values: Tensor) -> Tensor:
        points = points.clone().requires_grad_()
        u = net["u"](points).squeeze(1)
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        misfit = mse_loss(net["u"](boundary).squeeze(1), values)
        return misfit + (u_t + u * u_x - viscosity * u_xx).square().mean()

    def jax_loss(p: Params, points: Array, boundary: Array, values: Array) -> Array:
        def solution(points: Array) -> Array:
            return _zoo.through_layers(p, "u", points, jnp.tanh)[:, 0]

        def slopes(points: Array) -> tuple[Array, tuple[Array, Array]]:
            u, pull_back = jax.vjp(solution, points)
            u_x, u_t = pull_back(jnp.ones_like(u))[0].T
            return u_x, (u, u_t)

        u_x, pull_back, (u, u_t) = jax.vjp(slopes, points, has_aux=True)
        u_xx = pull_back(jnp.ones_like(u))[0][:, 0]
        misfit = _zoo.squared_error(solution(boundary), values)
        return misfit + jnp.square(u_t + u * u_x - viscosity * u_xx).mean()

    points, boundary = (torch.empty(steps, n, 2, dtype=kind).uniform_(-1, 1) for n in (256, 64))
    values = -(math.pi * boundary[..., 0]).sin()
    return _with_adam(net, loss, (points, boundary, values), jax_loss)


def ppo(steps: int, batch: int = 64) -> Model:
    """A minibatch of PPO (Schulman et al. 2017, arXiv:1707.06347), with a Gaussian policy."""
    actor, critic = _zoo.layers(nn.Tanh, 17, 64, 64, 6), _zoo.layers(nn.Tanh, 17, 64, 64, 1)
    net, log_std = nn.ModuleDict({"actor": actor, "critic": critic}), nn.Parameter(torch.zeros(6))
    net.register_parameter("log_std", log_std)

    def loss(obs: Tensor, action: Tensor, old: Tensor, gain: Tensor, value: Tensor) -> Tensor:
        policy = torch.distributions.Normal(actor(obs), log_std.exp())
        ratio = torch.exp(policy.log_prob(action).sum(1) - old)
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        surrogate = torch.minimum(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean()
        entropy = policy.entropy().sum(1).mean()
        return 0.5 * mse_loss(critic(obs)[:, 0], value) - surrogate - 0.01 * entropy

    def jax_loss(
        p: Params, obs: Array, action: Array, old: Array, gain: Array, value: Array
    ) -> Array:
        mean, guess = (_zoo.through_layers(p, name, obs, jnp.tanh) for name in ("actor", "critic"))
        log_scale = (p["log_std"] + 0.5 * math.log(2 * math.pi)).sum()
        distance = jnp.square((action - mean) / jnp.exp(p["log_std"])).sum(1)
        ratio = jnp.exp(-0.5 * distance - log_scale - old)
        gain = (gain - gain.mean()) / (gain.std(ddof=1) + 1e-8)
        surrogate = jnp.minimum(gain * ratio, gain * ratio.clip(0.8, 1.2)).mean()
        entropy = log_scale + 0.5 * len(log_std)
        return 0.5 * _zoo.squared_error(guess[:, 0], value) - surrogate - 0.01 * entropy

    action = torch.randn(steps, batch, 6)
    old = -0.5 * (action.square() + math.log(2 * math.pi)).sum(2)
    return Model(
        net,
        loss,
        torch.optim.Adam(net.parameters(), lr=3e-4, eps=1e-5),
        (torch.randn(steps, batch, 17), action, old, *torch.randn(2, steps, batch)),
        jax_loss,
        optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5)),
        largest_norm=0.5,
    )
