"""One XLA device: its buffers and executables. Only jaxlib is used, in 64 bits as well as 32."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import HotloopError
from hotloop._xla import clients

Buffer: TypeAlias = Any

_buffer_of = operator.attrgetter("buffer")
_opening = threading.Lock()


class Type(NamedTuple):
    """An array's type, with the attributes that jaxlib reads from one of JAX's."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    weak_type: bool = False


class Cell:
    """A mutable reference to a buffer. Donation replaces a state's buffer on every execution."""

    buffer: Buffer = None


class _Memory:
    """Exposes a CPU buffer's memory to NumPy, whose array keeps this, and so the buffer, alive."""

    def __init__(self, buffer: Buffer, kind: Type) -> None:
        self._buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "shape": kind.shape,
            "typestr": kind.dtype.str,
            "data": (buffer.unsafe_buffer_pointer(), False),
        }


class Device:
    """A PJRT client and one of its devices, "cpu" or "cuda:N". Any thread may use it."""

    def __init__(self, name: str) -> None:
        platform, _, index = name.partition(":")
        self.name, self.is_cuda, self._process = name, platform == "cuda", os.getpid()
        self.takes_tensors = self.is_cuda
        """Whether torch's tensors cross by DLPack. On the CPU, NumPy's view of one is quicker."""
        self.records_loops = self.is_cuda
        """Whether loops may be command buffers."""
        self.jax = clients.jaxlib("_jax")
        if self.is_cuda:
            self._client = clients.cuda_client(int(index))
            self.handle = self._client.device_from_local_hardware_id(int(index))
        else:
            self._client = clients.cpu_client()
            self.handle = self._client.local_devices()[0]
        whole = clients.jaxlib("xla_client").HloSharding.replicate()
        # JAX adds these to the class when it is imported, which it may never be.
        added = {"memory_kind": None, "_to_xla_hlo_sharding": lambda *_: whole}
        self._sharding = type("OneDevice", (self.jax.SingleDeviceSharding,), added)(self.handle)
        self._semantics = self.jax.HostBufferSemantics.ZERO_COPY

    def guard(self) -> None:
        """Raise in a forked child, which lacks XLA's threads and would wait for them for ever."""
        if os.getpid() != self._process:
            raise HotloopError(
                "This process was forked after XLA had started, so it can't use XLA. Use the "
                "'spawn' start method."
            )

    def failure(self, error: Exception) -> HotloopError:
        """Translate one of XLA's errors into the hotloop exception to raise."""
        if "RESOURCE_EXHAUSTED" in str(error):
            return HotloopError(
                f"There is not enough memory on {self.name}. Free some, or use a smaller model, "
                f"buffer or batch. XLA says: {error}"
            )
        return HotloopError(f"XLA failed on {self.name}: {error}")

    def put(self, array: Array, *, alias: bool = False) -> Buffer:
        """A buffer with these values. With `alias` it may share memory, and can't be donated."""
        self.guard()
        kind, where = Type(array.shape, array.dtype), [self.handle]
        try:
            return self.jax.batched_device_put(
                kind, self._sharding, [array], where, True, not alias, self._semantics, True
            )
        except self.jax.JaxRuntimeError as error:
            raise self.failure(error) from error

    def view(self, buffer: Buffer) -> Array:
        """Read a buffer to the host. From jaxlib 0.11 on, a CPU one can't be donated afterwards."""
        self.guard()
        try:
            array: Array = buffer._single_device_array_to_np_array_did_copy()[0]
        except self.jax.JaxRuntimeError as error:
            raise self.failure(error) from error
        return array

    def wait(self, buffer: Buffer) -> None:
        """Wait for the execution that writes a buffer, and raise its error if it has one."""
        try:
            buffer.block_until_ready()
        except self.jax.JaxRuntimeError as error:
            raise self.failure(error) from error

    def peek(self, buffer: Buffer, kind: Type) -> Array:
        """A NumPy array of the buffer's values, which is valid until the buffer is donated."""
        if self.is_cuda:
            return self.view(buffer)
        self.guard()
        self.wait(buffer)
        return np.asarray(_Memory(buffer, kind))

    def take(self, buffer: Buffer, kind: Type) -> Array:
        """A writable array from a finished buffer that nothing else uses."""
        array = self.peek(buffer, kind)
        return array.copy() if self.is_cuda else array

    def compile(
        self, module: str | bytes, results: Sequence[Type], *, recorded: bool = False
    ) -> Executable:
        """Compile StableHLO text or a portable artifact, whose results have these types.

        With `recorded`, a GPU is to run its loops as command buffers.
        """
        self.guard()
        options = clients.compile_options(self.handle.id, cuda=self.is_cuda, recorded=recorded)
        try:
            loaded = self._client.compile_and_load(module, [self.handle], options)
        except self.jax.JaxRuntimeError as error:
            raise self.failure(error) from error
        return Executable(self, loaded, [self._handler(kind) for kind in results])

    def _handler(self, kind: Type) -> Any:
        make = functools.partial(self.jax.array_result_handler, kind, self._sharding, True)
        try:
            return make(_skip_checks=True)
        except TypeError:  # from jaxlib 0.11 on, there are no checks that need JAX
            return make()


class Executable:
    """A module that is compiled and loaded on a device."""

    def __init__(self, device: Device, loaded: Any, handlers: list[Any]) -> None:
        self._device, self.loaded = device, loaded
        self._wrap = operator.methodcaller("consume_with_handlers", handlers)

    def run(self, arguments: Iterable[Cell], results: Iterable[Cell]) -> None:
        """Launch it on the buffers in `arguments`, and store the new buffers in `results`."""
        self._device.guard()
        # No bytecode runs between reading the cells and filling them, so neither does a signal
        # handler. Ctrl-C there would lose the state, whose old buffers have been donated.
        started = map(self.loaded.execute_sharded, map(list, [map(_buffer_of, arguments)]))
        buffers = itertools.chain.from_iterable(map(self._wrap, started))
        try:
            collections.deque(map(setattr, results, itertools.repeat("buffer"), buffers), 0)
        except self._device.jax.JaxRuntimeError as error:
            raise self._device.failure(error) from error

    def note_time(self, steps: int, seconds: float) -> None:
        """Learn how long the latest execution took. Only a `Loop` has a use for that."""


def cell_of(buffer: Buffer) -> Cell:
    cell = Cell()
    cell.buffer = buffer
    return cell


_open = functools.cache(Device)


def open_device(name: str) -> Device:
    """The process's one `Device` of that name."""
    with _opening:
        return _open(name)
