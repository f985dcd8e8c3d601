"""SAC as `hotloop.SAC`."""

from typing import Any

import numpy as np

import hotloop
from benchmarks._measure import Contender
from benchmarks._sac_problem import CHECKED_STEPS, Problem


def agent_for(problem: Problem, **options: Any) -> hotloop.SAC:
    obs_dim, action_dim, width, batch = problem.sizes()
    rows = len(problem.transitions[0])
    agent = hotloop.SAC(
        obs_dim, action_dim, (width, width), batch_size=batch, buffer_size=rows, **options
    )
    agent.load_state_dict(problem.state_dict())
    agent.add(*problem.transitions)
    return agent


def contender(problem: Problem, **options: Any) -> Contender:
    agent, steps = agent_for(problem, **options), len(problem.indices)

    def answer() -> list[np.ndarray]:
        indices, noise = problem.indices[:CHECKED_STEPS], problem.noise[:CHECKED_STEPS]
        metrics = agent.update(CHECKED_STEPS, indices=indices, noise=noise)
        return [metrics[name] for name in ("critic_loss", "actor_loss", "alpha")]

    return Contender(lambda: agent.update(steps), steps, answer)
