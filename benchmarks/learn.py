"""`learn()` on Pendulum, hotloop beside Stable-Baselines3: `python -m benchmarks.learn`.

Both are given 64×64 networks, batches of 100 and one update per step. They take turns, so that a
change in the machine's load falls on both, and Stable-Baselines3 gets its best thread count.
"""

import argparse
import functools
import statistics
import time

import stable_baselines3
import torch

import hotloop.sb3

WARM_UP_STEPS = 200  # past `learning_starts`, so that compiling is not timed


def warmed_up(algorithm: type[stable_baselines3.SAC]) -> stable_baselines3.SAC:
    network = {"net_arch": [64, 64]}
    model = algorithm(
        "MlpPolicy", "Pendulum-v1", batch_size=100, policy_kwargs=network, seed=0, device="cpu"
    )
    return model.learn(WARM_UP_STEPS)


def seconds_per_step(model: stable_baselines3.SAC, threads: int, seconds: float) -> float:
    """The mean cost of a step, in one `learn()` call that lasts about `seconds`."""
    torch.set_num_threads(threads)
    before, start = model._n_updates, time.perf_counter()

    def has_time(*_: object) -> bool:
        return time.perf_counter() - start < seconds or model._n_updates == before

    model.learn(10**9, callback=has_time, reset_num_timesteps=False)
    return (time.perf_counter() - start) / (model._n_updates - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a turn")
    arguments = parser.parse_args()

    most_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    theirs, ours = warmed_up(stable_baselines3.SAC), warmed_up(hotloop.sb3.SAC)
    turns = {
        f"Stable-Baselines3, threads={threads}": functools.partial(
            seconds_per_step, theirs, threads
        )
        for threads in sorted({1, most_threads})
    }
    turns["hotloop"] = functools.partial(seconds_per_step, ours, 1)
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(arguments.rounds):
        for name, turn in turns.items():
            times[name].append(turn(arguments.seconds) * 1e6)

    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"{'µs per step of learn()':32}{'median':>9}{'least':>9}{'most':>9}")
    for name, values in times.items():
        print(f"{name:32}{medians[name]:9,.0f}{min(values):9,.0f}{max(values):9,.0f}")
    own = medians.pop("hotloop")
    print(f"hotloop is {min(medians.values()) / own:.1f}× as fast")


if __name__ == "__main__":
    main()
