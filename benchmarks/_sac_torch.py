"""SAC in torch, with fused Adam and no modules."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import hotloop
from benchmarks import _sac_problem as sac
from benchmarks import _work
from benchmarks._cuda_graphs import finished, graphed
from benchmarks._measure import Contender
from benchmarks._setup import TorchForm

Network = list[Tensor]  # weight, bias, weight, bias, …


def contender(problem: sac.Problem, steps: int, device: str, form: TorchForm) -> Contender:
    with torch.device(device):
        agent = _Agent(problem, capturable=form.graphed and device != "cpu")
        indices, noise = torch.tensor(problem.indices), torch.tensor(problem.noise)
    agent.critic_loss, agent.actor_loss = form.loss(agent.critic_loss), form.loss(agent.actor_loss)

    def step() -> None:
        agent.update(torch.randint_like(indices[0], sac.ROWS), torch.randn_like(noise[0]))

    def run() -> None:
        for _ in range(steps):
            step()
        finished(None, device)

    def answer() -> list[Tensor]:
        metrics = [agent.update(indices[t], noise[t]) for t in range(sac.CHECKED_STEPS)]
        return [torch.stack(series).detach() for series in zip(*metrics, strict=True)]

    return Contender(graphed(step, device, steps) if form.graphed else run, steps, answer)


def fused_contender(problem: sac.Problem, backend: str = "auto", device: str = "cpu") -> Contender:
    """The same torch code through `hotloop.fuse`."""
    with torch.device(device):
        agent, (steps, batch) = _Agent(problem, capturable=False), problem.indices.shape
        given = [torch.tensor(x[: sac.CHECKED_STEPS]) for x in (problem.indices, problem.noise)]
    shape = problem.noise.shape[1:]

    @hotloop.fuse(backend=backend)
    def fused() -> tuple[Tensor, Tensor, Tensor]:
        indices = torch.randint(sac.ROWS, (batch,), device=device)
        return agent.update(indices, torch.randn(shape, device=device))

    checked = hotloop.fuse(agent.update, backend=backend)
    return Contender(lambda: fused.run(steps=steps), steps, lambda: checked.run(*given))


def flops(problem: sac.Problem) -> int:
    """A step's arithmetic, after about as much training as the timed steps have had."""
    agent = _Agent(problem, capturable=False)
    ids, noise = torch.tensor(problem.indices), torch.tensor(problem.noise)
    fused = hotloop.fuse(agent.update)
    for _ in range(6):
        fused.run(torch.randint_like(ids, sac.ROWS), torch.randn_like(noise))
    return _work.flops(agent.update, ids[0], noise[0])


def _tensors(layers: sac.Layers, learned: bool) -> Network:
    return [torch.tensor(array, requires_grad=learned) for layer in layers for array in layer]


def _flat(networks: Iterable[Network]) -> list[Tensor]:
    return [tensor for network in networks for tensor in network]


def _network(params: Network, x: Tensor) -> Tensor:
    for start in range(0, len(params) - 2, 2):
        x = linear(x, *params[start : start + 2]).relu_()
    return linear(x, *params[-2:])


def _sample(actor: Network, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    return squashed(_network(actor, obs), noise)


def squashed(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action and its log-density, from the actor's means and log-stds."""
    mean, log_std = outputs.chunk(2, -1)
    log_std = log_std.clamp(*sac.LOG_STD_RANGE)
    action = torch.tanh(mean + log_std.exp() * noise)
    squash = torch.log(1 - action * action + sac.SQUASH_EPSILON)
    return action, (-0.5 * noise * noise - sac.HALF_LOG_2PI - log_std - squash).sum(-1)


def _values(critics: Iterable[Network], obs: Tensor, action: Tensor) -> Tensor:
    x = torch.cat([obs, action], -1)
    return torch.cat([_network(critic, x) for critic in critics], -1)


class _Agent:
    def __init__(self, problem: sac.Problem, capturable: bool) -> None:
        self.actor = _tensors(problem.actor, learned=True)
        self.critics = [_tensors(critic, learned=True) for critic in problem.critics]
        self.targets = [_tensors(critic, learned=False) for critic in problem.critics]
        # The critics' memory outside autograd, so that the actor's loss takes no gradient in it.
        self.frozen = [[tensor.detach() for tensor in critic] for critic in self.critics]
        self.log_alpha = torch.zeros((), requires_grad=True)
        adam = partial(torch.optim.Adam, lr=sac.LR, fused=True, capturable=capturable)
        self.actor_adam = adam([*self.actor, self.log_alpha])
        self.critic_adam = adam(_flat(self.critics))
        self.transitions = [torch.tensor(field) for field in problem.transitions]

    def critic_loss(self, indices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        obs, action, reward, next_obs, terminated = (field[indices] for field in self.transitions)
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_logp = _sample(self.actor, next_obs, noise)
            next_value = _values(self.targets, next_obs, next_action).amin(1) - alpha * next_logp
            target = reward + sac.GAMMA * (1 - terminated) * next_value
        errors = _values(self.critics, obs, action) - target[:, None]
        return 0.5 * errors.square().mean(0).sum(), obs, alpha

    def actor_loss(self, obs: Tensor, noise: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the gradient in log α."""
        action, logp = _sample(self.actor, obs, noise)
        loss = (alpha * logp - _values(self.frozen, obs, action).amin(1)).mean()
        return loss, action.shape[-1] - logp.detach().mean()

    def update(self, indices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        critic_loss, obs, alpha = self.critic_loss(indices, noise[1])
        self.critic_adam.zero_grad()
        critic_loss.backward()
        self.critic_adam.step()

        self.actor_adam.zero_grad()
        actor_loss, self.log_alpha.grad = self.actor_loss(obs, noise[0], alpha)
        actor_loss.backward()
        self.actor_adam.step()

        torch._foreach_lerp_(_flat(self.targets), _flat(self.frozen), sac.TAU)
        return critic_loss, actor_loss, alpha
