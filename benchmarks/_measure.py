"""Checking that contenders agree, and timing them in turn."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# OpenMP's and XLA's threads spin after their work, and would slow whoever came next.
_SETTLE_SECONDS = 0.25
_TOLERANCE = 1e-4


class Contender(NamedTuple):
    """One way to do a workload."""

    run: Callable[[], object]
    """Takes `steps` steps, and returns when they are done."""
    steps: int
    answer: Callable[[], Sequence[Any]] | None
    """Called once, first: arrays computed from inputs that all contenders share. A contender that
    can't be given those inputs has none, and is checked as it is built."""
    flops: Callable[[], int] | None = None
    """Called once, last: the arithmetic in a step. None where memory sets the pace."""
    module: Callable[[], str] | None = None
    """For a form of JAX: its StableHLO for a GPU."""


Workload = Mapping[str, Contender]


def lowered(jitted: Any, *arguments: Any) -> str:
    """A jitted function's StableHLO for a GPU."""
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def of_losses(run: Callable[[], Any], steps: int, checked: int, **more: Any) -> Contender:
    """A contender whose run returns its losses, and which answers with the first `checked`."""
    return Contender(run, steps, lambda: [run()[:checked]], **more)


def on_host(array: Any) -> np.ndarray:
    return np.array(array.cpu().numpy() if hasattr(array, "cpu") else array)


def require_close(name: str, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    """Stop unless the arrays are equal, relative to their largest element."""
    for index, (a, b) in enumerate(zip(ours, map(on_host, theirs), strict=True)):
        error = np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf
        if not error <= _TOLERANCE:
            raise SystemExit(f"hotloop and {name} differ by {error:.1e} in result {index}.")


def check_agreement(contenders: Workload) -> dict[str, float]:
    """Compare every contender with the first, which is hotloop. Returns each one's seconds."""
    ours, seconds = None, {}
    for name, contender in contenders.items():
        if contender.answer is not None:
            start = time.perf_counter()
            answer = list(map(on_host, contender.answer()))
            seconds[name], ours = time.perf_counter() - start, ours or answer
            require_close(name, ours, answer)
    return seconds


def microseconds_per_step(
    contenders: Workload, rounds: int, settle: float = _SETTLE_SECONDS, warm_up: bool = True
) -> dict[str, list[float]]:
    """Each contender's time in each round. They take turns, so that drift hits all alike."""
    for contender in contenders.values() if warm_up else ():
        contender.run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(settle)
            start = time.perf_counter()
            contender.run()
            times[name].append((time.perf_counter() - start) / contender.steps * 1e6)
    return times
