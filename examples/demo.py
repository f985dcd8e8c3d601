"""Take an embedding gradient, then train SAC on Gymnasium's Pendulum."""

import argparse
import time

import gymnasium as gym
import numpy as np
from tqdm import trange

import hotloop

RANDOM_STEPS = 100  # played before learning starts
MAX_TORQUE = 2.0  # the agent's actions lie in [-1, 1]


def embedding_gradient(vocab: int = 100_277, dim: int = 2, pairs: int = 100) -> None:
    print(f"Embedding gradient: two {vocab:,} × {dim} tables, {pairs} pairs", flush=True)
    rng = np.random.default_rng(0)
    center, context = rng.standard_normal((2, vocab, dim), np.float32)
    center_ids, context_ids = rng.integers(vocab, size=(2, pairs))
    labels = rng.integers(2, size=pairs).astype(np.float32)

    seconds = []
    for _ in range(1000):
        start = time.perf_counter()
        loss, d_center, _ = hotloop.embedding_grad(center, context, center_ids, context_ids, labels)
        seconds.append(time.perf_counter() - start)
    print(f"  loss {loss:.4f}, with a gradient in {d_center.any(axis=1).sum()} rows of center")
    print(f"  first call {seconds[0]:.1f} s, with set-up; then {np.median(seconds) * 1e6:.0f} µs")


def train(env: gym.Env, steps: int) -> hotloop.SAC:
    print(f"SAC on Pendulum: {steps:,} steps, one update each", flush=True)
    agent, rng = hotloop.SAC(obs_dim=3, action_dim=1, seed=0), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    episode_return, updating, start = 0.0, 0.0, time.perf_counter()
    with trange(steps, unit="step") as progress:
        for step in progress:
            action = rng.uniform(-1, 1, 1) if step < RANDOM_STEPS else agent.act(obs)
            next_obs, reward, terminated, truncated, _ = env.step(MAX_TORQUE * action)
            agent.add(obs, action, reward, next_obs, terminated)
            obs, episode_return = next_obs, episode_return + float(reward)
            if terminated or truncated:
                progress.set_postfix_str(f"return {episode_return:.0f}", refresh=False)
                (obs, _), episode_return = env.reset(), 0.0
            if step >= RANDOM_STEPS:
                before = time.perf_counter()
                agent.update(1)
                updating += time.perf_counter() - before
    total = time.perf_counter() - start
    print(f"  {total:.1f} s in all, of which {updating:.1f} s in {agent.updates:,} updates")
    return agent


def play(agent: hotloop.SAC, env: gym.Env, seed: int) -> float:
    """The return of one episode without exploration."""
    obs, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        action = agent.act(obs, deterministic=True)
        obs, reward, terminated, truncated, _ = env.step(MAX_TORQUE * action)
        total, done = total + float(reward), terminated or truncated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="in Pendulum (default: 10000)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}, but it must be at least 1")

    embedding_gradient()
    with gym.make("Pendulum-v1") as env:
        agent = train(env, steps)
        returns = [play(agent, env, seed) for seed in range(1, 11)]
    print(f"  final return {np.mean(returns):.0f}, the mean of 10 episodes (above -250 is good)")


if __name__ == "__main__":
    main()
