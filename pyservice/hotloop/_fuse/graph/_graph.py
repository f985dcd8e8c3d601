"""A step under construction: its values, ports, checks and random draws."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from hotloop._arrays import Array
from hotloop._bridge import NativeProgram, compile_program
from hotloop._errors import HotloopError

from . import _optimisers, ops
from ._attributes import InputName, Number
from ._encode import Build, Encoded, Port, Structure, compiled, encode, reachable
from ._sparse import Sparse
from ._value import DTYPES, Results, Shape, Unsupported, Value, require_dtype

MAX_NODES = 200_000

_VIEWS = frozenset({"reshape", "broadcast", "permute", "slice", "gather"})


class Graph:
    """Collects one step. Graphs of equal structure share one compiled program."""

    def __init__(self) -> None:
        self.place = ""
        """Where the operation being added was written, for the messages of its checks."""
        self.draws = 0
        self.packed: dict[
            Value, Value
        ] = {}  # for bytes that were unpacked, the words that hold them
        self._nodes: dict[tuple[Any, ...], Value] = {}
        self._ports: dict[str, Port] = {}
        self._checks: dict[Value, str] = {}
        self._on_path: Value | None = None
        self._numbers: list[Array] = []
        self._settings: dict[tuple[str, float], Value] = {}
        self._fixed: dict[tuple[torch.dtype, bytes], Value] = {}
        self._is_fixing = False
        self._bounds: dict[Value, int] = {}
        self._encoded: Encoded | None = None

    def node(
        self,
        op: str,
        args: tuple[Value, ...],
        shape: Shape,
        dtype: torch.dtype,
        attrs: tuple[Any, ...] = (),
    ) -> Value:
        """Find or add an operation of `julia/src/operations`. Julia checks it when it compiles.

        `attrs` are integers and argument names, or one of the classes of `_attributes`.
        """
        if 0 in shape:
            op, args, attrs = "empty", (), ()
        return self.intern(Value, op, args, shape, dtype, attrs)

    def results(
        self,
        op: str,
        args: tuple[Value, ...],
        like: Sequence[Value],
        attrs: tuple[Any, ...] = (),
    ) -> list[Value]:
        """Add an operation with several results, which have the shapes and dtypes of `like`."""
        node = self.intern(Results, op, args, (), like[0].dtype, attrs)
        return [self.node("result", (node,), x.shape, x.dtype, (i,)) for i, x in enumerate(like, 1)]

    def intern(
        self,
        kind: type[Value],
        op: str,
        args: tuple[Value, ...],
        shape: Shape,
        dtype: torch.dtype,
        attrs: tuple[Any, ...],
    ) -> Value:
        key = (op, args, shape, dtype, attrs)
        value = self._nodes.get(key)
        if value is None:
            if op != "empty":  # Batch norm makes an empty tensor of bytes.
                require_dtype(dtype)
            if len(self._nodes) >= MAX_NODES:
                raise Unsupported(
                    f"The step has more than {MAX_NODES:,} operations. Fuse one pass of its loop, "
                    "and repeat that with run()."
                )
            value = self._nodes[key] = kind(self, len(self._nodes), op, args, shape, dtype, attrs)
        return value

    def input(
        self,
        name: str,
        role: Literal["state", "data", "hyper"],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Value:
        """Add an array that the caller binds. With the role `data`, each step gets its own."""
        value = self.node("input", (), tuple(shape), dtype, InputName(name))
        self._add_port(name, Port(role, value, value))
        return value

    def placeholder(self, shape: Shape, dtype: torch.dtype) -> Value:
        """Add an input that no port has, for a loop's body to be built on."""
        return self.node("input", (), shape, dtype, InputName(f"placeholder.{len(self._nodes)}"))

    def update(self, name: str, value: Value) -> None:
        """Set what an input holds after the step, which makes it a state."""
        role, old, _ = self._ports[name]
        if role not in ("state", "hyper") or (value.shape, value.dtype) != (old.shape, old.dtype):
            raise HotloopError(
                f"{name} is {old}, and can't be {value}. This is a fault in hotloop."
            )
        self._ports[name], self._encoded = Port("state", old, value), None

    def output(self, name: str, value: Value, final: bool = False) -> None:
        """Put out `value` on every step, or if `final` only on the last step of a run."""
        self._add_port(name, Port("final" if final else "output", value, value))

    def _add_port(self, name: str, port: Port) -> None:
        if name in self._ports:
            raise HotloopError(f"Two ports are named {name}. This is a fault in hotloop.")
        self._ports[name], self._encoded = port, None

    def check(self, flag: Value, message: str) -> None:
        """Unless all of `flag` holds, the step stores nothing and the run ends."""
        flag = ops.reshape(ops.reduce("minimum", ops.flatten(flag.to(torch.bool)), [0]), ())
        if flag.literal != 1:
            flag = flag if self._on_path is None else flag | ~self._on_path
            self._checks.setdefault(flag, message)
            self._encoded = None

    def assume(self, flag: Value, message: str) -> None:
        """Check a branch's outcome. If it is wrong, later values mean nothing and fail no check."""
        self.check(flag := ops.reshape(flag, ()), message)
        self._on_path = flag if self._on_path is None else flag & self._on_path

    def require(self, flag: Value, message: str) -> None:
        """A check whose message ends in the current `place`."""
        self.check(flag, f"{message} ({self.place})" if self.place else message)

    def full(self, shape: Sequence[int], number: float, dtype: torch.dtype) -> Value:
        """A constant. It is part of the structure."""
        if 0 in shape:
            return self.node("empty", (), tuple(shape), dtype)
        number = _array(number, dtype).item()
        # The sign tells 0.0 from -0.0, and one NaN object makes every NaN equal as a key.
        attrs = Number(math.nan if number != number else number, math.copysign(1, number))
        scalar, shape = self.node("constant", (), (), dtype, attrs), tuple(shape)
        return self.node("broadcast", (scalar,), shape, dtype) if shape else scalar

    def number(self, number: float, dtype: torch.dtype) -> Value:
        """A number that is bound at run time, so that another in its place compiles nothing."""
        array = _array(number, dtype)
        if not self._is_fixing:
            return self._lifted(array, dtype)
        if (key := (dtype, array.tobytes())) not in self._fixed:
            self._fixed[key] = self._lifted(array, dtype)
        return self._fixed[key]

    @contextlib.contextmanager
    def fixed_numbers(self) -> Iterator[None]:
        """The numbers made here can't change, so equal ones are one value, and share their work."""
        before, self._is_fixing = self._is_fixing, True
        try:
            yield
        finally:
            self._is_fixing = before

    def constant(self, array: torch.Tensor | Array) -> Value:
        """A copy of an array. Like a number, it is bound at run time."""
        tensor = torch.as_tensor(array)
        require_dtype(tensor.dtype)
        return self._lifted(tensor.numpy(force=True).copy(), tensor.dtype)

    def _lifted(self, array: Array, dtype: torch.dtype) -> Value:
        self._numbers.append(array)
        return self.node("number", (), array.shape, dtype, (len(self._numbers) - 1,))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value.to(dtype)

    def iota(self, count: int) -> Value:
        return self.bounded(self.node("iota", (), (count,), torch.int64), count)

    def bounded(self, ids: Value, count: int) -> Value:
        """Note that `ids` lie in `range(count)`, so that indexing with them needs no check."""
        self._bounds[ids] = count
        return ids

    def is_bounded(self, ids: Value, count: int) -> bool:
        while ids not in self._bounds and ids.op in _VIEWS:
            ids = ids.args[0]
        return self._bounds.get(ids, math.inf) <= count

    def bits(self, shape: Sequence[int]) -> Value:
        """A new draw: 64 random bits for each element, keyed by the step's two words of `rng`."""
        if "rng" not in self._ports:
            self.input("rng", "data", (2,), torch.int64)
        words = self._ports["rng"].value
        self.draws += 1
        return self.node("bits", (words,), tuple(shape), torch.int64, (self.draws - 1,))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """A new draw from [0, 1)."""
        return self.node("uniform", (self.bits(shape),), tuple(shape), dtype)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self.node("normal", (self.bits(shape),), tuple(shape), dtype)

    def setting(self, name: str, number: Value | float) -> Value:
        """An optimiser's setting. Parameters share it, and so the work that depends on it alone."""
        if isinstance(number, Value):
            return ops.reshape(number, ()).to(torch.float64)
        if (name, number) not in self._settings:
            self._settings[name, number] = self.number(number, torch.float64)
        return self._settings[name, number]

    def optimise(
        self,
        kind: str,
        param: Value,
        grad: Value | Sparse,
        state: Mapping[str, Value],
        options: Mapping[str, Any],
    ) -> tuple[Value, dict[str, Value]]:
        """One step of `torch.optim.<kind>` on one parameter, with torch's names throughout."""
        return _optimisers.step(kind, param, grad, state, options)

    def reads(self, values: Iterable[Value] = ()) -> set[str]:
        """The inputs that `values`, and the checks, updates and outputs so far, depend on."""
        written = [port.update for port in self._ports.values() if port.is_written]
        needed = reachable([*values, *self._checks, *written])
        return {value.attrs[0] for value in needed if value.op == "input"} & self._ports.keys()

    @property
    def ports(self) -> Mapping[str, Port]:
        return self._ports

    @property
    def checks(self) -> Mapping[Value, str]:
        """Each check's flag and message."""
        return self._checks

    def encoded(self, ports: Mapping[str, Port], checks: Mapping[Value, str]) -> Encoded:
        """A program of this graph's values, with these ports and checks."""
        return encode(ports, checks, self._numbers)

    def _encoding(self) -> Encoded:
        if self._encoded is None:
            self._encoded = self.encoded(self._ports, self._checks)
        return self._encoded

    def key(self) -> Structure:
        """Equal for graphs that differ only in their numbers."""
        return self._encoding().structure

    def numbers(self) -> dict[str, Array]:
        """The arrays to bind to the ports that hold the numbers."""
        return dict(self._encoding().numbers)

    def compile(self, threads: int | None = None, build: Build = compile_program) -> NativeProgram:
        """Compile the step for at most `threads` threads, or find it in the cache."""
        return compiled(self.key(), threads, build)


def _array(number: float, dtype: torch.dtype) -> Array:
    """`number` as a cast in C would leave it: integers wrap, and floats overflow to infinity."""
    require_dtype(dtype)
    with np.errstate(all="ignore"):
        return np.array(number).astype(DTYPES[dtype])
