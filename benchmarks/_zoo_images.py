"""The zoo's convolutional networks. JAX has its images with the channels last."""

from collections import OrderedDict

import jax
import optax
import torch
from jax import Array, lax
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks import _zoo
from benchmarks._zoo import Model, Params


def _labelled_images(steps: int, batch: int, channels: int, side: int) -> dict[str, tuple]:
    images, labels = (
        torch.randn(steps, batch, channels, side, side),
        torch.randint(10, (steps, batch)),
    )
    return {"data": (images, labels), "jax_data": (images.permute(0, 1, 3, 4, 2), labels)}


def _convolve(p: Params, name: str, x: Array, padding: str) -> Array:
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, p[f"{name}.weight"], (1, 1), padding, dimension_numbers=axes)


def lenet(steps: int) -> Model:
    """LeNet-5 (LeCun et al. 1998), with ReLU and max pooling."""
    net = nn.Sequential(
        OrderedDict(
            first=nn.Conv2d(1, 6, 5, padding=2),
            first_pool=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
            second=nn.Conv2d(6, 16, 5),
            second_pool=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            head=_zoo.layers(nn.ReLU, 400, 120, 84, 10),
        )
    )

    def jax_loss(p: Params, x: Array, labels: Array) -> Array:
        for name, padding in (("first", "SAME"), ("second", "VALID")):
            x = jax.nn.relu(_convolve(p, name, x, padding) + p[f"{name}.bias"])
            x = lax.reduce_window(x, -float("inf"), lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return _zoo.cross_entropy(_zoo.through_layers(p, "head", x, jax.nn.relu), labels)

    return Model(
        net,
        lambda x, labels: cross_entropy(net(x), labels),
        torch.optim.Adam(net.parameters()),
        jax_loss=jax_loss,
        jax_optimizer=optax.adam(1e-3),
        **_labelled_images(steps, 64, 1, 28),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs, width, 3, padding=1, bias=False) for inputs in (3, width, width)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in self.convs)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        stem = self.norms[0](self.convs[0](x)).relu()
        change = self.norms[2](self.convs[2](self.norms[1](self.convs[1](stem)).relu()))
        return self.head((stem + change).relu().mean((2, 3)))


def resnet(steps: int) -> Model:
    """A stem and one residual block (He et al. 2015, arXiv:1512.03385)."""
    net = _Residual(16)

    def jax_loss(p: Params, running: Params, x: Array, labels: Array) -> tuple[Array, Params]:
        running = dict(running)

        def normalised(index: int, x: Array) -> Array:
            x, name = _convolve(p, f"convs.{index}", x, "SAME"), f"norms.{index}"
            mean, count = x.mean((0, 1, 2)), x.size // x.shape[-1]
            variance = (x * x).mean((0, 1, 2)) - mean**2
            for key, value in (("mean", mean), ("var", variance * count / (count - 1))):
                running[f"{name}.running_{key}"] += 0.1 * (value - running[f"{name}.running_{key}"])
            scale = p[f"{name}.weight"] * lax.rsqrt(variance + 1e-5)
            return (x - mean) * scale + p[f"{name}.bias"]

        stem = jax.nn.relu(normalised(0, x))
        change = normalised(2, jax.nn.relu(normalised(1, stem)))
        logits = _zoo.linear(p, "head", jax.nn.relu(stem + change).mean((1, 2)))
        return _zoo.cross_entropy(logits, labels), running

    return Model(
        net,
        lambda x, labels: cross_entropy(net(x), labels),
        torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4),
        jax_loss=jax_loss,
        jax_optimizer=optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(0.05, momentum=0.9)),
        **_labelled_images(steps, 32, 3, 16),
    )
