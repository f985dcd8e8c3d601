"""A program as XLA takes it, and its executables on a device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotloop import _bridge
from hotloop._bridge import Port
from hotloop._xla import loops, modules
from hotloop._xla.device import Device, Executable, Type

# The target length of one execution, as on the native engine. Ctrl-C is seen between two.
_SLICE_SECONDS = 0.05

STATUS = Type((2,), np.dtype(np.int32))
"""An execution's last result: the steps done, and the number of the check that failed, or 0."""


class ProgramSource(NamedTuple):
    """All that is needed to compile a program, whether it came from Julia or from a file."""

    ports: dict[str, Port]
    checks: list[str]
    capacity: int
    """The most steps in one execution."""
    forms: Mapping[str, str | bytes]
    """The "loop" module, and "once" too if the program has no per-step ports."""


def source_of(
    program: _bridge.NativeProgram, *, tf32: bool = False, cpu: bool = False
) -> ProgramSource:
    capacity, forms = program.stablehlo(tf32=tf32, cpu=cpu)
    return ProgramSource(program.ports, program.checks, capacity, forms)


class CompiledProgram:
    """A program's executables on one device. Any number of models and threads can share them."""

    def __init__(self, source: ProgramSource, device: Device) -> None:
        self.source, self.device, ports = source, device, source.ports
        self.inputs = [name for name, x in ports.items() if x.role in ("state", "data", "hyper")]
        self.results = [name for name, x in ports.items() if x.role in ("state", "output", "final")]
        self.types = {
            name: Type((source.capacity, *x.shape) if x.is_per_step else x.shape, x.dtype)
            for name, x in ports.items()
        }
        self._result_types = [*map(self.types.__getitem__, self.results), STATUS]
        self.chunk_steps = 1
        """How many steps to run in one execution."""
        self._executables: dict[object, Executable] = {}
        self._compiling = threading.Lock()

    def executable(self, form: str) -> Executable:
        """The executable of the "loop" or "once" module, compiled when it is first needed."""
        module, results = self.source.forms[form], self._result_types
        return self.compile(form, lambda: module, results, looped=form == "loop")

    def copier(self, kinds: tuple[Type, ...]) -> Executable:
        """An executable that copies arrays of these types into buffers that XLA owns."""
        return self.compile(kinds, lambda: modules.copies(kinds), kinds)

    def compile(
        self,
        key: Hashable,
        module: Callable[[], str | bytes],
        results: Sequence[Type],
        *,
        looped: bool = False,
    ) -> Executable:
        """The executable that `key` stands for. `module` is called if there is none yet."""
        key = key, loops.setting() if looped else None
        if key not in self._executables:
            with self._compiling:
                if key not in self._executables:
                    make = loops.compile_loop if looped else Device.compile
                    self._executables[key] = make(self.device, module(), results)
        return self._executables[key]

    def next_steps(self, left: int) -> int:
        """How many of `left` steps the next execution should take."""
        # The short execution goes first, where its data needs no padding.
        return min((left - 1) % self.source.capacity + 1, self.chunk_steps)

    def adapt_chunk(self, steps: int, seconds: float) -> None:
        """Size later executions to last about 50 ms, given that `steps` steps took `seconds`."""
        fitting = int(_SLICE_SECONDS * steps / max(seconds, 1e-9))
        self.chunk_steps = max(1, min(self.source.capacity, fitting))


_compiled: weakref.WeakKeyDictionary[_bridge.NativeProgram, dict[tuple[str, bool], CompiledProgram]]
_compiled = weakref.WeakKeyDictionary()


def compiled_for(program: _bridge.NativeProgram, device: Device, tf32: bool) -> CompiledProgram:
    """The program's executables for `device`, which are cached for as long as `program` lives."""
    known, key = _compiled.setdefault(program, {}), (device.name, tf32)
    if key not in known:
        source = source_of(program, tf32=tf32, cpu=not device.is_cuda)
        known.setdefault(key, CompiledProgram(source, device))
    return known[key]
