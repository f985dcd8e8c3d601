"""How the time to compile a step grows with its graph.

    python -m benchmarks.scaling [--nodes 5000 50000] [--shapes deep wide recurrent]

Each shape is a training step: a chain of layers, layers side by side, or a recurrent layer that is
unrolled. It is compiled from torch, and from Julia (`scaling.jl`) unless the tracer would make a
loop of it. Times are this process's CPU seconds, so Enzyme's child process is left out.
Growth is the time for a node at the largest size,
over that at the smallest: 1 is linear, and 10 is quadratic for ten times the nodes.
"""

import argparse
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import hotloop
from benchmarks import _julia, _publish, _report
from hotloop import _bridge

WIDTH, BATCH = 32, 64


class Measurement(NamedTuple):
    nodes: int
    seconds: dict[str, float]
    """By stage."""


class Problem(NamedTuple):
    model: nn.Module
    loss: Callable[[Tensor], Tensor]
    batch: Tensor


def deep(count: int) -> Problem:
    model = nn.Sequential(*(x for _ in range(count) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    return Problem(model, lambda x: model(x).square().sum(), torch.zeros(BATCH, WIDTH))


def wide(count: int) -> Problem:
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))

    def loss(x: Tensor) -> Tensor:
        return torch.stack([layer(x).tanh().square().sum() for layer in model]).sum()

    return Problem(model, loss, torch.zeros(BATCH, WIDTH))


def recurrent(count: int) -> Problem:
    table, layer = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, WIDTH)

    def loss(ids: Tensor) -> Tensor:
        hidden, outputs = torch.zeros(BATCH, WIDTH), []
        for tokens in ids:
            hidden = (layer(hidden) + table(tokens)).tanh()
            outputs.append(hidden)
        return torch.stack(outputs).square().sum()

    return Problem(nn.ModuleList([table, layer]), loss, torch.zeros(count, BATCH, dtype=torch.long))


SHAPES = {"deep": deep, "wide": wide, "recurrent": recurrent}


def first_fused_call(problem: Problem) -> Measurement:
    """Time the call that records and compiles a step. Julia's share is that of its requests."""
    optimiser = torch.optim.SGD(problem.model.parameters(), lr=0.01)

    def step(batch: Tensor) -> Tensor:
        loss = problem.loss(batch)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        return loss.detach()

    library, nodes, in_julia = _bridge._library(), 0, 0.0
    send = library.request

    def timed_request(action: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        nonlocal nodes, in_julia
        nodes = max(nodes, len(fields.get("options.nodes", "").splitlines()))
        start = time.process_time()
        reply = send(action, fields)
        in_julia += time.process_time() - start
        return reply

    fused = hotloop.fuse(step, threads=2)
    gc.collect()
    with mock.patch.object(library, "request", timed_request):
        start = time.process_time()
        fused(problem.batch)
        total = time.process_time() - start
    return Measurement(nodes, {"fuse: record": total - in_julia, "fuse: read and plan": in_julia})


def from_torch(shape: str, sizes: Sequence[int]) -> list[Measurement]:
    # These two give the nodes for each layer, and warm up what the timed calls use.
    small, large = (first_fused_call(SHAPES[shape](count)).nodes for count in (20, 40))
    counts = [round(20 + 20 * (nodes - small) / (large - small)) for nodes in sizes]
    return [first_fused_call(SHAPES[shape](count)) for count in counts]


def from_julia(shape: str, sizes: Sequence[int]) -> list[Measurement]:
    output = _julia.output(Path(__file__).with_suffix(".jl"), shape, *sizes)
    stages = ("Julia: trace", "Julia: read the derivative", "Julia: plan")
    return [
        Measurement(int(nodes), dict(zip(stages, map(float, seconds), strict=True)))
        for nodes, *seconds in map(str.split, output.splitlines())
    ]


def rows_of(shape: str, measurements: Sequence[Measurement]) -> list[list[str]]:
    first, last, rows = measurements[0], measurements[-1], []
    for stage in first.seconds:
        growth = (last.seconds[stage] / last.nodes) / (first.seconds[stage] / first.nodes)
        times = [f"{x.seconds[stage]:.2f}" for x in measurements]
        rows.append([shape, stage, *times, f"{growth:.1f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", nargs="+", type=int, default=[5_000, 50_000])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()

    sizes, rows = sorted(args.nodes), []
    for shape in args.shapes:
        for front_end in (from_torch,) if shape == "recurrent" else (from_julia, from_torch):
            rows += rows_of(shape, front_end(shape, sizes))
    headings = ["Graph", "Stage", *(f"{n:,} nodes, s" for n in sizes), "Growth"]
    print(table := _report.markdown(headings, rows))
    if args.write:
        _publish.replace_block("scaling", table)


if __name__ == "__main__":
    main()
