"""The update of fused_sac.py, driven by a Genesis scene on the CPU.

A puck on a floor is pushed towards one of four goals, in many environments at once.

    pip install genesis-world
    python examples/fused_genesis.py
"""

import argparse
import statistics
import time

import genesis as gs
import torch
from fused_sac import GOALS, TaskSAC

import hotloop

ENVIRONMENTS, EPISODE, SUBSTEPS = 32, 30, 5
SLIDE = [0, 1]  # the puck's degrees of freedom along the floor


class Pucks:
    def __init__(self) -> None:
        self.scene = gs.Scene(sim_options=gs.options.SimOptions(dt=0.02), show_viewer=False)
        self.scene.add_entity(gs.morphs.Plane(), material=gs.materials.Rigid(friction=0.02))
        self.puck = self.scene.add_entity(
            gs.morphs.Box(size=(0.2, 0.2, 0.05), pos=(0, 0, 0.025)),
            material=gs.materials.Rigid(rho=500, friction=0.02),  # one kilogram
        )
        self.scene.build(n_envs=ENVIRONMENTS)

    def reset(self) -> torch.Tensor:
        self.scene.reset()
        self.puck.set_dofs_position(torch.rand(ENVIRONMENTS, 2) * 2 - 1, SLIDE)
        return self.observe()

    def step(self, action: torch.Tensor) -> torch.Tensor:
        self.puck.control_dofs_force(3 * action, SLIDE)
        for _ in range(SUBSTEPS):
            self.scene.step()
        return self.observe()

    def observe(self) -> torch.Tensor:
        """A new tensor: a simulator's own buffers may be overwritten by its next step."""
        return torch.cat(
            [self.puck.get_dofs_position(SLIDE), self.puck.get_dofs_velocity(SLIDE)], 1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10, help="of one episode and 1,000 updates")
    options = parser.parse_args()

    gs.init(backend=gs.cpu, seed=0, logging_level="warning")
    pucks, agent = Pucks(), TaskSAC(obs_dim=4, action_dim=2, tasks=len(GOALS))
    update = hotloop.fuse(agent.update)
    task = torch.arange(ENVIRONMENTS) % len(GOALS)
    goal = torch.tensor(GOALS)[task]

    for episode in range(options.rounds):
        obs = pucks.reset()
        for _ in range(EPISODE):
            action = agent.act(obs, task)
            next_obs = pucks.step(action)
            distance = (next_obs[:, :2] - goal).norm(dim=1, keepdim=True)
            agent.replay.add(obs, action, -distance, next_obs, task)
            obs = next_obs
        start = time.perf_counter()
        update.run(steps=1000)
        loss = statistics.fmean(agent.critic_losses)
        print(
            f"episode {episode}: final distance {distance.mean():.2f}, critic loss {loss:.4f}, "
            f"1,000 updates in {time.perf_counter() - start:.2f} s"
        )


if __name__ == "__main__":
    main()
