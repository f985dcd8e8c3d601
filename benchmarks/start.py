"""A new process, to its first SAC update at a shape that no cache has seen, and its peak memory.

    python -m benchmarks.start

The clock runs from before Python starts. Every contender is installed and has run before.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import time
from statistics import median

from benchmarks._sac_problem import Problem

LONG_RUN = 5000


def first_update(contender: str, width: int, batch: int) -> None:
    """Prints the time of the first result, then the peak MiB after a longer run."""
    problem = Problem.random(3, 1, width, batch, steps=1)
    if contender == "JAX":
        from benchmarks import _sac_jax

        run = _sac_jax.contender(problem, vmapped=False, options={}).run
    else:
        from benchmarks import _sac_hotloop

        run = _sac_hotloop.contender(problem).run
    run()
    done = time.time()
    for _ in range(LONG_RUN):
        run()
    print(done, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def measure(contender: str, width: int, batch: int) -> tuple[float, float]:
    variables = {"JAX_PLATFORMS": "cpu"} if contender == "JAX" else {"HOTLOOP_HOST": contender}
    code = (
        f"from benchmarks.start import first_update; first_update({contender!r}, {width}, {batch})"
    )
    start = time.time()
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    done, memory = map(float, output.split())
    return done - start, memory


def main() -> None:
    from benchmarks import _publish, _report

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", nargs="+", default=["libjulia", "juliacall"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()

    results: dict[str, list[tuple[float, float]]] = {}
    for name in ["JAX", *args.hosts]:
        try:
            measure(name, 64, 100)
            results[name] = []
        except subprocess.CalledProcessError:
            print(f"{name} could not start here, and is left out.", file=sys.stderr)
    for _ in range(args.rounds):
        for name, own in results.items():
            own.append(measure(name, random.randrange(40, 90), random.randrange(60, 140)))

    jax, rows = median(seconds for seconds, _ in results["JAX"]), []
    for name, own in results.items():
        seconds, memory = zip(*own, strict=True)
        span = f"{median(seconds):.2f} ({min(seconds):.2f}–{max(seconds):.2f})"
        label = name if name == "JAX" else f"hotloop, {name}"
        rows.append([label, span, f"{jax / median(seconds):.2f}×", f"{median(memory):.0f}"])
    table = _report.markdown(["Contender", "Seconds", "Speed ÷ JAX's", "Peak memory, MiB"], rows)
    print(table)
    if args.write:
        _publish.replace_block("start", table)


if __name__ == "__main__":
    main()
