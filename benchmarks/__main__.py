"""Time hotloop beside JAX and torch eager, on the CPU, and print a Markdown table."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import jax

from benchmarks import _embedding, _report, _sac
from benchmarks._measure import Workload, check_agreement, microseconds_per_step

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "sac-small": partial(_sac.workload, obs_dim=3, action_dim=1, width=64, batch=100, steps=1000),
    "sac-default": partial(
        _sac.workload, obs_dim=17, action_dim=6, width=256, batch=256, steps=100
    ),
    "embedding-grad": partial(_embedding.gradient, vocab=100_277, dim=2, batch=100, steps=2000),
    "embedding-sgd": partial(_embedding.sgd, vocab=100_277, dim=128, batch=1024, steps=500),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workload", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each (default: 7)")
    args = parser.parse_args()
    if unknown := [name for name in args.workload if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, but it must be at least 1")

    jax.config.update("jax_platforms", "cpu")
    results = {}
    for name in args.workload or WORKLOADS:
        print(f"{name}: compiling, checking and timing", file=sys.stderr, flush=True)
        contenders = WORKLOADS[name]()
        check_agreement(contenders)
        results[name] = microseconds_per_step(contenders, args.rounds)
    print(_report.table(results), _report.setting(args.rounds), sep="\n\n")


if __name__ == "__main__":
    main()
