"""Waiting for torch's work on a GPU, and replaying it as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch


def finished(result: Any, device: str) -> Any:
    """`result`, once torch has computed it."""
    if device != "cpu":
        torch.cuda.synchronize()
    return result


def timed(run: Callable[[], object], device: str, as_graph: bool) -> Callable[[], object]:
    """`run`, as one CUDA graph or as it is, and waited for."""
    return graphed(run, device) if as_graph else lambda: finished(run(), device)


def graphed(work: Callable[[], object], device: str, replays: int = 1) -> Callable[[], None]:
    """A function that does `work` `replays` times, and waits. On the CPU nothing is captured."""
    graphs: list[torch.cuda.CUDAGraph] = []

    def capture() -> None:
        # As torch's manual says: warm up on a side stream, so that nothing is set up in the graph.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                work()
        torch.cuda.current_stream().wait_stream(side)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[0]):
            work()

    def run() -> None:
        if device != "cpu" and not graphs:
            capture()
        for _ in range(replays):
            graphs[0].replay() if graphs else work()
        if graphs:
            torch.cuda.synchronize()

    return run
