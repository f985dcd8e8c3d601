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
    answer: Callable[[], Sequence[Any]]
    """Called once, first: arrays computed from inputs that all contenders share."""


Workload = Mapping[str, Contender]


def check_agreement(contenders: Workload) -> None:
    """Stop unless every contender's arrays equal hotloop's, relative to their largest element."""
    ours = [np.array(array) for array in contenders["hotloop"].answer()]
    for name in sorted(contenders.keys() - {"hotloop"}):
        theirs = map(np.asarray, contenders[name].answer())
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            error = np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf
            if not error <= _TOLERANCE:
                raise SystemExit(f"hotloop and {name} differ by {error:.1e} in result {index}.")


def microseconds_per_step(contenders: Workload, rounds: int) -> dict[str, list[float]]:
    """Each contender's time in each round. They take turns, so that drift hits all alike."""
    for contender in contenders.values():
        contender.run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            contender.run()
            times[name].append((time.perf_counter() - start) / contender.steps * 1e6)
    return times
