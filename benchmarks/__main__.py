"""Time hotloop beside JAX and torch, and print a Markdown table."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import jax

from benchmarks import _embedding, _report, _sac
from benchmarks._measure import Setup, Workload, check_agreement, microseconds_per_step

WORKLOADS: dict[str, Callable[[Setup], Workload]] = {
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
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(default: cpu)")
    parser.add_argument("--no-native", action="store_true", help="leave out the native engine")
    parser.add_argument("--check", action="store_true", help="check and run each, but time none")
    args = parser.parse_args()
    if unknown := [name for name in args.workload if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, but it must be at least 1")

    setup = Setup(args.device, native=args.device == "cpu" and not args.no_native)
    jax.config.update("jax_platforms", args.device)
    if args.device == "cuda":  # every contender in full float32, which is torch's default
        jax.config.update("jax_default_matmul_precision", "highest")
    results = {}
    for name in args.workload or WORKLOADS:
        print(f"{name}: compiling, checking and timing", file=sys.stderr, flush=True)
        contenders = WORKLOADS[name](setup)
        check_agreement(contenders)
        results[name] = microseconds_per_step(contenders, 0 if args.check else args.rounds)
    if not args.check:
        print(_report.table(results), _report.setting(setup, args.rounds), sep="\n\n")


if __name__ == "__main__":
    main()
