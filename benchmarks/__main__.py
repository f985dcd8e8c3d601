"""Time hotloop beside its peers, and print a Markdown table."""

import argparse
import math
import os
import sys

from benchmarks._measure import check_agreement, microseconds_per_step
from benchmarks._setup import PEERS, Setup
from benchmarks._workloads import GROUPS, STATED, WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workload",
        nargs="*",
        help=f"any of {', '.join(STATED)} (default: these), or all the shapes, or the zoo",
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--rounds", type=int, default=11, help="timed runs of each (default: 11)")
    parser.add_argument("--cores", type=int, help="hold every contender to this many")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument("--no-native", action="store_true", help="leave out the native engine")
    parser.add_argument("--check", action="store_true", help="check and run each, but time none")
    args = parser.parse_args()
    args.native = args.device == "cpu" and not args.no_native
    groups = [GROUPS.get(name, [name]) for name in args.workload or STATED]
    args.names = [name for group in groups for name in group]
    if unknown := [name for name in args.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1 or (args.cores is not None and args.cores < 1):
        parser.error("--rounds and --cores must be at least 1")
    is_table = args.workload in ([], ["shapes"], ["zoo"])
    if args.write and (not is_table or args.cores or not args.native):
        parser.error("--write needs the native engine, all cores, and one whole table")
    return args


def main() -> None:
    args = parse()
    if args.cores:  # before any library counts them
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    from benchmarks import _peak, _publish, _report

    setup, results = Setup(args.device, args.native, frozenset(args.peers)), {}
    setup.configure()
    for name in args.names:
        print(f"{name}: compiling, checking and timing", file=sys.stderr, flush=True)
        contenders = WORKLOADS[name].build(setup)
        first = check_agreement(contenders)
        times = microseconds_per_step(contenders, 0 if args.check else args.rounds)
        flops = sum(each.flops() for each in contenders.values() if each.flops)
        results[name] = _report.Result(times, first, flops)
    if args.check:
        return
    peak = _peak.gigaflops() if setup.native else math.inf
    setting = _report.setting(setup, args.rounds, peak)
    is_zoo = setup.native and set(args.names) <= set(GROUPS["zoo"])
    print((_report.zoo if is_zoo else _report.table)(results, peak), setting, sep="\n\n")
    if args.write and is_zoo:
        _publish.zoo(results, peak, setting)
    elif args.write and args.workload:
        _publish.replace_block("shapes", f"{_report.summary(results, peak)}\n\n{setting}")
    elif args.write:
        _publish.updates(results, peak, setting)


if __name__ == "__main__":
    main()
