"""Running a program on a caller's torch tensors, which hold its state between calls."""

from __future__ import annotations

import math
import time

from hotloop._arrays import torch_dtype
from hotloop._bridge import Failure
from hotloop._errors import HotloopError
from hotloop._lock import to_completion
from hotloop._xla import packing
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Buffer, Executable
from hotloop._xla.wiring import Inputs, Results, Tensors

# Single steps use the loop at first, since a run begins with some. One that goes on being called
# singly gets an executable with no loop.
_SINGLES_IN_THE_LOOP = 3


class _Form:
    """An executable, with its arguments and results wired to tensors like `given`."""

    def __init__(
        self, program: CompiledProgram, looped: bool, fixed: Tensors, given: Tensors
    ) -> None:
        self.inputs = inputs = Inputs(program, looped, fixed, given)
        self.results = results = Results(program, looped, fixed, given)
        # A large state is copied once, and then updated in place by all of a run's executions.
        states = (x for x in results.apart if program.source.ports[x].role == "state")
        carried = {name: results.apart[name] for name in states if looped}
        self.layout = layout = packing.Layout(
            looped, inputs.layout, results.layout, tuple(results.apart), tuple(carried)
        )
        kinds = packing.result_types(program, layout)
        self.executable = program.compile(
            layout, lambda: packing.module(program, layout), kinds, looped=looped
        )
        self.arguments = [*inputs.packs, *(inputs.cells | carried).values(), *results.packs]
        self._copier: Executable | None = None
        if carried:
            self._copier = program.copier(tuple(program.types[name] for name in carried))
        self.collected: Buffer = results.packs[0].buffer  # the status that was last dealt with

    def send(self, given: Tensors, start: int, count: int) -> None:
        carried = self.layout.carried
        self.inputs.send(given, start, count, carried)
        if self._copier is not None and not start:
            sources, targets = self.inputs.cells, self.results.apart
            self._copier.run([sources[x] for x in carried], [targets[x] for x in carried])


class TensorCall:
    """A program with some ports bound to `fixed` tensors, whose addresses must stay valid.

    Whoever changes those between calls, and however, the next call reads their new values. One
    thread at a time.
    """

    def __init__(self, program: CompiledProgram, fixed: Tensors) -> None:
        self._program, self._fixed = program, fixed
        self._forms: dict[bool, _Form] = {}
        self._singles = self._start = self._failed = 0
        self.done = 0
        """The steps that the latest run finished, even if it was interrupted."""
        self.complete = False
        """Whether the last of those put out the final outputs."""

    def reset(self) -> None:
        self.done, self.complete = 0, False

    def run(self, steps: int, tensors: Tensors) -> Failure | None:
        """`tensors` must hold every port that isn't fixed, and be like those of the first call."""
        self.done, self.complete, self._failed = 0, False, 0
        self._singles += steps == 1
        looped = steps > 1 or self._singles <= _SINGLES_IN_THE_LOOP
        form, program = self._forms.get(looped) or self._wire(looped, steps, tensors), self._program
        try:
            while self.done < steps and not self._failed:
                self._start, count = self.done, program.next_steps(steps - self.done)
                form.send(tensors, self._start, count)
                began = time.perf_counter()
                form.executable.run(form.arguments, form.results.cells)
                self._collect(form, tensors)
                if looped and not self._failed:
                    program.adapt_chunk(count, seconds := time.perf_counter() - began)
                    form.executable.note_time(count, seconds)
        except HotloopError:
            del self._forms[looped]  # its donated buffers may be gone
            raise
        finally:
            to_completion(self._finish, form, tensors)
        failed = self._failed
        return Failure(self.done, program.source.checks[failed - 1]) if failed else None

    def _wire(self, looped: bool, steps: int, tensors: Tensors) -> _Form:
        # Addresses are trusted from here on.
        for name, port in self._program.source.ports.items():
            tensor = tensors.get(name, self._fixed.get(name))
            size = math.prod(port.shape) * (steps if port.is_per_step else 1)
            if tensor is None or (tensor.numel(), tensor.dtype) != (size, torch_dtype(port.dtype)):
                raise HotloopError(f"The port {name} is wrongly bound. This is a fault in hotloop.")
        fixed = {name: x for name, x in self._fixed.items() if name not in tensors}
        self._forms[looped] = form = _Form(self._program, looped, fixed, tensors)
        return form

    def _collect(self, form: _Form, tensors: Tensors) -> None:
        """Wait for the latest execution, and copy out its results. It is safe to repeat."""
        if (status := form.results.packs[0].buffer) is not form.collected:
            done, self._failed = form.results.status()
            if done:
                form.results.deliver(tensors, self._start, done)
            # The last step of each execution puts out the final outputs.
            self.done, self.complete = self._start + done, not self._failed
            form.collected = status

    def _finish(self, form: _Form, tensors: Tensors) -> None:
        self._collect(form, tensors)
        if self.done:
            form.results.finish(tensors)
        form.results.release()
        form.inputs.release()
