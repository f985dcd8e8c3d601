"""A SAC variant that learns a task embedding, written in plain PyTorch and run by `hotloop.fuse`.

It has the usual bookkeeping: a delayed actor, a scheduler and a log.

A point must reach one of four goals. The agent is told only the task's number, so the embedding has
to learn where each goal is. The script trains it, and then times the same update in other ways.

    python examples/fused_sac.py --compile
"""

import argparse
import collections
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import hotloop

GOALS = ((0.6, 0.6), (-0.6, 0.6), (-0.6, -0.6), (0.6, -0.6))


def mlp(inputs: int, outputs: int, width: int = 64) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Replay:
    def __init__(self, obs_dim: int, action_dim: int, size: int = 100_000) -> None:
        self.columns = [torch.zeros(size, width) for width in (obs_dim, action_dim, 1, obs_dim)]
        self.columns.append(torch.zeros(size, dtype=torch.int64))
        self.size, self.added = size, 0

    def add(self, *transitions: Tensor) -> None:
        """Observations, actions, rewards, next observations and tasks, a row for each."""
        rows = (self.added + torch.arange(len(transitions[0]))) % self.size
        for column, values in zip(self.columns, transitions, strict=True):
            column[rows] = values
        self.added += len(rows)

    def sample(self, count: int) -> list[Tensor]:
        rows = torch.randint(min(self.added, self.size), (count,))
        return [column[rows] for column in self.columns]


class TaskSAC:
    """The critics train the embedding, and the actor reads it."""

    def __init__(self, obs_dim: int, action_dim: int, tasks: int, embedding_dim: int = 4) -> None:
        self.replay = Replay(obs_dim, action_dim)
        self.embedding = nn.Embedding(tasks, embedding_dim)
        self.actor = mlp(obs_dim + embedding_dim, 2 * action_dim)
        self.critics = nn.ModuleList(mlp(obs_dim + embedding_dim + action_dim, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-2.0))
        learnt = [*self.critics.parameters(), *self.embedding.parameters()]
        self.critic_optimizer = torch.optim.Adam(learnt, lr=1e-3)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], lr=1e-3)
        self.gamma, self.tau, self.batch_size, self.target_entropy = 0.9, 0.02, 100, -action_dim
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.critic_optimizer, 0.9999)
        self.updates, self.critic_losses = 0, collections.deque[float](maxlen=100)

    def policy(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(state).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        raw = normal.rsample()
        action = raw.tanh()
        log_prob = normal.log_prob(raw) - (1 - action**2 + 1e-6).log()
        return action, log_prob.sum(-1, keepdim=True)

    @torch.no_grad()
    def act(self, obs: Tensor, task: Tensor) -> Tensor:
        return self.policy(torch.cat([obs, self.embedding(task)], -1))[0]

    def update(self) -> None:
        obs, action, reward, next_obs, task = self.replay.sample(self.batch_size)
        code, alpha = self.embedding(task), self.log_alpha.detach().exp()
        state = torch.cat([obs, code], -1)

        with torch.no_grad():
            next_state = torch.cat([next_obs, code], -1)
            next_action, next_log_prob = self.policy(next_state)
            ahead = torch.min(*values(self.targets, next_state, next_action))
            target = reward + self.gamma * (ahead - alpha * next_log_prob)
        critic_loss = sum(F.mse_loss(q, target) for q in values(self.critics, state, action))
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        self.scheduler.step()
        self.critic_losses.append(critic_loss.item())

        self.updates += 1
        if self.updates % 2:
            return
        new_action, log_prob = self.policy(state.detach())
        value = torch.min(*values(self.critics, state.detach(), new_action))
        actor_loss = (alpha * log_prob - value).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach() + self.target_entropy).mean()
        self.actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).backward()
        self.actor_optimizer.step()

        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, self.tau)


def values(critics: nn.ModuleList, state: Tensor, action: Tensor) -> list[Tensor]:
    pair = torch.cat([state, action], -1)
    return [critic(pair) for critic in critics]


def collect(agent: TaskSAC, points: int = 32, steps: int = 20) -> float:
    """Play one episode with each point, and give the mean distance from the goal at its end."""
    task, obs = torch.arange(points) % len(GOALS), torch.rand(points, 2) * 2 - 1
    for _ in range(steps):
        action = agent.act(obs, task)
        next_obs = (obs + 0.2 * action).clamp(-1, 1)
        distance = (next_obs - torch.tensor(GOALS)[task]).norm(dim=1, keepdim=True)
        agent.replay.add(obs, action, -distance, next_obs, task)
        obs = next_obs
    return distance.mean().item()


def microseconds(take: Callable[[int], object], steps: int) -> float:
    take(3)
    start = time.perf_counter()
    take(steps)
    return (time.perf_counter() - start) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="of one episode and 1,000 updates")
    parser.add_argument("--timed", type=int, default=300, help="updates to time in each way")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    options = parser.parse_args()

    torch.manual_seed(0)
    agent = TaskSAC(obs_dim=2, action_dim=2, tasks=len(GOALS))
    update = hotloop.fuse(agent.update)
    print(f"distance from the goal before training: {collect(agent):.2f}")
    for _ in range(options.rounds):
        update.run(steps=1000)
        loss = statistics.fmean(agent.critic_losses)
        print(f"critic loss {loss:.4f}, distance {collect(agent):.2f}")

    ways = {
        "hotloop.fuse": lambda steps: update.run(steps=steps),
        "torch eager": lambda steps: [agent.update() for _ in range(steps)],
    }
    if options.compile:
        compiled = torch.compile(agent.update)
        ways["torch.compile"] = lambda steps: [compiled() for _ in range(steps)]
    for name, take in ways.items():
        print(f"{name}: {microseconds(take, options.timed):,.0f} µs per update")


if __name__ == "__main__":
    main()
