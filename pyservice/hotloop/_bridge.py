"""Programs compiled by the Julia package, and calls that run them on NumPy memory.

This is Python's side of `julia/src/bridge`. Compiling is a request in TOML. Running passes one
array of integers (the program's handle, the steps, and each port's address), and copies nothing.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import json
import math
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hotloop import _host, _toolchain
from hotloop._arrays import Array, address_of
from hotloop._errors import HotloopError, InputError, SetupError
from hotloop._toml import tomllib

Option = bool | int | float | str | tuple[int, ...] | None

# Positions in the array that `run` takes. The ports' addresses come last.
_HANDLE, _TOTAL, _DONE, _FAILED, _FIRST_PORT = range(5)
_DEVICE_FAULT = 2  # The status that `run` returns when Reactant fails.
_WITHOUT_GRADIENTS = ("graph", "sac_act")  # the recipes that need no Enzyme

# Programs that nothing refers to. Julia is told with the next request, since a finalizer may run
# where calling it is unsafe: at exit, or after a fork.
_dropped: list[int] = []


class Port(NamedTuple):
    """One array of a program. `data` and `output` arrays have a leading axis of steps besides."""

    role: Literal["state", "data", "hyper", "output", "final"]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def is_per_step(self) -> bool:
        """Whether its array has a leading axis of steps."""
        return self.role in ("data", "output")


class Failure(NamedTuple):
    """A check that stopped a run. Steps before `step` (from 0) stand; that one stored nothing."""

    step: int
    message: str


class LoopModules(NamedTuple):
    """A program as StableHLO modules, whose signature `julia/src/xla/XLA.jl` describes."""

    capacity: int
    """The most steps in one execution."""
    forms: dict[str, str]
    """The "loop" module, and the single step "once" if the program has no per-step ports."""

    @classmethod
    def from_reply(cls, reply: Mapping[str, Any]) -> LoopModules:
        forms = {form: main + reply["step"] for form, main in reply["mains"].items()}
        return cls(reply["capacity"], forms)


class _Library:
    """The C functions. ctypes releases the GIL for each call."""

    def __init__(self) -> None:
        host = _host.start()
        pointer, functions = ctypes.c_void_p, host.functions
        self.guard, self._note_request = host.guard, host.note_request
        self.run = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(functions["run"])
        self._request = ctypes.CFUNCTYPE(pointer, ctypes.c_char_p)(functions["request"])
        self._request_with_gil = ctypes.PYFUNCTYPE(pointer, ctypes.c_char_p)(functions["request"])
        self._loading = threading.Lock()
        self._release = ctypes.CFUNCTYPE(None, pointer)(functions["release"])

    def request(self, action: str, fields: Mapping[str, object]) -> dict[str, Any]:
        self.guard()
        # Each handle is sent once: its address may soon be another program's.
        forget = [handle for handle in _dropped[:] if _claim(handle)]
        fields = {"action": action, "forget": forget, **fields}
        # These JSON values are TOML too.
        lines = [f"{key} = {json.dumps(x)}" for key, x in fields.items() if x is not None]
        # Reactant.jl imports Python modules as it loads, through PythonCall.jl.
        send = self._request_with_gil if action == "load_reactant" else self._request
        start = time.thread_time()
        reply = send("\n".join(lines).encode())
        self._note_request(time.thread_time() - start)
        if not reply:
            raise HotloopError("Julia ran out of memory while compiling.")
        try:
            answer = tomllib.loads(ctypes.string_at(reply).decode(errors="replace"))
        finally:
            self._release(reply)
        if "error" in answer:
            raise HotloopError(answer["error"])
        return answer

    def load_reactant(self) -> None:
        # A second thread would wait inside Julia with the GIL, which the first needs to finish.
        with self._loading:
            self.request("load_reactant", {})


def _claim(handle: int) -> bool:
    """Take a handle off the dropped list. Of several threads, only one gets `True`."""
    try:
        _dropped.remove(handle)
    except ValueError:
        return False
    return True


_library = functools.cache(_Library)


def request(action: str, fields: Mapping[str, object]) -> dict[str, Any]:
    """Julia's reply to one of the actions of `julia/src/bridge/interface.jl`."""
    return _library().request(action, fields)


def info() -> dict[str, str | int]:
    """Julia's version, the engine's vector width in float32s, and its number of threads."""
    return _library().request("info", {})


def operations() -> list[str]:
    """The names in the table of operations."""
    return list(_library().request("operations", {})["names"])


def cores() -> int:
    """The cores that the process's affinity and its container's quota allow."""
    return int(_library().request("cores", {})["cores"])


class NativeProgram:
    """A step that Julia has compiled. It has no state, so any models and threads can share it."""

    _original: NativeProgram

    def __init__(self, reply: Mapping[str, Any]) -> None:
        self.handle: int = reply["handle"]
        self.checks: list[str] = reply["checks"]
        self.ports = {
            port["name"]: Port(port["role"], np.dtype(port["dtype"]), tuple(port["shape"]))
            for port in reply["ports"]
        }
        self.words = {name: _FIRST_PORT + index for index, name in enumerate(self.ports)}
        weakref.finalize(self, _dropped.append, self.handle)

    def renamed(self, names: Sequence[str], messages: Sequence[str]) -> NativeProgram:
        """The same program, with other names for its ports and messages for its checks."""
        twin = copy.copy(self)
        twin._original = self  # Julia lets go of the program when that one is collected.
        twin.checks = list(messages)
        twin.ports = dict(zip(names, self.ports.values(), strict=True))
        twin.words = dict(zip(names, self.words.values(), strict=True))
        return twin

    def bind(self, arrays: Mapping[str, Array] | None = None) -> NativeCall:
        """A call with these ports bound. Names that the program lacks are ignored."""
        call = NativeCall(self)
        for name, array in (arrays or {}).items():
            if name in self.ports:
                call[name] = array
        return call

    def stablehlo(self, *, tf32: bool, cpu: bool) -> LoopModules:
        """Print the program for XLA. `tf32` lets products round to TF32; `cpu` tunes for a CPU."""
        fields = {"handle": self.handle, "tf32": tf32, "cpu": cpu}
        return LoopModules.from_reply(_library().request("stablehlo", fields))


@functools.lru_cache(maxsize=128)
def compile_program(
    recipe: str,
    threads: int | None = None,
    backend: str = "native",
    device: str | None = None,
    **options: Option,
) -> NativeProgram:
    """The program that `julia/src/bridge` builds for `options`. `None` leaves an option out."""
    if backend == "native" and recipe not in _WITHOUT_GRADIENTS:
        _toolchain.find_enzyme()
    fields = {f"options.{name}": value for name, value in options.items()}
    fields |= {"recipe": recipe, "threads": threads, **_backend_fields(backend, device)}
    _host.start(for_fuse=recipe == "graph")
    return NativeProgram(_library().request("compile", fields))


def _backend_fields(backend: str, device: str | None) -> dict[str, Option]:
    """Check `backend` and `device`, load Reactant.jl if it is needed, and return their fields."""
    if backend not in ("native", "reactant"):
        raise InputError(f"backend is {backend!r}, but Julia runs only 'native' and 'reactant'.")
    devices = ("cpu",) if backend == "native" else ("cpu", "cuda")
    if device is not None and device not in devices:
        choices = " or ".join(map(repr, devices))
        raise InputError(f"device is {device!r}, but backend={backend!r} takes {choices}.")
    if backend == "reactant":
        if (host := _host.start()).name != "juliacall":
            raise SetupError(
                "backend='reactant' needs juliacall, but this process runs Julia through libjulia "
                f"({host.reason}). Add Reactant.jl and PythonCall.jl to a Julia environment, name "
                "it in PYTHON_JULIACALL_PROJECT, and set HOTLOOP_HOST=juliacall."
            )
        _library().load_reactant()
    return {"backend": backend, "device": device}


class RawCall:
    """A program with an address for each port, which the engine trusts. One thread at a time."""

    DONE = _DONE

    def __init__(self, program: NativeProgram) -> None:
        self.program = program
        self._library = _library()
        self._words = (ctypes.c_int64 * (_FIRST_PORT + len(program.ports)))(program.handle)
        self.words = memoryview(self._words).cast("B").cast("q")  # which is quicker to index
        self._pointer = ctypes.c_void_p(self.address)

    @property
    def address(self) -> int:
        """The address of what `run` takes, for Julia code that runs the program itself."""
        return ctypes.addressof(self._words)

    @property
    def done(self) -> int:
        """The steps that the latest run finished, even if it was interrupted."""
        return int(self._words[_DONE])

    def _begin(self) -> None:
        self._words[_DONE] = self._words[_FAILED] = 0

    def twin(self) -> RawCall:
        """Another call, which starts with the same addresses."""
        twin = RawCall(self.program)
        twin.words[:] = self.words
        return twin

    def once(self) -> Failure | None:
        """Take one step, with the addresses that `words` has now."""
        words, library = self.words, self._library
        words[_DONE] = words[_FAILED] = 0
        words[_TOTAL] = 1
        library.guard()
        if status := library.run(self._pointer):
            raise self._error(status)
        return None if words[_DONE] else self._run_to(1)

    def _error(self, status: int) -> HotloopError:
        if status == _DEVICE_FAULT:
            fault = self._library.request("fault", {"handle": self.program.handle})["text"]
            return HotloopError(f"Reactant failed to run the program: {fault}")
        return HotloopError("There is not enough memory to run the program.")

    def _run_to(self, steps: int) -> Failure | None:
        """Go on until `steps` are done. Julia returns every 50 ms, so that Ctrl-C can arrive."""
        words, library = self._words, self._library
        words[_TOTAL] = steps
        while words[_DONE] < steps and not words[_FAILED]:
            library.guard()
            if status := library.run(words):
                raise self._error(status)
        failed = words[_FAILED]
        return Failure(words[_DONE], self.program.checks[failed - 1]) if failed else None


class NativeCall(RawCall):
    """A program with an array bound to each port, by `call[name] = array`. One thread at a time."""

    def __init__(self, program: NativeProgram) -> None:
        super().__init__(program)
        self._arrays: dict[str, Array] = {}
        self._steps: dict[str, int] = {}
        self._room = math.inf

    def __setitem__(self, name: str, array: Array) -> None:
        # The engine trusts these addresses, so nothing but these checks keeps it within bounds.
        role, dtype, shape = self.program.ports[name]
        per_step = role == "data" or role == "output"
        flags = array.flags
        if (
            array.dtype != dtype
            or (array.shape[1:] if per_step else array.shape) != shape
            or not flags.c_contiguous
            or not (flags.writeable or role == "hyper" or role == "data")
        ):
            raise HotloopError(
                f"{name} needs a contiguous {role} array of {dtype} and shape {shape}, "
                f"not {array.dtype} and {array.shape}. This is a fault in hotloop."
            )
        # Unbound until all is set, so that an interrupt can't leave a stale address in use.
        self._arrays.pop(name, None)
        self._words[self.program.words[name]] = address_of(array)
        if per_step:
            self._steps[name] = len(array)
            self._room = min(self._steps.values())
        self._arrays[name] = array

    def unbind(self, *names: str) -> None:
        """Let go of arrays, such as a caller's, that should not be kept alive."""
        for name in names:
            self._arrays.pop(name, None)

    def arrays(self) -> dict[str, Array]:
        """What is bound, by port."""
        return dict(self._arrays)

    def _require_room(self, steps: int) -> None:
        if len(self._arrays) != len(self.program.ports) or steps > self._room:
            unbound = [name for name in self.program.ports if name not in self._arrays]
            raise HotloopError(
                f"A run of {steps} steps has room for {self._room}, and lacks {unbound}. "
                "This is a fault in hotloop."
            )

    def profile(self, steps: int) -> dict[str, Any]:
        """Run up to `steps` steps, for a second at most, and time each call of a kernel."""
        self._require_room(steps)
        addresses = self.address + _FIRST_PORT * ctypes.sizeof(ctypes.c_int64)
        fields = {"handle": self.program.handle, "addresses": addresses, "steps": steps}
        return self._library.request("profile", fields)

    def run(self, steps: int = 1) -> Failure | None:
        """Run `steps` steps. Ctrl-C arrives between two of them."""
        self._require_room(steps)
        self._begin()
        return self._run_to(steps)
