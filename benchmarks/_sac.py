"""The SAC workloads: whole updates, with the sampling of batches and noise."""

from collections.abc import Mapping
from functools import partial

import numpy as np

import hotloop
from benchmarks import _sac_jax, _sac_torch
from benchmarks._measure import Contender, Setup, Workload
from benchmarks._sac_problem import CHECKED_STEPS, ROWS, Layers, Problem


def workload(
    setup: Setup, obs_dim: int, action_dim: int, width: int, batch: int, steps: int
) -> Workload:
    """Contenders with the same weights and buffer. They answer with their first few metrics."""
    rng = np.random.default_rng(0)
    obs, next_obs = rng.standard_normal((2, ROWS, obs_dim), np.float32)
    action = np.tanh(rng.standard_normal((ROWS, action_dim), np.float32))
    reward, terminated = rng.standard_normal(ROWS, np.float32), rng.random(ROWS) < 0.01
    indices = rng.integers(ROWS, size=(steps, batch))
    noise = rng.standard_normal((steps, 2, batch, action_dim), np.float32)

    agents = {}
    for name, where in setup.backends().items():
        agents[name] = agent = hotloop.SAC(
            obs_dim, action_dim, (width, width), batch, ROWS, **where
        )
        agent.add(obs, action, reward, next_obs, terminated)
    transitions = [obs, action, reward, next_obs, terminated.astype(np.float32)]
    problem = Problem(*_networks(agent.state_dict()), transitions, indices, noise)

    def answer(agent: hotloop.SAC) -> list[np.ndarray]:
        first = slice(CHECKED_STEPS)
        metrics = agent.update(CHECKED_STEPS, indices=indices[first], noise=noise[first])
        return [metrics[name] for name in ("critic_loss", "actor_loss", "alpha")]

    contenders = {
        name: Contender(partial(agent.update, steps), steps, partial(answer, agent))
        for name, agent in agents.items()
    }
    for form, options in setup.jax_forms().items():
        contenders[f"JAX{form}"] = _sac_jax.contender(problem, False, options)
        contenders[f"JAX, critics under vmap{form}"] = _sac_jax.contender(problem, True, options)
    for name, as_graph in setup.torch_forms().items():
        contenders[name] = _sac_torch.contender(problem, steps // 4, setup.device, as_graph)
    return contenders


def _networks(state: Mapping[str, np.ndarray]) -> tuple[Layers, list[Layers]]:
    def layers(prefix: str, *names: object) -> Layers:
        return [(state[f"{prefix}.{n}.weight"], state[f"{prefix}.{n}.bias"]) for n in names]

    weights, biases = zip(*layers("actor", "mu", "log_std"), strict=True)
    actor = [*layers("actor.latent_pi", 0, 2), (np.concatenate(weights), np.concatenate(biases))]
    return actor, [layers(f"critic.qf{index}", 0, 2, 4) for index in range(2)]
