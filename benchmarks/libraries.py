"""Other libraries' own update methods under `fuse`, beside the same methods in eager torch.

python -m benchmarks.libraries [NAME...]
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median

import torch

import hotloop
from benchmarks import _publish, _report
from benchmarks._measure import Contender, microseconds_per_step
from benchmarks._update_methods import CASES, Case

ROUNDS = 3
HEADINGS = [
    *("Update", "Eager, 64×64", "Fused", "Speed ÷ eager's", "At the default size", "First call"),
    "Script: eager, fused",
]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def calling(update: Callable[..., object], case: Case, count: int, threads: int) -> Contender:
    def run() -> None:
        torch.set_num_threads(threads)
        for _ in range(count):
            update(*map(copy.copy, case.args), **case.kwargs)

    return Contender(run, count, None)


def measured(name: str, hidden: int | None) -> tuple[float, float, float]:
    """Return the milliseconds of an eager and a fused update, and the seconds of the first call."""
    eager, ours, count = CASES[name](hidden), CASES[name](hidden), 1 if "PPO" in name else 20
    fused = hotloop.fuse(ours.update)
    first = seconds(calling(fused, ours, 1, 1).run)
    if not fused.recordings:  # that call shaped lazy layers, eagerly
        first += seconds(calling(fused, ours, 1, 1).run)
    calling(fused, ours, 3, 1).run()
    contenders = {str(x): calling(eager.update, eager, count, x) for x in (1, 2)}
    times = microseconds_per_step(
        {**contenders, "fused": calling(fused, ours, count, 1)}, ROUNDS, 0.05
    )
    one, two, own = (median(x) / 1000 for x in times.values())
    return min(one, two), own, first


def script_seconds(name: str) -> str:
    torch.set_num_threads(1)
    times = []
    for wrap in (lambda x: x, hotloop.fuse):
        if (script := CASES[name](64).script) is None:
            return ""
        times.append(seconds(lambda script=script, wrap=wrap: script(wrap)))
    return ", ".join(f"{x:.0f} s" for x in times)


def row(name: str) -> list[str]:
    eager, fused, first = measured(name, 64)
    wide_eager, wide_fused, _ = measured(name, None)
    times = (f"{_report.number(x)} ms" for x in (eager, fused))
    ratios = (f"{x:.1f}×" for x in (eager / fused, wide_eager / wide_fused))
    return [name, *times, *ratios, f"{first:.1f} s", script_seconds(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="*", help="part of an update's name (default: all)")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()
    if args.write and args.name:
        parser.error("--write needs all the updates")
    hotloop.fuse(torch.neg)(torch.ones(1))  # starts Julia
    rows = []
    for name in (x for x in CASES if not args.name or any(part in x for part in args.name)):
        rows.append(row(name))
        print(*rows[-1], sep=" | ", flush=True)
    if args.write:
        _publish.replace_block("libraries", _report.markdown(HEADINGS, rows))


if __name__ == "__main__":
    main()
