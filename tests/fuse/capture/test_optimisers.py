"""torch's optimisers and schedulers inside and around a fused step."""

import math
import warnings

import pytest
import torch
from torch import optim

from support.fusing import Twins, batches, plain, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "fused": True}),
        (optim.Adam, {"lr": torch.tensor(0.02)}),
        (optim.AdamW, {"foreach": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ],
)
def test_optimiser_state_is_what_torch_would_make(optimizer, options):
    twins = Twins(lambda: plain(optimizer, **options))
    twins.exercise(X, Y)
    twins.both(lambda s: s.step(X[0], Y[0]))
    twins(X[1], Y[1])


def test_groups_a_shared_parameter_and_uneven_step_counts():
    def make():
        s = regression()
        first, last = s.model[0], s.model[2]
        s.a = optim.Adam([{"params": first.parameters(), "lr": 0.1}, {"params": [last.bias]}])
        s.b = optim.SGD(last.parameters(), lr=0.05, momentum=0.5)

        def step(x, y):
            s.model.zero_grad()
            s.error(x, y).backward()
            s.a.step()
            s.b.step()

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(X, Y)
    twins.both(lambda s: s.a.state[s.model[0].bias]["step"].add_(50))
    twins.run(X, Y)


def test_closures_hooks_and_subclasses_of_optimisers_run():
    class Clipped(optim.Adam):
        def step(self, closure=None):
            loss = super().step(closure)
            for parameter in self.param_groups[0]["params"]:
                parameter.data.clamp_(-0.3, 0.3)
            return loss

    def make():
        s = regression(Clipped)
        s.total = torch.zeros(())
        s.optimizer.register_step_post_hook(lambda *_: s.total.add_(s.model[2].bias.data[0]))

        def step(x, y):
            def closure():
                s.optimizer.zero_grad()
                loss = s.error(x, y)
                loss.backward()
                return loss

            return s.optimizer.step(closure)

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def test_an_optimiser_of_tensor_operations_is_recorded_as_it_is():
    class Sign(optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state["m"] = torch.zeros_like(p)
                    p.sub_(state["m"].lerp_(p.grad, 0.1).tanh(), alpha=group["lr"])

    Twins(lambda: plain(Sign)).exercise(X, Y)


@pytest.mark.parametrize("schedule", ["exponential", "cycle"])
def test_a_scheduler_goes_on_without_warnings_compiles_or_recordings(schedule):
    def make():
        s = plain()
        if schedule == "cycle":  # it moves the betas too
            s.scheduler = optim.lr_scheduler.OneCycleLR(s.optimizer, 0.1, total_steps=20)
        else:
            s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.7)
        return s

    twins = Twins(make)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for x, y in zip(X, Y, strict=True):
            twins(x, y)
            twins.both(lambda s: s.scheduler.step())
    assert twins.fused.compilations == 1
    assert twins.fused.recordings <= 3


class CountingAdam(optim.Optimizer):
    """Written as third-party optimisers are: its count is an int, and its state is made lazily."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(p), square=torch.zeros_like(p))
                state["step"] += 1
                state["mean"].lerp_(p.grad, 0.1)
                state["square"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
                size = (
                    group["lr"] * math.sqrt(1 - 0.99 ** state["step"]) / (1 - 0.9 ** state["step"])
                )
                p.addcdiv_(state["mean"], state["square"].sqrt() + 1e-6, value=-size)


@pytest.mark.parametrize("kind", [CountingAdam, optim.Adamax, optim.NAdam])
def test_an_optimiser_may_compute_with_its_count(kind):
    twins = Twins(lambda: plain(kind))
    twins.exercise(X, Y)
    assert twins.fused.recordings == 2
