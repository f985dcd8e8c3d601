"""The zoo's models of sequences."""

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention

from benchmarks import _zoo
from benchmarks._zoo import Model, Params

WIDTH, HEADS = 64, 4


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.split, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = _zoo.layers(nn.GELU, WIDTH, 4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.view(*x.shape[:2], HEADS, -1).transpose(1, 2)
            for part in self.split(self.before_attention(x)).split(WIDTH, 2)
        )
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.before_mlp(x))


def _jax_block(p: Params, name: str, x: Array, length: int) -> Array:
    """`x` has a row for each token, which XLA multiplies faster than a batch of sequences."""
    parts = _zoo.linear(p, f"{name}.split", _zoo.layer_norm(p, f"{name}.before_attention", x))
    q, k, v = parts.reshape(-1, length, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
    scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT * (WIDTH // HEADS) ** -0.5, -jnp.inf)
    heads = jax.nn.softmax(scores) @ v
    x += _zoo.linear(p, f"{name}.merge", heads.swapaxes(1, 2).reshape(x.shape))
    normalised = _zoo.layer_norm(p, f"{name}.before_mlp", x)
    return x + _zoo.through_layers(p, f"{name}.mlp", normalised, _zoo.gelu)


def transformer(steps: int, length: int = 32, symbols: int = 65) -> Model:
    """A causal language model of two blocks, with the norms first."""
    net = nn.ModuleDict(
        {
            "symbols": nn.Embedding(symbols, WIDTH),
            "places": nn.Embedding(length, WIDTH),
            "blocks": nn.Sequential(_Block(), _Block()),
            "norm": nn.LayerNorm(WIDTH),
            "head": nn.Linear(WIDTH, symbols),
        }
    )

    def loss(text: Tensor, following: Tensor) -> Tensor:
        places = torch.arange(length, device=text.device)
        x = net["blocks"](net["symbols"](text) + net["places"](places))
        return cross_entropy(net["head"](net["norm"](x)).view(-1, symbols), following.view(-1))

    def jax_loss(p: Params, text: Array, following: Array) -> Array:
        x = (p["symbols.weight"][text] + p["places.weight"]).reshape(-1, WIDTH)
        x = _jax_block(p, "blocks.1", _jax_block(p, "blocks.0", x, length), length)
        logits = _zoo.linear(p, "head", _zoo.layer_norm(p, "norm", x))
        return _zoo.cross_entropy(logits, following.ravel())

    data = tuple(torch.randint(symbols, (2, steps, 16, length)))
    optimizer = torch.optim.AdamW(net.parameters())
    return Model(net, loss, optimizer, data, jax_loss, optax.adamw(1e-3, weight_decay=0.01))


def lstm(steps: int, batch: int = 32, length: int = 48) -> Model:
    """Regression at each point of a sequence."""
    net = nn.ModuleDict({"rnn": nn.LSTM(16, WIDTH, batch_first=True), "head": nn.Linear(WIDTH, 1)})

    def jax_loss(p: Params, x: Array, y: Array) -> Array:
        def cell(state: tuple[Array, Array], seen: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            i, f, g, o = jnp.split(seen + h @ p["rnn.weight_hh_l0"], 4, axis=1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        seen = x @ p["rnn.weight_ih_l0"] + (p["rnn.bias_ih_l0"] + p["rnn.bias_hh_l0"])
        rest = jnp.zeros((batch, WIDTH))
        return _zoo.squared_error(
            _zoo.linear(p, "head", jax.lax.scan(cell, (rest, rest), seen)[1]), y
        )

    data = torch.randn(steps, batch, length, 16), torch.randn(steps, batch, length, 1)
    return Model(
        net,
        lambda x, y: mse_loss(net["head"](net["rnn"](x)[0]), y),
        torch.optim.Adam(net.parameters()),
        data,
        jax_loss,
        optax.adam(1e-3),
        jax_data=tuple(x.transpose(1, 2) for x in data),
    )
