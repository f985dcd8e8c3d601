"""The SAC variant of fused_sac.py as a model for Pendulum, which served_sac.py trains over HTTP.

    hotloop serve --model agent=examples/served_agent.py:make --state-dir state

Each task is a pendulum under another gravity, which the agent knows only by a learned embedding.
"""

from typing import Annotated

import torch
from fused_sac import TaskSAC
from torch import Tensor

import hotloop

Observations = Annotated[Tensor, "float32[batch, obs_dim]"]
Tasks = Annotated[Tensor, "int64[batch] < tasks"]


class PendulumSAC(TaskSAC):
    """Clients can call the methods that are fused. The server stores all else that they change."""

    obs_dim, action_dim, tasks = 3, 1, 2

    def __init__(self) -> None:
        super().__init__(self.obs_dim, self.action_dim, self.tasks)
        self.gamma, self.tau = 0.98, 0.02

    @hotloop.fuse
    @torch.no_grad()
    def act(self, obs: Observations, task: Tasks, explore: bool = True) -> Tensor:
        """Choose actions in [-1, 1]."""
        state = torch.cat([obs, self.embedding(task)], -1)
        return self.policy(state)[0] if explore else self.actor(state).chunk(2, -1)[0].tanh()

    @hotloop.fuse
    def add(
        self,
        obs: Observations,
        action: Annotated[Tensor, "float32[batch, action_dim]"],
        reward: Annotated[Tensor, "float32[batch]"],
        next_obs: Observations,
        task: Tasks,
    ) -> None:
        """Store transitions in the replay buffer."""
        self.replay.add(obs, action, reward[:, None], next_obs, task)

    @hotloop.fuse
    def counts(self) -> dict[str, int]:
        """Count the transitions and the updates so far."""
        return {"transitions": self.replay.added, "updates": self.updates}

    @hotloop.fuse
    def train(self) -> Tensor:
        """Update the critics twice and the actor once, and return the entropy coefficient."""
        self.update()
        self.update()
        return self.log_alpha.detach().exp()


def make() -> PendulumSAC:
    torch.manual_seed(0)
    return PendulumSAC()
