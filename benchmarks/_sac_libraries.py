"""SAC as Stable-Baselines3 and its JAX port, SBX, run it: many updates in one `train()`."""

from typing import Any
from unittest import mock

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger

from benchmarks._measure import Contender, require_close
from benchmarks._sac_problem import CHECKED_STEPS, ROWS, Layers, Problem


def _filled(algorithm: Any, problem: Problem) -> Any:
    obs_dim, action_dim, width, batch = problem.sizes()

    class Spaces(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (obs_dim,))
        action_space = gymnasium.spaces.Box(-1, 1, (action_dim,))

    options = {"batch_size": batch, "buffer_size": ROWS, "seed": 0, "device": "cpu"}
    model = algorithm("MlpPolicy", Spaces(), policy_kwargs={"net_arch": [width] * 2}, **options)
    model.set_logger(Logger(None, []))
    for obs, action, reward, next_obs, terminated in zip(*problem.transitions, strict=True):
        model.replay_buffer.add(obs, next_obs, action, reward, terminated, [{}])
    return model


def sb3_model(problem: Problem) -> stable_baselines3.SAC:
    model = _filled(stable_baselines3.SAC, problem)
    model.policy.load_state_dict({key: torch.tensor(x) for key, x in problem.state_dict().items()})
    return model


def sb3_contender(problem: Problem, steps: int) -> Contender:
    model = sb3_model(problem)

    def replay(step: int) -> list[float]:
        batch = model.replay_buffer._get_samples(problem.indices[step])
        noise = list(torch.tensor(problem.noise[step]))
        with (
            mock.patch.object(model.replay_buffer, "sample", return_value=batch),
            mock.patch("torch.distributions.normal._standard_normal", side_effect=noise),
        ):
            model.train(1, model.batch_size)
        logged = model.logger.name_to_value
        return [logged[f"train/{name}"] for name in ("critic_loss", "actor_loss", "ent_coef")]

    def answer() -> list[np.ndarray]:
        return list(np.transpose([replay(step) for step in range(CHECKED_STEPS)]))

    return Contender(lambda: model.train(steps, model.batch_size), steps, answer)


def sbx_contender(problem: Problem) -> Contender:
    """SBX draws its noise inside `jit`, so only its networks can be checked, not its updates."""
    import jax
    import sbx

    model, steps = _filled(sbx.SAC, problem), len(problem.indices)
    policy, weights = model.policy, problem.state_dict()

    def load(state: Any, layers: Layers) -> Any:
        # Flax's leaves are in alphabetical order: layer by layer, the bias and then the kernel.
        leaves = [x for weight, bias in layers for x in (bias, np.swapaxes(weight, -1, -2))]
        return jax.tree.unflatten(jax.tree.structure(state.params), jax.device_put(leaves))

    heads = [(weights[f"actor.{x}.weight"], weights[f"actor.{x}.bias"]) for x in ("mu", "log_std")]
    actor = load(policy.actor_state, [*problem.actor[:-1], *heads])
    critics = load(policy.qf_state, jax.tree.map(lambda *x: np.stack(x), *problem.critics))
    policy.actor_state = policy.actor_state.replace(params=actor)
    policy.qf_state = policy.qf_state.replace(params=critics, target_params=critics)

    obs, action = (field[:100] for field in problem.transitions[:2])
    means = np.split(_network(problem.actor, obs), 2, axis=-1)[0]
    values = np.stack([_network(critic, np.hstack([obs, action])) for critic in problem.critics])
    theirs = [model.predict(obs, deterministic=True)[0], policy.qf.apply(critics, obs, action)]
    require_close("SBX", [np.tanh(means), values], theirs)
    return Contender(lambda: model.train(steps, model.batch_size), steps, None)


def _network(layers: Layers, x: np.ndarray) -> np.ndarray:
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight.T + bias, 0)
    return x @ layers[-1][0].T + layers[-1][1]
