"""Test the XLA back end and `fuse` on a GPU, and time them beside JAX and torch with CUDA graphs.

The GPU's machine needs torch, JAX, optax, safetensors and pytest, and neither Julia nor a network.
Run this with --export where Julia is, copy the clone with its exported/ folder, and run it there.
Each result is printed and saved as it comes, and a failure ends only the part that it is in.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "exported"
TESTS = {
    "device-tests": "tests/xla/test_device.py",
    "fuse-tests": "tests/xla/test_fused.py",
}
_COMPILING = 0.7  # the share of a wave's time in which its jobs must get ready
_SPARE_SECONDS = 5  # for ending the last jobs


class Job:
    """A workload, or a file of tests, in a process whose output goes to a log in `folder`."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self._folder = name, args.results
        self.is_ready = self.has_failed = False
        self._events, self._seen = args.results / f"{name}.events", 0
        self._events.write_text("")
        if name in TESTS:
            command = ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", TESTS[name]]
        else:
            command = ["benchmarks._gpu_worker", name, args.device, args.rounds, self._events]
        with self._log().open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _log(self) -> Path:
        return self._folder / f"{self.name}.log"

    def is_running(self) -> bool:
        """Report what it has done since the last look."""
        is_running = self._process.poll() is None
        lines = self._events.read_text().split("\n")[:-1]
        for line in lines[self._seen :]:
            self._report(json.loads(line))
        self._seen = len(lines)
        return is_running

    def _report(self, event: dict[str, Any]) -> None:
        self.is_ready |= "ready" in event
        self.has_failed |= "failure" in event
        with (self._folder / "results.jsonl").open("a") as file:
            print(json.dumps({"job": self.name, **event}), file=file)
        if "failure" in event:
            _say(self.name, event.get("contender", ""), f"FAILED: {event['failure'][:400]}")
        elif "passed" in event:
            _say(self.name, "", event["passed"])
        medians = {name: median(x) for name, x in event.get("microseconds", {}).items()}
        best_jax = min((x for name, x in medians.items() if name.startswith("JAX")), default=0)
        for name, own in medians.items():
            _say(self.name, name, f"{own:,.1f} µs a step, {best_jax / own:.2f}× JAX's speed")

    def time_for(self, seconds: float) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{seconds}\n".encode())

    def end(self) -> None:
        """Report how it ended, or end it if it hasn't."""
        if self.is_running():
            self.kill()
            self._report({"failure": f"it ran out of time. See {self._log()}."})
            return
        lines = self._log().read_text(errors="replace").splitlines() or [""]
        if status := self._process.returncode:
            print(*(x for x in lines if x.startswith(("FAILED", "ERROR"))), sep="\n", end="")
            self._report({"failure": f"status {status}: {lines[-1]} See {self._log()}."})
        elif self.name in TESTS:
            self._report({"passed": lines[-1].strip("= ")})

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _say(*columns: str) -> None:
    print(f"\n| {' | '.join(' '.join(x.split()) for x in columns)} |", end="", flush=True)


def run_wave(names: list[str], args: argparse.Namespace, seconds: float) -> bool:
    """Compile side by side, then time each with the GPU to itself. Return whether all went well."""
    start, jobs = time.monotonic(), []
    try:
        jobs.extend(Job(name, args) for name in names)
        while [x for x in jobs if x.is_running() and not (x.is_ready and args.rounds)]:
            if time.monotonic() > start + _COMPILING * seconds:
                break
            time.sleep(0.1)
        ready = [x for x in jobs if x.is_running() and x.is_ready]
        for job in (x for x in jobs if x not in ready):
            job.end()
        for index, job in enumerate(ready):
            left = start + seconds - time.monotonic()
            job.time_for(share := left / (len(ready) - index))
            limit = time.monotonic() + min(left, 2 * share)
            while job.is_running() and time.monotonic() < limit:
                time.sleep(0.1)
            job.end()
    finally:
        for job in jobs:
            job.kill()
    return not any(x.has_failed for x in jobs)


def parse() -> argparse.Namespace:
    from benchmarks._workloads import STATED, ZOO

    known = [*TESTS, *STATED, *ZOO]
    parser = argparse.ArgumentParser(prog="python benchmarks/gpu.py", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: all)")
    add("--export", action="store_true", help="fill exported/, by a short run on the CPU")
    add("--cpu", action="store_true", help="rehearse on the CPU, with exported/ and no Julia")
    add("--rounds", type=int, default=5, help="the most timed runs of each (default: 5)")
    add("--minutes", type=float, help="end within these (default: 8 on a GPU, else no limit)")
    add("--jobs", type=int, help="how many compile at once (default: up to 10, by the cores)")
    add("--results", type=Path, default=ROOT / "runs" / "gpu", help="default: runs/gpu")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    if any(x is not None and not x > 0 for x in (args.rounds, args.minutes, args.jobs)):
        parser.error("--rounds, --minutes and --jobs must be above 0")
    args.is_whole, args.names = not args.names, args.names or known
    args.device = "cpu" if args.export or args.cpu else "cuda"
    args.rounds *= not args.export
    args.minutes = args.minutes or (8 if args.device == "cuda" else math.inf)
    args.jobs = args.jobs or max(1, min(10, len(os.sched_getaffinity(0)) * 2 // 3))
    args.results = args.results.resolve()
    if args.cpu and not PROGRAMS.is_dir():
        parser.error(f"{PROGRAMS} is missing. Fill it with --export on a machine that has Julia.")
    return args


def main() -> int:
    start = time.monotonic()
    sys.path[:0] = paths = [str(ROOT), str(ROOT / "pyservice")]
    args = parse()
    os.environ.update(
        PYTHONPATH=os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
        PYTHONUNBUFFERED="1",
        JAX_PLATFORMS=args.device,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # for JAX, which shares the card with the others
        HOTLOOP_TEST_DEVICE=args.device,
    )
    if args.export:
        from hotloop._xla import store

        for stale in [*PROGRAMS.glob("*.zip"), *PROGRAMS.glob("*.json")] * args.is_whole:
            stale.unlink()
        store.print_wanted(PROGRAMS)
    if args.export or PROGRAMS.is_dir():  # or else the GPU's machine has Julia
        os.environ["HOTLOOP_PROGRAMS"] = str(PROGRAMS)
        os.environ["HOTLOOP_RECORD_PROGRAMS"] = str(int(args.export))
    if args.device == "cuda" and shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)

    args.results.mkdir(parents=True, exist_ok=True)
    (args.results / "results.jsonl").write_text("")
    print("| Job | Contender | Result |\n| --- | --- | --- |", end="")
    waves = [args.names[i : i + args.jobs] for i in range(0, len(args.names), args.jobs)]
    outcomes = []
    for index, names in enumerate(waves):
        left = start + 60 * args.minutes - _SPARE_SECONDS - time.monotonic()
        outcomes.append(run_wave(names, args, left / (len(waves) - index)))
    print(f"\n\n{'No' if all(outcomes) else 'Some'} jobs failed. {args.results} has the logs.")
    if not args.export and any(PROGRAMS.glob("*.wanted")) and not all(outcomes):
        print("If a fused step's program was missing, copy exported/ back, and --export again.")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
