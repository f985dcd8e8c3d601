"""Learning curves of hotloop's drop-in beside Stable-Baselines3's SAC.

    python -m benchmarks.curves Pendulum-v1 --seeds 5 --steps 10000 -o curves.png

Each contender runs in a process of its own, with the same arguments. A point is the mean return of
the deterministic policy. The clock runs from the start of `learn()` and stops during evaluation.
Start-up is paid before it, by a short run that is thrown away. The points go to a CSV file beside
the picture.
"""

import argparse
import csv
import importlib
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CONTENDERS = {"hotloop": "hotloop.sb3", "Stable-Baselines3": "stable_baselines3"}
EVALUATION_SEED = 1_000_000
WARM_UP_STEPS = 110  # just past `learning_starts`


class Point(NamedTuple):
    contender: str
    seed: int
    steps: int
    seconds: float
    reward: float


def build(contender: str, seed: int, arguments: argparse.Namespace) -> Any:
    return importlib.import_module(CONTENDERS[contender]).SAC(
        "MlpPolicy",
        arguments.env_id,
        batch_size=arguments.batch_size,
        policy_kwargs={"net_arch": arguments.hidden},
        seed=seed,
        device="cpu",
    )


def curve(contender: str, seed: int, arguments: argparse.Namespace) -> list[Point]:
    """One run, until it is out of steps or of seconds."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model, env = build(contender, seed, arguments), make_vec_env(arguments.env_id)
    points: list[Point] = []
    origin = time.perf_counter()

    def record() -> None:
        nonlocal origin
        seconds = time.perf_counter() - origin
        env.seed(EVALUATION_SEED)
        reward, _ = evaluate_policy(model, env, arguments.episodes)
        points.append(Point(contender, seed, model.num_timesteps, seconds, float(reward)))
        origin = time.perf_counter() - seconds

    def on_step(*_: object) -> bool:
        if model.num_timesteps % arguments.eval_every == 0:
            record()
        return time.perf_counter() - origin < arguments.seconds

    record()
    model.learn(arguments.steps, callback=on_step)
    if points[-1].steps < model.num_timesteps:
        record()
    _, _, steps, seconds, reward = points[-1]
    print(
        f"{contender}, seed {seed}: {reward:.1f} after {steps:,} steps, {seconds:.1f} s", flush=True
    )
    return points


def curves(contender: str, core: int | None, arguments: argparse.Namespace) -> list[Point]:
    if core is not None:  # before torch or Julia counts the cores
        os.sched_setaffinity(0, {core})
        os.environ["OMP_NUM_THREADS"] = "1"
    build(contender, 0, arguments).learn(WARM_UP_STEPS)
    return [point for seed in range(arguments.seeds) for point in curve(contender, seed, arguments)]


def plot(points: list[Point], title: str, path: Path) -> None:
    """The mean over seeds, in a band from the worst to the best, as far as every seed got."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, 2, sharey=True)
    for panel, axis in zip(panels, ("steps", "seconds"), strict=True):
        for contender in CONTENDERS:
            runs: dict[int, list[tuple[float, float]]] = {}
            for point in points:
                if point.contender == contender:
                    runs.setdefault(point.seed, []).append((getattr(point, axis), point.reward))
            grid = np.linspace(0, min(run[-1][0] for run in runs.values()), 400)
            rewards = np.array([np.interp(grid, *np.transpose(run)) for run in runs.values()])
            panel.plot(grid, rewards.mean(0), label=contender)
            panel.fill_between(grid, rewards.min(0), rewards.max(0), alpha=0.2)
        panel.set_xlabel(axis)
        panel.locator_params(axis="x", nbins=5)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("return")
    panels[0].legend()
    figure.savefig(path, dpi=100)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("env_id", metavar="ENV_ID")
    parser.add_argument("--seeds", type=int, default=5, help="runs of each contender")
    parser.add_argument("--steps", type=int, default=10_000, help="most steps in a run")
    parser.add_argument("--seconds", type=float, default=math.inf, help="most seconds in a run")
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 256])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--eval-every", type=int, help="in steps (default: a twentieth of them)")
    parser.add_argument("--episodes", type=int, default=5, help="episodes in an evaluation")
    parser.add_argument("--side-by-side", action="store_true", help="both at once, a core each")
    parser.add_argument("-o", "--output", type=Path, default=Path("curves.png"))
    arguments = parser.parse_args()
    arguments.eval_every = arguments.eval_every or max(1, arguments.steps // 20)
    if arguments.side_by_side and len(os.sched_getaffinity(0)) < len(CONTENDERS):
        parser.error("--side-by-side needs two cores")
    return arguments


def main() -> None:
    arguments = parse()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    together = arguments.side_by_side
    cores = sorted(os.sched_getaffinity(0)) if together else [None] * len(CONTENDERS)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2 if together else 1, spawn, max_tasks_per_child=1) as pool:
        results = pool.map(curves, CONTENDERS, cores, [arguments] * len(CONTENDERS))
        points = [point for result in results for point in result]

    with arguments.output.with_suffix(".csv").open("w", newline="") as file:
        rounded = [
            (*point[:3], round(point.seconds, 3), round(point.reward, 2)) for point in points
        ]
        csv.writer(file, lineterminator="\n").writerows([Point._fields, *rounded])
    hidden = "×".join(map(str, arguments.hidden))
    title = f"{arguments.env_id}: {hidden}, batch {arguments.batch_size}, seeds: {arguments.seeds}"
    plot(points, title + (", one core each" if together else ""), arguments.output)


if __name__ == "__main__":
    main()
