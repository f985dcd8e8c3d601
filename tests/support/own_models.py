"""Models for `hotloop serve --model`. Under `HOTLOOP_DISABLE=1` they are plain torch."""

import collections
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import hotloop


class Line(nn.Module):
    """It declares nothing about its arguments."""

    def __init__(self, width=3, optimiser=torch.optim.Adam, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.words = nn.Linear(width, 1), nn.Embedding(5, width)
        self.optimizer = optimiser(self.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (1 + n))
        self.scale, self.taken, self.log = scale, 0, collections.deque()

    def _learn(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.taken += 1
        return loss

    @hotloop.fuse
    def update(self, x, y):
        """Take a step towards y."""
        prediction = self.layer(x) * self.scale
        return self._learn(F.mse_loss(prediction, y))

    @hotloop.fuse
    def look_up(self, shift, ids, other_ids):
        rows = self.words(ids) + self.layer(shift)
        others = self.words(other_ids)
        return {"loss": self._learn((rows * others).mean()), "taken": self.taken}

    @hotloop.fuse
    @torch.no_grad()
    def predict(self, x, power=1.0, form: Literal["one", "pair"] = "one"):
        prediction = self.layer(x) * power
        return prediction if form == "one" else (prediction, -prediction)

    @hotloop.fuse
    def count(self, size: int):
        if size == 13:
            raise ValueError(f"a secret in {__file__}")
        return torch.ones(size).sum()

    def unserved(self):
        raise AssertionError


class Sampler:
    """A plain object that keeps a buffer and draws from it. It declares its arguments."""

    width = 3

    def __init__(self):
        torch.manual_seed(1)
        self.parts = {"net": nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.5))}
        self.optimizers = [torch.optim.SGD(self.parts["net"].parameters(), 0.01, momentum=0.9)]
        self.rows, self.added, self.last = torch.zeros(4000, 3), 0, None

    @hotloop.fuse
    def add(
        self,
        rows: Annotated[Tensor, "float32[batch, width]"],
        times: Annotated[Tensor, "int64[batch] < 4"],
    ):
        self.rows[self.added + torch.arange(len(rows))] = rows * times[:, None]
        self.added += len(rows)

    @hotloop.fuse
    def train(self):
        loss = (self.parts["net"](self.rows[torch.randint(self.added, (4,))]) - 1).square().mean()
        self.optimizers[0].zero_grad()
        loss.backward()
        self.optimizers[0].step()
        return loss

    @hotloop.fuse
    def remember(self, batch: dict):
        before, self.last = self.last, batch["a"] + batch["b"]
        return before

    @hotloop.fuse
    def spin(self):
        self.rows[-1] += 1
        return torch.rand(200, 200).sum()
