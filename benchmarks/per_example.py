"""Julia losses that are written one example at a time, beside JAX's vectorised loss.

    python -m benchmarks.per_example [--counts 100 10000] [--forms generator rows]

The loss is skip-gram's, on two Float32 tables of 100,277 rows and 2 columns. Each figure comes from
a new Julia process with no cached derivatives. The first gradient is timed from that process's
start. With ids and labels captured it is `gradient`'s, and is called again on other ids. With them
as arguments it is `compile`'s and its first call's. A compiled call returns both dense gradients,
as JAX's jitted one does, which is timed straight after each process.

The second table has the first gradient of a loop whose steps feed each other.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import _julia, _publish, _report
from hotloop._toolchain._folders import tools_folder

ROWS = 100_277
FORMS = {
    "generator": "generator",
    "comprehension": "comprehension",
    "mapped": "`map`",
    "broadcast_over_zip": "broadcast over `zip`",
    "rows": "`eachrow(W)[ids]`",
    "for_loop": "`for`, `@views`, `@fastmath`",
    "flat_vector": "tables in a flat vector",
}
RECURRENCES = {
    "runge_kutta": "Runge-Kutta fit, by `scan`",
    "runge_kutta_by_for": "Runge-Kutta fit, by `for`",
    "recurrent_network": "recurrent network, by `scan`",
}
STEPS = (200, 2000)


def in_new_process(*args: object) -> list[float]:
    """The seconds from a process's start to its first gradient, and what else it printed."""
    start, variables = _julia.command(Path(__file__).with_suffix(".jl"))
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, tools_folder().name).symlink_to(tools_folder())
        began = time.time()
        output = subprocess.check_output(
            [*start, *map(str, args)], env=variables | {"HOTLOOP_CACHE": cache}
        )
    ended, *rest = map(float, output.split())
    return [ended - began, *rest]


def jax_timer(count: int) -> Callable[[], float]:
    """A function that gives the median microseconds of JAX's gradient."""

    def loss(tables: Any, ids: Any, others: Any, labels: Any) -> Any:
        p = jax.nn.sigmoid((tables[0][ids] * tables[1][others]).sum(-1))
        return -(labels * jnp.log(p) + (1 - labels) * jnp.log(1 - p)).mean()

    rng, slopes = np.random.default_rng(0), jax.jit(jax.grad(loss))
    tables = tuple(rng.random((2, ROWS, 2), np.float32) - 0.5)
    ids, labels = rng.integers(ROWS, size=(2, count)), rng.integers(2, size=count)
    args = jax.device_put((tables, *ids, labels.astype(np.float32)))

    def round_of_calls() -> float:
        start = time.perf_counter()
        for _ in range(200):
            jax.block_until_ready(slopes(*args))
        return (time.perf_counter() - start) / 200 * 1e6

    return lambda: statistics.median(round_of_calls() for _ in range(9))


def form_row(form: str, count: int, time_jax: Callable[[], float]) -> list[str]:
    captured, first, again, fixed_call, fixed_into = in_new_process(form, "captured", count)
    passed, _, _, call, into = in_new_process(form, "arguments", count)
    theirs = time_jax()
    return [
        FORMS[form],
        f"{count:,}",
        f"{captured:.1f}, {passed:.1f}",
        f"{again / first:.3f}",
        f"{fixed_call:.0f}, {call:.0f}",
        f"{theirs / fixed_call:.1f}, {theirs / call:.1f}",
        f"{theirs / fixed_into:.1f}, {theirs / into:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--counts", nargs="+", type=int, default=[100, 10_000])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()

    timers = {count: jax_timer(count) for count in args.counts}
    rows = [form_row(form, count, timers[count]) for form in args.forms for count in args.counts]
    headings = [
        "Form",
        "Examples",
        "First gradient, s",
        "Again ÷ first",
        "Call, µs",
        "Speed ÷ JAX's",
        "With `into`",
    ]
    loops = [
        [title, *(f"{in_new_process(name, steps)[0]:.1f}" for steps in STEPS)]
        for name, title in RECURRENCES.items()
    ]
    loop_headings = ["Loop", *(f"First gradient at {steps:,} steps, s" for steps in STEPS)]
    print(text := f"{_report.markdown(headings, rows)}\n\n{_report.markdown(loop_headings, loops)}")
    if args.write:
        _publish.replace_block("per-example", text)


if __name__ == "__main__":
    main()
