"""Train SAC with several seeds at once, one Ray task for each.

python examples/ray_sweep.py --seeds 4                  # on this machine
python examples/ray_sweep.py --seeds 64 --address auto  # on a cluster that has hotloop installed
"""

import argparse
import statistics

import gymnasium
import ray

import hotloop
from hotloop.ray_serve import local_ray

WARM_UP = 100


@ray.remote(num_cpus=1)  # A task whose worker dies is run again, and gives the same result.
def train(env_id, seed, steps):
    """The return of each episode of one run."""
    envs = gymnasium.make_vec(env_id, num_envs=1)
    sizes = envs.single_observation_space.shape[0], envs.single_action_space.shape[0]
    agent = hotloop.SAC(*sizes, (64, 64), 100, steps, seed, lr=1e-3, threads=1)
    collector, returns = hotloop.Collector(agent, envs, seed=seed), []
    for step in range(steps):
        returns += [episode.reward for episode in collector.step(random=step < WARM_UP)]
        if step >= WARM_UP:
            agent.update()
    envs.close()
    return returns


def sweep(env_id, seeds, steps):
    return ray.get([train.remote(env_id, seed, steps) for seed in seeds])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--address", help="a running Ray; by default one starts on this machine")
    given = parser.parse_args()
    with ray.init(given.address) if given.address else local_ray():
        runs = sweep(given.env, range(given.seeds), given.steps)
    for seed, returns in enumerate(runs):
        last = returns[-5:]
        score = f"mean return {statistics.mean(last):.0f}" if last else "no return"
        print(f"seed {seed}: {score} over the last {len(last)} episodes")


if __name__ == "__main__":
    main()
