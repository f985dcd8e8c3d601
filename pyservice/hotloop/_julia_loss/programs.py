"""The programs that are compiled from one Julia function, and running them on NumPy arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hotloop import _bridge, _toolchain
from hotloop._arrays import Array
from hotloop._errors import HotloopError, InputError

MOST_PROGRAMS = 64
WEIGHTS = "the gradient of the result"

Error = TypeVar("Error", bound=HotloopError)

_serials = itertools.count()


def fault(error: Error, argument: str | None = None, reason: str | None = "") -> Error:
    """Give an error the name of the argument at fault, and a reason that is safe to pass on.

    A reason names no file and quotes no source. By default it is the whole message.
    """
    vars(error).update(argument=argument, reason=str(error) if reason == "" else reason)
    return error


class Spec(NamedTuple):
    """What a program is compiled for, of one argument."""

    dtype: str
    shape: tuple[int, ...]
    value: int | None = None
    """A Python integer's value, which is compiled in only if the function needs it, as a size."""


class Program:
    """A function's value, and its gradients if any are wanted, for one kind of arguments."""

    def __init__(self, reply: dict[str, Any]) -> None:
        self.native, self.serial = _bridge.NativeProgram(reply), next(_serials)
        ports = self.native.ports.items()
        self._inputs = [name for name, port in ports if port.role == "hyper"]
        self.outputs = {name: port for name, port in ports if port.role != "hyper"}
        self._culprits: list[str] = reply["culprits"]
        self.messages = [
            f"In {name}, {text}. Julia's ids count from 1" if name else text
            for text, name in zip(self.native.checks, self._culprits, strict=True)
        ]
        self.native.checks = [str(number) for number in range(len(self.messages))]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        results = {name: np.empty(port.shape, port.dtype) for name, port in self.outputs.items()}
        bound = dict(zip(self._inputs, arrays, strict=True)) | results
        if (failure := self.native.bind(bound).run()) is not None:
            number = int(failure.message)
            error = InputError(f"{self.messages[number]}.")
            raise fault(error, self._culprits[number] or None)
        return list(results.values())


def _request(action: str, **fields: object) -> dict[str, Any]:
    reply = _bridge.request(action, fields)
    if "refusal" in reply:
        raise fault(InputError(reply["refusal"]), reason=reply.get("reason"))
    return reply


def _hex(text: str) -> str:
    return text.encode(errors="surrogateescape").hex()


class Programs:
    """Loads a function from its source, and compiles it when new arguments come."""

    def __init__(self, source: str, file: str, name: str) -> None:
        reply = _request("define_loss", source=_hex(source), file=_hex(file), name=_hex(name))
        self._number: int = reply["loss"]
        self.arguments: tuple[str, ...] = tuple(reply["arguments"])
        self._counts: list[int] = reply["counts"]  # of each method's arguments
        self._fewest_of_any_number: int | None = reply.get("variadic")
        self._needs_values = False
        self._compiled = functools.lru_cache(MOST_PROGRAMS)(self._compile)

    def takes(self, count: int) -> bool:
        """Whether the function has a method for this many arguments."""
        fewest = self._fewest_of_any_number
        return count > 0 and (count in self._counts or (fewest is not None and count >= fewest))

    def name_of(self, position: int) -> str:
        names = self.arguments
        return names[position] if position < len(names) else f"arg{position + 1}"

    def get(self, specs: Sequence[Spec], wrt: tuple[int, ...]) -> Program:
        """With a `wrt`, the last of `specs` is that of the weights of the result's elements."""
        has_values = any(spec.value is not None for spec in specs)
        if not (has_values and self._needs_values):
            try:
                return self._compiled(tuple(Spec(x.dtype, x.shape) for x in specs), wrt)
            except InputError:
                if not has_values:
                    raise
        program = self._compiled(tuple(specs), wrt)
        self._needs_values = True
        return program

    def _compile(self, specs: tuple[Spec, ...], wrt: tuple[int, ...]) -> Program:
        names = [self.name_of(i) for i in range(len(specs) - bool(wrt))] + [WEIGHTS] * bool(wrt)
        if wrt:
            _toolchain.find_enzyme()
        reply = _request(
            "compile_loss",
            loss=self._number,
            names=[_hex(name) for name in names],
            dtypes=[spec.dtype for spec in specs],
            shapes=[spec.shape for spec in specs],
            fixed=[(i, spec.value) for i, spec in enumerate(specs) if spec.value is not None],
            wrt=wrt,
        )
        return Program(reply)
