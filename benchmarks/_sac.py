"""The SAC workloads: whole updates, with the sampling of batches and noise."""

from collections.abc import Mapping

import numpy as np

import hotloop
from benchmarks import _sac_jax, _sac_torch
from benchmarks._measure import Contender, Workload
from benchmarks._sac_problem import CHECKED_STEPS, ROWS, Layers, Problem


def workload(obs_dim: int, action_dim: int, width: int, batch: int, steps: int) -> Workload:
    """Contenders with the same weights and buffer. They answer with their first few metrics."""
    rng = np.random.default_rng(0)
    obs, next_obs = rng.standard_normal((2, ROWS, obs_dim), np.float32)
    action = np.tanh(rng.standard_normal((ROWS, action_dim), np.float32))
    reward, terminated = rng.standard_normal(ROWS, np.float32), rng.random(ROWS) < 0.01
    indices = rng.integers(ROWS, size=(steps, batch))
    noise = rng.standard_normal((steps, 2, batch, action_dim), np.float32)

    agent = hotloop.SAC(obs_dim, action_dim, (width, width), batch_size=batch, buffer_size=ROWS)
    agent.add(obs, action, reward, next_obs, terminated)
    transitions = [obs, action, reward, next_obs, terminated.astype(np.float32)]
    problem = Problem(*_networks(agent.state_dict()), transitions, indices, noise)

    def answer() -> list[np.ndarray]:
        first = slice(CHECKED_STEPS)
        metrics = agent.update(CHECKED_STEPS, indices=indices[first], noise=noise[first])
        return [metrics[name] for name in ("critic_loss", "actor_loss", "alpha")]

    return {
        "hotloop": Contender(lambda: agent.update(steps), steps, answer),
        "JAX": _sac_jax.contender(problem, vmapped=False),
        "JAX, critics under vmap": _sac_jax.contender(problem, vmapped=True),
        "torch eager": _sac_torch.contender(problem, steps // 4),
    }


def _networks(state: Mapping[str, np.ndarray]) -> tuple[Layers, list[Layers]]:
    def layers(prefix: str, *names: object) -> Layers:
        return [(state[f"{prefix}.{n}.weight"], state[f"{prefix}.{n}.bias"]) for n in names]

    weights, biases = zip(*layers("actor", "mu", "log_std"), strict=True)
    actor = [*layers("actor.latent_pi", 0, 2), (np.concatenate(weights), np.concatenate(biases))]
    return actor, [layers(f"critic.qf{index}", 0, 2, 4) for index in range(2)]
