"""Checking that contenders agree, and timing them in turn."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._xla.clients import cuda_overrides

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


class Setup(NamedTuple):
    """Where the contenders run."""

    device: str = "cpu"
    native: bool = True
    """Whether the native engine takes part. It needs Julia, and a CPU as the device."""

    def backends(self) -> dict[str, dict[str, str]]:
        """hotloop's contenders, with the arguments that choose each."""
        xla = {"hotloop on XLA": {"backend": "xla", "device": self.device}}
        return {"hotloop": {}, **xla} if self.native else xla

    def jax_forms(self) -> dict[str, dict[str, Any]]:
        """JAX's compiler options. On a GPU it is also given those that hotloop gives XLA."""
        forms: dict[str, dict[str, Any]] = {"": {}}
        if self.device != "cpu":
            forms[", loop in a command buffer"] = dict(cuda_overrides())
        return forms

    def torch_forms(self) -> dict[str, bool]:
        """Whether each form is a CUDA graph. A rehearsal on the CPU runs that code uncaptured."""
        return {"torch eager": False} | ({} if self.native else {"torch, CUDA graphs": True})


def finished(result: Any, device: str) -> Any:
    """`result`, once torch has computed it."""
    if device != "cpu":
        torch.cuda.synchronize()
    return result


def _on_host(array: Any) -> np.ndarray:
    return np.array(array.cpu().numpy() if isinstance(array, torch.Tensor) else array)


def check_agreement(contenders: Workload) -> None:
    """Stop unless every contender's arrays equal the first's, relative to their largest element."""
    first, *others = contenders
    ours = list(map(_on_host, contenders[first].answer()))
    for name in others:
        theirs = map(_on_host, contenders[name].answer())
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            error = np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf
            if not error <= _TOLERANCE:
                raise SystemExit(f"{first} and {name} differ by {error:.1e} in result {index}.")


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
