"""Running a program on XLA, with the interface of the native engine's calls."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hotloop._arrays import aligned_empty, empty_like, is_tensor, torch_dtype
from hotloop._bridge import Failure
from hotloop._errors import HotloopError
from hotloop._lock import to_completion
from hotloop._xla import tensors
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Buffer, Cell, cell_of
from hotloop._xla.resident import Resident

# A setting up to this many bytes is sent again only when it has changed.
_SMALL = 256


class XlaProgram:
    """A compiled program as one model uses it. `lock` guards that model's arrays on the device."""

    def __init__(self, compiled: CompiledProgram, lock: AbstractContextManager[object]) -> None:
        self.compiled, self.lock = compiled, lock
        self.ports, self.checks = compiled.source.ports, compiled.source.checks

    def bind(self, arrays: Mapping[str, Any] | None = None) -> XlaCall:
        """A call with these ports bound. Names that the program lacks are ignored."""
        call = XlaCall(self)
        for name, array in (arrays or {}).items():
            if name in self.ports:
                call[name] = array
        return call


class XlaCall:
    """A program with an array bound to each port, by `call[name] = array`. One thread at a time.

    A `Resident` is used in place. A NumPy array or a torch tensor, with any strides, is
    external: XLA aliases its memory where it only reads, and a state is copied in and back once in
    each run. A `final` port may stay unbound, for `take`.
    """

    def __init__(self, program: XlaProgram) -> None:
        self.program, self._compiled = program, program.compiled
        self._device = program.compiled.device
        self._cells = {name: Cell() for name in program.ports}
        self._unbound = {name for name, port in program.ports.items() if port.role != "final"}
        self._external: dict[str, dict[str, Any]] = {
            role: {} for role in ("state", "data", "hyper", "output", "final")
        }
        self._sent: dict[str, bytes] = {}
        self._status, self._count = Cell(), Cell()
        self._start = self._done = self._failed = self._counted = 0

    def __setitem__(self, name: str, array: Any) -> None:
        port = self.program.ports[name]
        if isinstance(array, Resident):
            fits = array.device is self._device and port.role in ("state", "hyper")
        elif is_tensor(array):
            array = array.detach()
            if array.is_cpu and (self._device.is_cuda or not self._device.takes_tensors):
                array = array.resolve_neg().numpy()
            fits = not is_tensor(array) or str(array.device) == self._device.name
        else:
            fits = array.flags.writeable or port.role in ("data", "hyper")
        shape = tuple(array.shape[1:] if port.is_per_step else array.shape)
        alike = array.dtype == (torch_dtype(port.dtype) if is_tensor(array) else port.dtype)
        if not (fits and alike and shape == port.shape):
            raise HotloopError(
                f"{name} needs a {port.role} array of {port.dtype} and shape {port.shape} for "
                f"{self._device.name}, not {array.dtype} and {tuple(array.shape)}. This is a fault "
                "in hotloop."
            )
        self.unbind(name)
        if isinstance(array, Resident):
            self._cells[name] = array
        else:
            self._external[port.role][name] = array
        self._unbound.discard(name)

    def unbind(self, *names: str) -> None:
        """Let go of arrays, such as a caller's, that should not be kept alive."""
        for name in names:
            if (port := self.program.ports.get(name)) is not None:
                if port.role != "final":
                    self._unbound.add(name)
                self._external[port.role].pop(name, None)
                if isinstance(self._cells[name], Resident):
                    self._sent.pop(name, None)
                    self._cells[name] = Cell()

    @property
    def done(self) -> int:
        """The steps that the latest run finished, even if it was interrupted."""
        return self._done

    def take(self, name: str, *, tensor: bool = False) -> Any:
        """The latest run's value of an unbound `final` port, as an array or a tensor to keep."""
        cell = self._cells[name]
        buffer, cell.buffer = cell.buffer, None
        if tensor:
            return tensors.take(self._device, buffer)
        return self._device.take(buffer, self._compiled.types[name])

    def run(self, steps: int = 1) -> Failure | None:
        """Run `steps` steps. XLA returns about every 50 ms, so Ctrl-C arrives between two."""
        external, compiled, cells = self._external, self._compiled, self._cells
        per_step = [*external["data"].values(), *external["output"].values()]
        room = min(map(len, per_step), default=math.inf)
        if self._unbound or steps > room:
            raise HotloopError(
                f"A run of {steps} steps has room for {room}, and lacks {sorted(self._unbound)}. "
                "This is a fault in hotloop."
            )
        self._status.buffer, self._done, self._failed = None, 0, 0
        if not steps:
            return None
        looped = steps > 1 or bool(per_step)
        executable = compiled.executable("loop" if looped else "once")
        arguments = [*map(cells.__getitem__, compiled.inputs), *[self._count] * looped]
        results = [*map(cells.__getitem__, compiled.results), self._status]
        self._send_settings()
        aliases = self._send_state()
        try:
            while self._done < steps and not self._failed:
                self._start, count = self._done, compiled.next_steps(steps - self._done)
                if looped:
                    self._send_steps(count)
                began = time.perf_counter()
                with self.program.lock:
                    executable.run(arguments, results)
                self._collect()
                if looped and not self._failed:
                    compiled.adapt_chunk(count, seconds := time.perf_counter() - began)
                    executable.note_time(count, seconds)
        finally:
            to_completion(self._finish, steps)
            del aliases
            self._device.jax.collect_garbage()  # jaxlib releases aliased arrays only then
        return Failure(self._done, self.program.checks[self._failed - 1]) if self._failed else None

    def _alias(self, array: Any) -> Buffer:
        if isinstance(array, np.ndarray):
            return self._device.put(array, alias=True)
        return tensors.alias(self._device, array)

    def _send_settings(self) -> None:
        for name, array in self._external["hyper"].items():
            if not isinstance(array, np.ndarray) or array.nbytes > _SMALL:
                self._sent.pop(name, None)
                self._cells[name].buffer = self._alias(array)
            elif (content := array.tobytes()) != self._sent.get(name):
                self._sent.pop(name, None)
                self._cells[name].buffer = self._device.put(array)
                self._sent[name] = content

    def _send_state(self) -> list[Cell]:
        """Copy the external states to the device, since only XLA's own buffers can be donated.

        Returns the aliases that the copies read, which must live until the run has finished.
        """
        names, aliases = [], []
        for name, array in self._external["state"].items():
            if isinstance(array, np.ndarray):
                self._cells[name].buffer = self._device.put(array)
            else:
                names.append(name)
                aliases.append(cell_of(tensors.alias(self._device, array)))
        if names:
            copier = self._compiled.copier(tuple(self._compiled.types[name] for name in names))
            copier.run(aliases, [self._cells[name] for name in names])
        return aliases

    def _send_steps(self, count: int) -> None:
        """Bind the data of the next `count` steps, padded to the loop's capacity, and `count`."""
        start, capacity = self._start, self._compiled.source.capacity
        for name, array in self._external["data"].items():
            rows = array[start : start + capacity]
            if len(rows) < capacity:  # the loop never reads the rest
                shape = (capacity, *rows.shape[1:])
                full = (
                    empty_like(rows, shape) if is_tensor(rows) else aligned_empty(shape, rows.dtype)
                )
                full[:count] = rows[:count]
                rows = full
            self._cells[name].buffer = self._alias(rows)
        if count != self._counted:
            self._counted = 0
            self._count.buffer = self._device.put(np.array(count, np.int32))
            self._counted = count

    def _collect(self) -> None:
        """Wait for the latest execution, and copy out its outputs. It is safe to repeat."""
        if self._status.buffer is not None:
            done, self._failed = self._device.view(self._status.buffer).tolist()
            rows = slice(self._start, self._start + done)
            self._copy_out({name: x[rows] for name, x in self._external["output"].items()}, done)
            self._done, self._status.buffer = rows.stop, None

    def _copy_out(self, targets: Mapping[str, Any], rows: int | None = None) -> None:
        viewed = False
        for name, target in targets.items():
            if (buffer := self._cells[name].buffer) is not None:
                on_host = isinstance(target, np.ndarray)
                whole = self._device.view(buffer) if on_host else tensors.view(self._device, buffer)
                target[...] = whole if rows is None else whole[:rows]
                viewed |= not on_host
        if viewed:
            tensors.synchronize(self._device)

    def _finish(self, steps: int) -> None:
        """Copy the external states back, and release their buffers. It is safe to repeat."""
        self._collect()
        external = self._external
        if self._done:
            self._copy_out(external["state"] | (external["final"] if self._done == steps else {}))
        for named in external.values():
            for name in named:
                if name not in self._sent:
                    self._cells[name].buffer = None
