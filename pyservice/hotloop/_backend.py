"""What models know of back ends: where a model's arrays live, and what runs its programs.

A model keeps its state in arrays from `zeros` and `place`, and binds them to what `compile` gives.
It reads them by `np.asarray` or an index, and writes them by assigning to an index.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hotloop import _bridge
from hotloop._arrays import Array, aligned_zeros, is_tensor
from hotloop._bridge import Failure, Option, Port
from hotloop._errors import InputError
from hotloop._settings import check_backend

Stored: TypeAlias = Any
"""A NumPy array, or a `Resident` one on an XLA device."""


class Placement(NamedTuple):
    """The `backend` and `device` arguments of a model."""

    backend: str = "auto"
    device: str | None = None

    def unless(self, backend: str) -> Placement:
        """This placement, overridden by a model's own `backend` unless that is "auto"."""
        if backend == "auto":
            return self
        return Placement(backend, None if backend == "native" else self.device)


ANYWHERE = Placement()


class Call(Protocol):
    """A program with an array bound to each port. `NativeCall` and `XlaCall` implement it."""

    def __setitem__(self, name: str, array: Any) -> None: ...
    def unbind(self, *names: str) -> None: ...
    def run(self, steps: int = 1) -> Failure | None: ...
    @property
    def done(self) -> int: ...


class Program(Protocol):
    """A compiled step, with no state. `NativeProgram` and `XlaProgram` implement it."""

    ports: dict[str, Port]
    checks: list[str]

    def bind(self, arrays: Mapping[str, Any] | None = None) -> Call: ...


class Backend:
    """The native engine. Other back ends override what they do differently."""

    name = "native"
    on_host = True
    """Whether programs work on NumPy's memory itself."""
    build: Callable[..., _bridge.NativeProgram] = staticmethod(_bridge.compile_program)
    """Makes the program of a fused step, for `load`."""

    def __init__(
        self, device: str | None = "cpu", *, movable: bool = False, tf32: bool = False
    ) -> None:
        self.device, self._movable, self._tf32 = device, movable, tf32

    def compile(self, recipe: str, threads: int | None, **options: Option) -> Program:
        """The program that `julia/src/bridge` builds for `options`."""
        return _bridge.compile_program(recipe, threads, **options)

    def load(self, program: _bridge.NativeProgram) -> Program:
        """Make a program that Julia has already compiled, such as a fused step, run here."""
        return program

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
        return aligned_zeros(shape, dtype)

    def place(self, array: Array) -> Stored:
        """Take over a contiguous array that nothing else uses."""
        return array

    def holds(self, *values: object) -> bool:
        """Whether all of `values` are torch tensors that programs take as they are."""
        return False

    def following(self, **values: Any) -> Backend:
        """The back end for these arguments: this one, unless CUDA tensors call for their GPU."""
        backend = self
        for name, value in values.items():
            if is_tensor(value) and value.is_cuda and not backend.holds(value):
                if not backend._movable:
                    raise InputError(
                        f"{name} is on {value.device}, but the {backend.name} back end reads "
                        f"{'cpu' if backend.on_host else backend.device}. Move {name} there, or "
                        f"use backend='xla' with device='{value.device}'."
                    )
                backend = select("xla", value.device, tf32=self._tf32)
        return backend


class _Reactant(Backend):
    name = "reactant"

    def compile(self, recipe: str, threads: int | None, **options: Option) -> Program:
        return _bridge.compile_program(recipe, backend=self.name, device=self.device, **options)

    def load(self, program: _bridge.NativeProgram) -> Program:
        raise InputError("backend is 'reactant', which runs only Julia's models. Use 'xla'.")


NATIVE = Backend()


def on_host(arrays: Mapping[str, Stored]) -> dict[str, Array]:
    """The same arrays if they are NumPy's, and otherwise copies."""
    return {name: np.asarray(array) for name, array in arrays.items()}


def select(backend: object = "auto", device: object = None, *, tf32: bool = False) -> Backend:
    """The back end that a user's arguments name. A GPU that isn't there is a `SetupError`."""
    backend, device = check_backend(backend, device)
    if backend == "reactant":
        return _Reactant(device and device.partition(":")[0])
    if backend == "native" or (backend == "auto" and device in (None, "cpu")):
        return Backend(movable=backend == "auto" and device is None, tf32=tf32)
    from hotloop._xla.backend import Xla  # which imports this module

    return Xla(device or "cpu", movable=device is None, tf32=tf32)
