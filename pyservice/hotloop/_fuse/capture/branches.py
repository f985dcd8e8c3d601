"""Turns a step's tests of tensors into checks that its program makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from hotloop._fuse.capture.memory import Memory
from hotloop._fuse.capture.result import Branch
from hotloop._fuse.host.bytecode import asserted
from hotloop._fuse.host.tracer import PythonTracer
from hotloop._fuse.refusal import LoopError, RefusalError
from hotloop._fuse.source import caller, here, is_installed, stack

MAX_BRANCHES = 64
_CONSTRAINTS = "torch.distributions.constraints"


class Branches:
    """`outcomes` are those of the step's first tests, where a program has found them out."""

    def __init__(self, memory: Memory, tracer: PythonTracer, outcomes: Sequence[bool]) -> None:
        self._memory, self._graph, self._tracer = memory, memory.graph, tracer
        self._outcomes = outcomes
        self.taken: list[Branch] = []
        self.is_testing = False  # whether Python is asking a tensor for its truth

    def take(self, tensor: torch.Tensor) -> Any:
        """Go one way, and have the program check that the step does."""
        at, value = len(self.taken), tensor.item()
        if at == MAX_BRANCHES:
            raise LoopError(
                f"branches on tensors' values over {MAX_BRANCHES} times in one step",
                "Fuse the body of the loop, and keep the loop outside.",
            )
        outcome = self._outcomes[at] if at < len(self._outcomes) else bool(value)
        message = f"Branch {at + 1} is {'' if outcome else 'not '}taken ({self._graph.place})"
        flag = self._graph.cast(self._memory.read(tensor), torch.bool)
        self._graph.assume(flag if outcome else ~flag, message)
        self.taken.append(Branch(outcome, message, here()))
        # A package's sampler may test its own tensors, and can still become a host call.
        if self._outcomes or self._memory.is_work(tensor) or not is_installed(here().file):
            self._tracer.note_work()
        return type(value)(outcome)

    def on_read(self, tensor: torch.Tensor) -> Any:
        """Allow a branch on a tensor if its other side only raises, by adding a run-time check.

        Returns the value that the step is to see, or `None` if it isn't testing the tensor.
        """
        wanted, frame = asserted(caller())
        if wanted is None and frame.f_globals.get("__name__") == _CONSTRAINTS:
            # A matrix's check returns early once it has failed, and validation then raises.
            frame = next(x for x in stack(frame) if x.f_globals.get("__name__") != _CONSTRAINTS)
            if frame.f_globals.get("__name__") == "torch.distributions.distribution":
                wanted = True
        if wanted is None:
            return self.take(tensor) if self.is_testing else None
        flag = self._graph.cast(self._memory.read(tensor), torch.bool)
        what = "An assertion fails"
        if "distributions" in frame.f_code.co_filename and "self" in frame.f_locals:
            kind, parameter = type(frame.f_locals["self"]).__name__, frame.f_locals.get("param")
            what = f"A value is outside the support of {kind}"
            if parameter is not None:
                what = f"The {parameter} of {kind} is invalid"
        self._graph.check(flag if wanted else ~flag, f"{what} ({self._graph.place})")
        if bool(tensor.item()) != wanted:
            refusal = RefusalError("fails", f"{what}.", fails_eagerly=True)
            self._tracer.refusal = self._tracer.refusal or refusal
        return tensor.item()
