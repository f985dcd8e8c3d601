"""What a call costs besides its steps, what a step's cost depends on, and whether memory grows.

    python -m benchmarks.costs [TOPIC...]

Each row times two things in turn. The models are sac-small, embedding-sgd and mlp.
"""

import argparse
import gc
import inspect
import operator
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import hotloop
from benchmarks import _mlp, _publish, _report, _sac_libraries
from benchmarks._measure import Contender, microseconds_per_step
from benchmarks._sac_hotloop import agent_for
from benchmarks._sac_problem import ROWS, Problem, random_layers

Row = list[str]
ROUNDS = 41


def small(rows: int = ROWS, **options: int) -> hotloop.SAC:
    return agent_for(Problem.random(3, 1, 64, 100, steps=1, rows=rows), **options)


def repeated(call: Callable[[], object], count: int) -> Contender:
    def run() -> None:
        for _ in range(count):
            call()

    return Contender(run, count, None)


def updates(agent: hotloop.SAC, steps: int = 200) -> Contender:
    return Contender(lambda: agent.update(steps), steps, None)


def compared(what: str, own: Contender, against: str, other: Contender) -> Row:
    times = microseconds_per_step({"own": own, "other": other}, ROUNDS, settle=0)
    ratio = median(map(operator.truediv, times["own"], times["other"]))
    difference = median(map(operator.sub, times["own"], times["other"]))
    return [
        what,
        against,
        *(f"{_report.number(median(x))} µs" for x in times.values()),
        f"{difference:+,.0f} µs",
        f"{ratio:.2f}",
    ]


def calls() -> Iterator[Row]:
    problem = Problem.random(3, 1, 64, 100, steps=1)
    agent, actor = agent_for(problem), _sac_libraries.sb3_model(problem).actor
    obs = problem.transitions[0][0]
    tensor, ours = torch.tensor(obs[None]), repeated(lambda: agent.act(obs), 2000)
    bare = agent.to_torch()
    with torch.no_grad():
        yield compared("`act(obs)`", ours, "SB3's actor", repeated(lambda: actor(tensor), 200))
        yield compared(
            "`act(obs)`", ours, "torch layers alone", repeated(lambda: bare(tensor), 500)
        )
    one = repeated(lambda: agent.update(1), 200)
    yield compared("`update(1)`", one, "a step of `update(200)`", updates(agent))

    fused = hotloop.fuse(_mlp.torch_update(random_layers(np.random.default_rng(0), 32, 64, 64, 1)))
    xs, ys = torch.randn(1000, 64, 32), torch.randn(1000, 64, 1)
    one = repeated(lambda x=xs[0], y=ys[0]: fused(x, y), 300)
    many = Contender(lambda: fused.run(xs, ys), len(xs), None)
    yield compared("`fused(x, y)`", one, "a step of `run`", many)
    with torch.no_grad():
        policy = repeated(partial(hotloop.fuse(bare), tensor), 500)
        yield compared(
            "A fused policy", policy, "torch layers alone", repeated(lambda: bare(tensor), 500)
        )
    loader = DataLoader(TensorDataset(xs.flatten(0, 1), ys.flatten(0, 1)), 64, shuffle=True)
    epoch = Contender(lambda: fused.epoch(loader), len(xs), None)
    yield compared("A step of `epoch`, shuffled", epoch, "a step of `run`", many)
    for what, step in bookkeeping().items():
        counting = Contender(partial(hotloop.fuse(step).run, xs, ys), len(xs), None)
        yield compared(f"A step of `run` with {what}", counting, "one without", many)


def bookkeeping() -> dict[str, Callable[[torch.Tensor, torch.Tensor], object]]:
    """mlp's update, with things that Python does on each step."""
    update = _mlp.torch_update(random_layers(np.random.default_rng(0), 32, 64, 64, 1))
    optimizer = inspect.getclosurevars(update).nonlocals["optimizer"]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    count, marks, log = 0, torch.zeros(()), deque[float](maxlen=100)

    def counted(x: torch.Tensor, y: torch.Tensor) -> None:
        nonlocal count
        count += 1
        update(x, y)

    def scheduled(x: torch.Tensor, y: torch.Tensor) -> None:
        update(x, y)
        scheduler.step()

    def delayed(x: torch.Tensor, y: torch.Tensor) -> None:
        counted(x, y)
        if count % 2:
            marks.add_(1)

    def logged(x: torch.Tensor, y: torch.Tensor) -> None:
        log.append(update(x, y).item())

    return {
        "a counter": counted,
        "a log": logged,
        "a cosine schedule": scheduled,
        "an alternating branch": delayed,
    }


@contextmanager
def threads_on(cores: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    yield
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), before)


def contention() -> Iterator[Row]:
    two, one, cores = updates(small(threads=2)), updates(small(threads=1)), os.sched_getaffinity(0)
    two.run()
    with threads_on({min(cores)}):
        yield compared("Two threads held to one core", two, "one thread", one)
    with threads_on(set(sorted(cores)[:2])):
        busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            yield compared("Two threads, the other core busy", two, "one thread", one)
        finally:
            busy.kill()
            busy.wait()


def growth() -> Iterator[Row]:
    agent = small()
    yield compared(
        "Buffer of 10 million", updates(small(10**7)), "1 million", updates(small(10**6))
    )
    yield compared("2,000 steps a call", updates(agent, 2000), "200", updates(agent))

    def training(vocab: int) -> Contender:
        model, rng = hotloop.Embedding(vocab, 128), np.random.default_rng(0)
        pairs = (*rng.integers(vocab, size=(2, 300, 1024)), rng.random((300, 1024), np.float32))
        return Contender(lambda: model.train(*pairs), 300, None)

    yield compared("Vocabulary of 1,002,770", training(1_002_770), "100,277", training(100_277))


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def memory() -> Iterator[Row]:
    def after(what: str, action: Callable[[], object], first: int, total: int, start: str) -> Row:
        repeated(action, first).run()
        before = resident_mib()
        repeated(action, total - first).run()
        now = resident_mib()
        sizes = f"{now:.1f} MiB", f"{before:.1f} MiB", f"{now - before:+.1f} MiB"
        return [what, start, *sizes, f"{now / before:.2f}"]

    agent, problem = small(), Problem.random(3, 1, 64, 100, steps=1)
    yield after("Memory after a million updates", lambda: agent.update(1000), 10, 1000, "10,000")
    yield after("Memory after 1,000 agents", lambda: agent_for(problem).update(2), 10, 1000, "10")


TOPICS = {topic.__name__: topic for topic in (calls, contention, growth, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("topic", nargs="*", help=f"any of {', '.join(TOPICS)} (default: all)")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()
    if set(args.topic) - TOPICS.keys() or (args.write and args.topic):
        parser.error(f"the topics are {', '.join(TOPICS)}, and --write needs them all")
    rows = [row for name in args.topic or TOPICS for row in TOPICS[name]()]
    table = _report.markdown(["This", "Against that", "This", "That", "More by", "Ratio"], rows, 2)
    print(table)
    if args.write:
        _publish.replace_block("costs", table)


if __name__ == "__main__":
    main()
