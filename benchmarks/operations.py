"""Every operation of the engine's table beside eager torch, at a small and a large size.

    python -m benchmarks.operations [operation ...]

Both run on one thread, and take the same batches: hotloop in one `run`, and torch in a loop.
"""

import argparse
import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

import torch

import hotloop
from benchmarks import _operation_cases as cases
from benchmarks import _publish, _report
from hotloop import _bridge

# The elements of an input, and the steps that are timed together.
SIZES = {32**2: 200, 512**2: 15}
LIMIT = 1.5


class Result(NamedTuple):
    operation: str
    case: str
    size: int
    ours: float
    eager: float
    """Both are microseconds for a step."""

    @property
    def ratio(self) -> float:
        return self.ours / self.eager


def _seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def measure(operation: str, case: str, size: int, rounds: int) -> Result:
    (function, names), steps = cases.function_of(case), SIZES[size]
    makers = cases.inputs(size)
    stacked = [torch.stack([makers[name]() for _ in range(steps)]) for name in names]
    batches = list(zip(*stacked, strict=True))
    fused = hotloop.fuse(function, threads=1)
    # torch keeps every step's result too, so that both write to as much fresh memory.
    contenders = (lambda: fused.run(*stacked), lambda: [function(*batch) for batch in batches])
    times = [[_seconds(call) for call in contenders] for _ in range(rounds + 1)]
    ours, eager = (min(each[1:]) / steps * 1e6 for each in zip(*times, strict=True))
    return Result(operation, case, size, ours, eager)


def table(results: list[Result]) -> str:
    rows = [
        [
            x.operation,
            "`{}`".format(x.case.replace("|", r"\|")),
            f"{x.size:,}",
            _report.number(x.ours),
            _report.number(x.eager),
            f"{x.ratio:.2f}",
        ]
        for x in results
    ]
    headings = ["Operation", "Case", "Elements", "hotloop, µs", "torch, µs", "Ratio"]
    return _report.markdown(headings, rows, words=2)


def summary(results: list[Result]) -> str:
    means = [
        f"{geometric_mean(x.ratio for x in results if x.size == size):.2f} on {size:,} elements"
        for size in SIZES
    ]
    slow = [x for x in results if x.ratio > LIMIT]
    text = (
        f"Over {len(results) // len(SIZES)} cases, the geometric mean of hotloop's time ÷ torch's "
        f"is {' and '.join(means)}. Of the {len(results)} ratios, {len(slow)} are over {LIMIT}."
    )
    return f"{text}\n\n{table(slow)}" if slow else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", help="by default, all that torch has")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="put the summary into the docs")
    args = parser.parse_args()
    known = _bridge.operations()
    if missing := cases.without_cases(args.operations or known):
        parser.error(f"benchmarks/_operation_cases.py has no case for {', '.join(missing)}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    results = [
        measure(operation, case, size, args.rounds)
        for operation in args.operations or known
        for case in cases.TWINS.get(operation, ())
        for size in SIZES
    ]
    if not results:
        parser.error("torch has no twin of those operations")
    results.sort(key=lambda x: -x.ratio)
    print(table(results), summary(results).partition("\n")[0], sep="\n\n")
    if args.write:
        _publish.replace_block("operations", summary(results))


if __name__ == "__main__":
    main()
