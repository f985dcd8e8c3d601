"""Takes a single step of the commonest kind, with `Invocation`'s loops left to C.

Such a step reads its arguments, and leaves nothing in Python but dense gradients, counters and
its results.
"""

from __future__ import annotations

from collections import deque
from itertools import repeat
from typing import Any

import torch

from hotloop._bridge import Failure
from hotloop._fuse.host.guards import layout_check
from hotloop._fuse.runtime.runners import NativeRunner
from hotloop._fuse.runtime.variant import Variant
from hotloop._lock import to_completion


class FastPath:
    """It serves the calls of `variant` whose arguments pass `accepts`: those like `leaves`."""

    def __init__(self, variant: Variant, runner: NativeRunner, leaves: list[Any]) -> None:
        arguments, results = variant.interface.arguments, variant.interface.results
        self.variant, self._runner = variant, runner
        self.accepts = layout_check(leaves)
        self._read = list(arguments)
        self._parameters = [x.parameter for x in variant.gradients]
        self._likes = [x.like for x in variant.gradients]
        self._likes += [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in results]
        self._numbers = [i for i, made in enumerate(results) if made.number is not None]
        ports = [*(x.port for x in variant.gradients), *(made.ports[0] for made in results)]
        ports += [*(x.port for x in arguments.values()), *variant.step_numbers]
        self._places = runner.places(ports + ["rng"] * ("rng" in variant.program.ports))

    @classmethod
    def of(cls, variant: Variant, leaves: list[Any]) -> FastPath | None:
        """Return the fast path for a step that has just been taken, if it is of that kind."""
        runner, ports, interface = variant.runner, variant.program.ports, variant.interface
        if (
            isinstance(runner, NativeRunner)
            and variant.is_steady
            and not variant.is_tentative
            and not (variant.matcher.slots or variant.other_stores)
            and all(len(made.ports) == 1 for made in interface.results)
            and all(x.port in ports and not any(x[1:]) for x in interface.arguments.values())
            and all(type(x) is torch.Tensor and x.layout == torch.strided for x in leaves)
            and all(x.dtype != torch.uint8 for x in (*leaves, *interface.results))
            and all(x.is_contiguous() and not x.is_neg() for x in leaves)
        ):
            return cls(variant, runner, leaves)
        return None

    def take(self, leaves: list[Any], numbers: list[Any]) -> list[Any] | Failure | None:
        """Return the leaves of the result, or `None` if the arguments need a closer look."""
        variant, runner = self.variant, self._runner
        read = list(map(leaves.__getitem__, self._read))
        if any(map(variant.written.overlap, read)):
            return None
        variant.set_numbers(numbers)
        made = list(map(torch.empty_like, self._likes))
        runner.reset()
        tensors = [*made, *read, *variant.step_numbers.values()]
        if (seeds := variant.seeds(1)) is not None:
            tensors.append(seeds.values)
        try:
            if failure := runner.step(self._places, tensors):
                return failure
        finally:
            to_completion(self._write_back, made, numbers)
            if seeds is not None and not runner.done:
                seeds.keep_only(0)
        results: list[Any] = made[len(self._parameters) :]
        for index in self._numbers:
            results[index] = results[index].item()
        return results

    def _write_back(self, made: list[torch.Tensor], numbers: list[Any]) -> None:
        if self._runner.done:
            torch.autograd.graph.increment_version(self.variant.interface.changed)
            deque(map(setattr, self._parameters, repeat("grad"), made), 0)
            for assignment in self.variant.interface.counters.assignments:
                assignment.apply(numbers)
