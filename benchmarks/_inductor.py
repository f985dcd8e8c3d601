"""The best that stock torch can do: backward pass and optimiser in one Inductor graph.

`torch.compile` leaves both outside its graph. Here the update is a pure function, which is traced,
exported and compiled ahead of time, with several steps in a call. It needs a C++ compiler.
"""

import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch._inductor
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import _sac_problem as sac
from benchmarks._measure import Contender
from benchmarks._sac_torch import squashed

NAME = "Inductor, whole step"
Step = Callable[..., tuple[Sequence[Tensor], Tensor]]

# Without the pattern matcher a product stays `mm`, and its bias joins the activation's loop.
_SETTINGS = {
    **dict.fromkeys(("pattern_matcher", "size_asserts", "alignment_asserts"), False),
    **dict.fromkeys(("memory_planning", "cpp.enable_unsafe_math_opt_flag"), True),
    "cpp.enable_floating_point_contract_flag": "fast",
}
# MKL is slow on a product with fewer columns than this, so such a layer is computed transposed.
_FEW_OUTPUTS = 16


class _Networks:
    """The layers of some networks as one vector, which lets Adam be one loop."""

    def __init__(self, networks: Sequence[sac.Layers], extra: int = 0) -> None:
        layers = [(w if len(b) < _FEW_OUTPUTS else w.T, b) for net in networks for w, b in net]
        parts = [torch.tensor(x) for layer in layers for x in layer] + [torch.zeros(1)] * extra
        self._shapes = [x.shape for x in parts]
        self.initial = torch.cat([x.flatten() for x in parts])

    def split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([shape.numel() for shape in self._shapes])
        return [x.view(shape) for x, shape in zip(parts, self._shapes, strict=True)]


def _forward(params: Sequence[Tensor], x: Tensor, activation: Callable[..., Tensor]) -> Tensor:
    for index, (weight, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
        x = activation(x) if index else x
        if len(bias) >= _FEW_OUTPUTS:
            x = x @ weight + bias
        elif len(bias) > 2:
            x = (weight @ x.T).T + bias
        else:  # Inductor fuses so thin a product with its neighbours
            x = (x.unsqueeze(1) * weight).sum(2) + bias
    return x


class _Adam(NamedTuple):
    weights: Tensor
    mean: Tensor
    square: Tensor
    mean_share: Tensor
    square_share: Tensor
    """The shares are the bias corrections, as moving averages of 1."""

    @classmethod
    def start(cls, weights: Tensor) -> "_Adam":
        return cls(weights, *map(torch.zeros, (len(weights), len(weights), (), ())))

    def moved(self, grads: Sequence[Tensor], rate: float) -> "_Adam":
        grad = torch.cat([x.flatten() for x in grads])
        mean, square = 0.9 * self.mean + 0.1 * grad, 0.999 * self.square + 0.001 * grad.square()
        shares = 0.9 * self.mean_share + 0.1, 0.999 * self.square_share + 0.001
        change = rate / shares[0] * mean / ((square * shares[1].reciprocal()).sqrt() + 1e-8)
        return _Adam(self.weights - change, mean, square, *shares)


def _compiled(
    step: Step, state: Sequence[Tensor], data: Sequence[Tensor], together: int
) -> Callable[..., Tensor]:
    """Return a function that takes a step for each row of `data`, and updates `state` in place."""

    def several(*tensors: Tensor) -> tuple[Tensor]:
        homes = current = tensors[: len(state)]
        results = []
        for batch in zip(*tensors[len(state) :], strict=True):
            current, result = step(current, *batch)
            results.append(result)
        for home, value in zip(homes, current, strict=True):
            if value is not home:
                home.copy_(value)
        return (torch.stack(results),)

    example = (*state, *(x[:together].clone() for x in data))
    program = torch.export.export(make_fx(several, tracing_mode="fake")(*example), example)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=f"{folder}/step.pt2", inductor_configs=dict(_SETTINGS)
        )
        run = torch._inductor.aoti_load_package(path, run_single_threaded=True).loader.boxed_run

    def loop(*data: Tensor) -> Tensor:
        chunks = zip(*(x.split(together) for x in data), strict=True)
        return torch.cat([run([*state, *chunk])[0] for chunk in chunks])

    return loop


def at_each_thread_count(build: Callable[[], Contender]) -> dict[str, Contender]:
    """Inductor compiles for a number of threads, and a small step is faster on one."""
    usual = torch.get_num_threads()

    def on_one_thread(action: Callable[[], Any]) -> Any:
        torch.set_num_threads(1)
        try:
            return action()
        finally:
            torch.set_num_threads(usual)

    single = on_one_thread(build)
    single = single._replace(run=functools.partial(on_one_thread, single.run))
    return {NAME: build(), f"{NAME}, one thread": single}


def regression(layers: sac.Layers, activation: str, rate: float, *data: Tensor) -> Contender:
    network, function = _Networks([layers]), getattr(torch, activation)

    def step(state: Sequence[Tensor], x: Tensor, y: Tensor) -> tuple[_Adam, Tensor]:
        def loss_of(params: list[Tensor]) -> Tensor:
            return (_forward(params, x, function) - y).square().mean()

        grads, loss = torch.func.grad_and_value(loss_of)(network.split(state[0]))
        return _Adam(*state).moved(grads, rate), loss

    run = functools.partial(_compiled(step, _Adam.start(network.initial), data, 4), *data)
    return Contender(run, len(data[0]), lambda: [run()[: sac.CHECKED_STEPS]])


def _sample(actor: Sequence[Tensor], obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    return squashed(_forward(actor, obs, torch.relu), noise)


def _values(critics: Sequence[Tensor], obs: Tensor, action: Tensor) -> list[Tensor]:
    x, half = torch.cat([obs, action], 1), len(critics) // 2
    return [_forward(net, x, torch.relu)[:, 0] for net in (critics[:half], critics[half:])]


def soft_actor_critic(problem: sac.Problem) -> Contender:
    """The actor's vector ends with log α. A timed run draws its ids and noise in two calls."""
    actor, critics = _Networks([problem.actor], extra=1), _Networks(problem.critics)

    def step(state: Sequence[Tensor], ids: Tensor, noise: Tensor) -> tuple[list[Tensor], Tensor]:
        of_actor, of_critics = _Adam(*state[:5]), _Adam(*state[5:10])
        targets, *buffer = state[10:]
        obs, action, reward, next_obs, terminated = (field[ids] for field in buffer)
        *policy, log_alpha = actor.split(of_actor.weights)
        alpha, (next_action, next_logp) = log_alpha.exp(), _sample(policy, next_obs, noise[1])
        next_value = torch.minimum(*_values(critics.split(targets), next_obs, next_action))
        target = reward + sac.GAMMA * (1 - terminated) * (next_value - alpha * next_logp)

        def critic_loss(params: list[Tensor]) -> Tensor:
            first, second = ((q - target).square().mean() for q in _values(params, obs, action))
            return 0.5 * (first + second)

        def actor_loss(params: list[Tensor]) -> tuple[Tensor, Tensor]:
            chosen, logp = _sample(params[:-1], obs, noise[0])
            value = torch.minimum(*_values(critics.split(of_critics.weights), obs, chosen))
            loss = (alpha * logp - value).mean()
            return loss + params[-1][0] * (chosen.shape[1] - logp.detach().mean()), loss

        grads, first = torch.func.grad_and_value(critic_loss)(critics.split(of_critics.weights))
        of_critics = of_critics.moved(grads, sac.LR)
        grads, second = torch.func.grad(actor_loss, has_aux=True)([*policy, log_alpha])
        targets = targets + sac.TAU * (of_critics.weights - targets)
        state = [*of_actor.moved(grads, sac.LR), *of_critics, targets, *buffer]
        return state, torch.stack([first, second, alpha[0]])

    state = [*_Adam.start(actor.initial), *_Adam.start(critics.initial.clone()), critics.initial]
    ids, noise = torch.tensor(problem.indices), torch.tensor(problem.noise)
    loop = _compiled(step, [*state, *map(torch.tensor, problem.transitions)], (ids, noise), 2)
    return Contender(
        lambda: loop(torch.randint_like(ids, sac.ROWS), torch.randn_like(noise)),
        len(ids),
        lambda: list(loop(ids, noise)[: sac.CHECKED_STEPS].T),
    )
