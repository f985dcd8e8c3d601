"""`learn()` of hotloop.sb3, beside Stable-Baselines3's and that of its JAX port, SBX.

python -m benchmarks.learn [NAME...]

The contenders take turns, so that a change in the machine's load falls on all of them.
Stable-Baselines3 gets its better thread count. SBX takes part if it is installed.
"""

import argparse
import functools
import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.logger import Logger

import hotloop
from benchmarks import _publish, _report

HEADINGS = ["Model", "hotloop, µs", "SB3, µs", "SBX, µs", "Speed ÷ SB3's", "÷ SBX's", "Warm-up"]


class Pictures(gymnasium.Env):
    """Stacks of four 84×84 frames, as from Atari, which cost next to nothing to make."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)
    frames = np.random.default_rng(0).integers(256, size=(100, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.age = 0
        return self.frames[0], {}

    def step(self, action: int) -> tuple[Any, ...]:
        self.age += 1
        return self.frames[self.age], float(action == self.age % 4), self.age == 99, False, {}


class Workload(NamedTuple):
    algorithm: str
    task: str | type[gymnasium.Env]
    options: dict[str, Any]
    warm_up: int  # steps, enough that compiling is not timed
    chunk: int  # steps in one `learn()`: a whole number of rollouts


WORKLOADS = {
    "SAC": Workload("SAC", "Pendulum-v1", {"batch_size": 100}, 200, 100),
    "TD3": Workload("TD3", "Pendulum-v1", {"batch_size": 100}, 200, 100),
    "PPO": Workload("PPO", "Pendulum-v1", {}, 4096, 2048),
    # With SB3's default schedule, each `learn()` would act at random for its first tenth.
    "DQN": Workload("DQN", "CartPole-v1", {"exploration_initial_eps": 0.05}, 400, 400),
    "CnnPolicy": Workload(
        "DQN", Pictures, {"exploration_initial_eps": 0.05, "buffer_size": 1000}, 140, 40
    ),
}


def warmed_up(library: str, workload: Workload) -> Any:
    options = workload.options | {"seed": 0, "device": "cpu"}
    if isinstance(workload.task, str):
        policy, env = "MlpPolicy", workload.task
        options["policy_kwargs"] = {"net_arch": [64, 64]}
    else:
        policy, env = "CnnPolicy", workload.task()
    kind = getattr(importlib.import_module(library), workload.algorithm)
    model = kind(policy, env, **options)
    model.set_logger(Logger(None, []))  # or each `learn()` would make a folder
    wait_for(model.learn(workload.warm_up))
    return model


def wait_for(model: Any) -> None:
    """JAX works in the background, and a prediction waits for the last update."""
    model.predict(np.zeros_like(model.observation_space.low), deterministic=True)


def turn(model: Any, chunk: int, threads: int, seconds: float) -> float:
    """The mean microseconds for a step of the environment, over at least `seconds`."""
    torch.set_num_threads(threads)
    before, start = model.num_timesteps, time.perf_counter()
    while model.num_timesteps == before or time.perf_counter() - start < seconds:
        model.learn(chunk, reset_num_timesteps=False)
    wait_for(model)
    return 1e6 * (time.perf_counter() - start) / (model.num_timesteps - before)


def row(name: str, rounds: int, seconds: float, most_threads: int, with_sbx: bool) -> list[str]:
    workload, start = WORKLOADS[name], time.perf_counter()
    torch.set_num_threads(1)
    ours = warmed_up("hotloop.sb3", workload)
    warm_up = time.perf_counter() - start
    theirs = warmed_up("stable_baselines3", workload)
    turns: dict[str, Callable[[float], float]] = {
        f"SB3 {x}": functools.partial(turn, theirs, workload.chunk, x) for x in {1, most_threads}
    }
    turns["hotloop"] = functools.partial(turn, ours, workload.chunk, 1)
    if with_sbx:
        turns["SBX"] = functools.partial(turn, warmed_up("sbx", workload), workload.chunk, 1)
    times = [{key: take(seconds) for key, take in turns.items()} for _ in range(rounds)]
    if "runs in torch" in ours.explain():
        raise SystemExit(f"{name} was not compiled. {ours.explain()}")
    medians = {key: median(each[key] for each in times) for key in turns}
    own, sbx = medians.pop("hotloop"), medians.pop("SBX", None)
    peers = (min(medians.values()), sbx)
    figures = [_report.number(x) if x else "" for x in (own, *peers)]
    ratios = [f"{x / own:.1f}×" if x else "" for x in peers]
    return [name, *figures, *ratios, f"{warm_up:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="least length of a turn")
    parser.add_argument("--no-sbx", action="store_true", help="leave SBX out")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()
    if unknown := set(args.name) - WORKLOADS.keys():
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(WORKLOADS)}")
    if args.write and args.name:
        parser.error("--write needs all the models")
    with_sbx = not args.no_sbx and importlib.util.find_spec("sbx") is not None
    cores = len(os.sched_getaffinity(0))
    hotloop.fuse(torch.neg)(torch.ones(1))  # starts Julia
    print(*HEADINGS, sep=" | ")
    rows = []
    for name in args.name or WORKLOADS:
        rows.append(row(name, args.rounds, args.seconds, cores, with_sbx))
        print(*rows[-1], sep=" | ", flush=True)
    if args.write:
        _publish.replace_block("learn", _report.markdown(HEADINGS, rows))


if __name__ == "__main__":
    main()
