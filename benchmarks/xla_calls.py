"""Time mlp under `fuse` on XLA's CPU back end: calls beside eager torch, and runs beside JAX.

The step is given its batch, or draws it from a replay buffer. No time should depend on the buffer's
size, whoever allocated it.
"""

import argparse
import operator
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import jax
import numpy as np
import torch
from torch import Tensor

import hotloop
from benchmarks import _mlp, _publish, _report
from benchmarks._measure import Contender, microseconds_per_step
from benchmarks._sac_problem import random_layers
from benchmarks._setup import Setup
from benchmarks.costs import repeated

WIDTHS, BATCH, STEPS = (32, 64, 64, 1), 64, 1000
SIZES = (10_000, 1_000_000)
_LAYERS = random_layers(np.random.default_rng(0), *WIDTHS)


def _unaligned(array: np.ndarray) -> Tensor:
    """A tensor on NumPy's memory, which is seldom aligned as XLA needs. This one never is."""
    block = np.empty(array.size + 16, np.float32)
    start = (16 - block.ctypes.data) % 64 // 4
    block[start : start + array.size] = array.ravel()
    return torch.from_numpy(block[start : start + array.size]).view(array.shape)


def _sampling(update: Callable[..., Tensor], xs: Tensor, ys: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        ids = torch.randint(len(xs), (BATCH,))
        return update(xs[ids], ys[ids])

    return step


def _row(what: str, contenders: list[Contender], rounds: int) -> list[str]:
    """`contenders` are the single call, eager torch, the run, and then the forms of JAX."""
    for _ in range(3):  # until generated code takes the calls
        contenders[0].run()
    names = ["call", "eager", "run", "JAX", "JAX, weights as torch has them"]
    times = microseconds_per_step(dict(zip(names, contenders, strict=True)), rounds, settle=0.02)
    row = [what]
    for own, peer in (times["call"], times["eager"]), (times["run"], _report.fastest(times, "JAX")):
        ratio = median(map(operator.truediv, peer, own))
        row += [_report.number(median(own)), _report.number(median(peer)), f"{ratio:.2f}×"]
    return row


def rows(rounds: int) -> Iterator[list[str]]:
    rng, new_update = np.random.default_rng(0), partial(_mlp.torch_update, _LAYERS)

    def arrays(*shape: int) -> list[np.ndarray]:
        return [rng.standard_normal((*shape, n), np.float32) for n in (WIDTHS[0], WIDTHS[-1])]

    def in_jax(data: list[np.ndarray], tables: list[np.ndarray]) -> list[Contender]:
        return [
            _mlp.jax_contender(_LAYERS, jax.nn.relu, data, x, {}, tables) for x in (True, False)
        ]

    xs, ys = map(torch.tensor, data := arrays(STEPS, BATCH))
    fused, eager = hotloop.fuse(new_update(), backend="xla"), new_update(fused=True)
    calls = [repeated(partial(f, xs[0], ys[0]), 100) for f in (fused, eager)]
    run = Contender(lambda: fused.run(xs, ys), STEPS, None)
    yield _row("Given", [*calls, run, *in_jax(data, [])], rounds)

    for size in SIZES:
        # JAX is given its ids, which is faster than drawing them in its loop.
        tables = arrays(size)
        peers = in_jax([rng.integers(size, size=(STEPS, BATCH))], tables)
        for owner, place in ("torch", torch.tensor), ("NumPy", _unaligned):
            buffer = list(map(place, tables))
            fused = hotloop.fuse(_sampling(new_update(), *buffer), backend="xla")
            calls = [repeated(f, 100) for f in (fused, _sampling(new_update(fused=True), *buffer))]
            run = Contender(partial(fused.run, steps=STEPS), STEPS, None)
            yield _row(f"From {size:,} rows of {owner}'s", [*calls, run, *peers], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.xla_calls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each (default: 15)")
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    (setup := Setup(native=False)).configure()
    headings = ["The batch", "A call, µs", "Eager, µs", "Speed ÷ eager's"]
    headings += ["A step of `run`, µs", "JAX, µs", "Speed ÷ JAX's"]
    table = _report.markdown(headings, list(rows(args.rounds)))
    print(text := f"{table}\n\n{_report.setting(setup, args.rounds, 0)}")
    if args.write:
        _publish.replace_block("xla calls", text, _publish.ROOT / "docs" / "guides" / "xla.md")


if __name__ == "__main__":
    main()
