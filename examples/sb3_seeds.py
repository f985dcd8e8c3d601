"""Train a Stable-Baselines3 algorithm with eight seeds at once, and plot the curves with a band.

python examples/sb3_seeds.py                            # a process on each core
python examples/sb3_seeds.py --ray                      # Ray tasks, on this machine
python examples/sb3_seeds.py --ray --address auto       # on a cluster that has hotloop installed
python examples/sb3_seeds.py --algorithm PPO --env CartPole-v1 --steps 30000
"""

import argparse
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from matplotlib.figure import Figure

ALGORITHMS = ("SAC", "TD3", "DDPG", "DQN", "PPO", "A2C")


def train(algorithm, env_id, steps, seed):
    """The step at which each episode of one run ended, and its return."""
    import gymnasium
    import torch
    from stable_baselines3.common.monitor import Monitor

    import hotloop.sb3

    # The runs share the cores, so each takes one.
    os.environ["HOTLOOP_THREADS"] = "1"
    torch.set_num_threads(1)
    with Monitor(gymnasium.make(env_id)) as env:
        options = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}, "seed": seed}
        getattr(hotloop.sb3, algorithm)("MlpPolicy", env, **options).learn(steps)
        return np.cumsum(env.get_episode_lengths()), np.array(env.get_episode_rewards())


def on_cores(run, seeds):
    workers = min(len(seeds), len(os.sched_getaffinity(0)))
    # Julia does not survive a fork, so each worker is a fresh process.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(run, seeds))


def on_ray(run, seeds, address=None):
    import ray

    from hotloop.ray_serve import local_ray

    task = ray.remote(num_cpus=1)(lambda seed: run(seed))
    with ray.init(address) if address else local_ray():
        return ray.get([task.remote(seed) for seed in seeds])


def plot(runs, title, path):
    """Draw each run's returns, their mean, and a band of one standard deviation around it."""
    steps = np.linspace(max(ends[0] for ends, _ in runs), min(ends[-1] for ends, _ in runs), 200)
    curves = np.array([np.interp(steps, ends, returns) for ends, returns in runs])
    mean, spread = curves.mean(axis=0), curves.std(axis=0)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, curves.T, color="grey", linewidth=0.5, alpha=0.5)
    axes.fill_between(steps, mean - spread, mean + spread, alpha=0.3, label="± standard deviation")
    axes.plot(steps, mean, label=f"mean of {len(runs)} seeds")
    axes.set(title=title, xlabel="steps", ylabel="return of an episode")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="SAC")
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--ray", action="store_true", help="run each seed as a Ray task")
    parser.add_argument("--address", help="a running Ray; by default one starts on this machine")
    parser.add_argument("-o", "--output", default="seeds.png")
    given = parser.parse_args()
    if given.seeds < 1:
        parser.error("--seeds must be at least 1")
    run, seeds = (
        functools.partial(train, given.algorithm, given.env, given.steps),
        range(given.seeds),
    )
    runs = on_ray(run, seeds, given.address) if given.ray or given.address else on_cores(run, seeds)
    if not all(len(returns) for _, returns in runs):
        raise SystemExit("A run finished no episode. Raise --steps.")
    for seed, (_, returns) in enumerate(runs):
        last = returns[-5:]
        print(f"seed {seed}: mean return {last.mean():.0f} over the last {len(last)} episodes")
    plot(runs, f"{given.algorithm} on {given.env}", given.output)
    print(f"wrote {given.output}")


if __name__ == "__main__":
    main()
