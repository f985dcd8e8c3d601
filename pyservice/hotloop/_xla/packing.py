"""Wraps a program in a `@main` that leaves its arguments alone, and has few of them.

Each argument and result of an execution costs a microsecond or more, and each transfer far more.
So small arrays are laid end to end in a few *packs*, whose buffers serve every execution.

    @main(input packs..., other inputs..., result packs...) -> (result packs..., other results...)
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop._xla.compiled import STATUS, CompiledProgram
from hotloop._xla.device import Type
from hotloop._xla.modules import donated, function, listed, tensor_type

STATUS_NAME, STEPS_NAME = "status", "steps"  # no port has these names
_INT32 = Type((), np.dtype(np.int32))


class Pack(NamedTuple):
    """Arrays in one vector. It may hold the bits of other dtypes of its own size."""

    names: tuple[str, ...]
    dtype: np.dtype[np.generic]
    for_host: bool


class Layout(NamedTuple):
    """A form of a program. It is the key of its executable."""

    looped: bool
    """Whether it takes a number of steps. If not it takes one, and ports have no axis of steps."""
    staged: tuple[Pack, ...]
    """The packs of inputs, among which is a loop's number of steps."""
    packs: tuple[Pack, ...]
    """The packs of results. The first starts with the status."""
    apart: tuple[str, ...]
    """The results that are in no pack."""
    carried: tuple[str, ...]
    """The states among those that are donated."""


def types_of(program: CompiledProgram, looped: bool) -> dict[str, Type]:
    """The type of each port, of the status, and of the number of steps."""
    single = {name: Type(x.shape, x.dtype) for name, x in program.source.ports.items()}
    return {**(program.types if looped else single), STATUS_NAME: STATUS, STEPS_NAME: _INT32}


def size_of(kind: Type) -> int:
    return math.prod(kind.shape)


def type_of(pack: Pack, types: dict[str, Type]) -> Type:
    return Type((sum(size_of(types[name]) for name in pack.names),), pack.dtype)


def offsets_in(pack: Pack, types: dict[str, Type]) -> dict[str, int]:
    ends = itertools.accumulate((size_of(types[name]) for name in pack.names), initial=0)
    return dict(zip(pack.names, ends, strict=False))


def result_types(program: CompiledProgram, layout: Layout) -> list[Type]:
    types = types_of(program, layout.looped)
    return [*(type_of(x, types) for x in layout.packs), *(types[x] for x in layout.apart)]


class _Lines(list[str]):
    def __init__(self) -> None:
        self._serials = itertools.count()

    def emit(self, text: str, given: Sequence[Type], result: Type) -> str:
        name = f"%t{next(self._serials)}"
        self.append(f"{name} = {text} : ({_types(given)}) -> {tensor_type(result)}")
        return name

    def vector(self, value: str, kind: Type, dtype: np.dtype[np.generic]) -> tuple[str, Type]:
        flat, cast = Type((size_of(kind),), kind.dtype), Type((size_of(kind),), dtype)
        value = self.emit(f"stablehlo.reshape {value}", [kind], flat)
        if flat != cast:
            value = self.emit(f"stablehlo.bitcast_convert {value}", [flat], cast)
        return value, cast

    def part(self, pack: str, whole: Type, start: int, kind: Type) -> str:
        cut, flat = Type((size_of(kind),), whole.dtype), Type((size_of(kind),), kind.dtype)
        value = self.emit(f"stablehlo.slice {pack} [{start}:{start + cut.shape[0]}]", [whole], cut)
        if cut != flat:
            value = self.emit(f"stablehlo.bitcast_convert {value}", [cut], flat)
        return self.emit(f"stablehlo.reshape {value}", [flat], kind)

    def joined(self, parts: Sequence[tuple[str, Type]], result: Type) -> str:
        values, kinds = zip(*parts, strict=True)
        return self.emit(f"stablehlo.concatenate {listed(values)}, dim = 0", kinds, result)

    def status_of_one_step(self, failed: str) -> str:
        self.append(f"%one = stablehlo.constant dense<1> : {tensor_type(_INT32)}")
        lost = self.emit(f"stablehlo.minimum {failed}, %one", [_INT32] * 2, _INT32)
        done = self.emit(f"stablehlo.subtract %one, {lost}", [_INT32] * 2, _INT32)
        return self.joined([self.vector(x, _INT32, _INT32.dtype) for x in (done, failed)], STATUS)


def _types(kinds: Sequence[Type]) -> str:
    return listed(map(tensor_type, kinds))


def module(program: CompiledProgram, layout: Layout) -> str:
    """The module of one layout. It calls the `@main` or the `@step` of `julia/src/xla`."""
    types, lines = types_of(program, layout.looped), _Lines()
    given, values = {}, {}
    for k, pack in enumerate(layout.staged):
        given[f"%staged{k}"] = kind = type_of(pack, types)
        for name, start in offsets_in(pack, types).items():
            values[name] = lines.part(f"%staged{k}", kind, start, types[name])
    for k, name in enumerate([x for x in program.inputs if x not in values]):
        values[name], given[f"%in{k}"] = f"%in{k}", types[name]
    donations = {values[x]: len(layout.packs) + layout.apart.index(x) for x in layout.carried}
    passed = {values[name]: types[name] for name in program.inputs}
    if layout.looped:
        callee, last, passed[values[STEPS_NAME]] = "loop", STATUS, _INT32
    else:
        lines.append("%is_last = stablehlo.constant dense<true> : tensor<i1>")
        callee, last, passed["%is_last"] = "step", _INT32, Type((), np.dtype(bool))
    values = {name: f"%out#{k}" for k, name in enumerate([*program.results, STATUS_NAME])}
    returned = [types[name] for name in program.results]
    signature = f"({_types([*passed.values()])}) -> ({_types([*returned, last])})"
    lines.append(f"%out:{len(values)} = func.call @{callee}({listed(passed)}) : {signature}")
    if not layout.looped:
        values[STATUS_NAME] = lines.status_of_one_step(values[STATUS_NAME])

    results = {}
    for k, pack in enumerate(layout.packs):
        given[f"%pack{k}"], donations[f"%pack{k}"] = (kind := type_of(pack, types)), k
        parts = [lines.vector(values[name], types[name], pack.dtype) for name in pack.names]
        results[lines.joined(parts, kind)] = kind
    results |= {values[name]: types[name] for name in layout.apart}
    parameters = [
        f"{name}: {tensor_type(kind)}{donated(donations[name]) if name in donations else ''}"
        for name, kind in given.items()
    ]
    return function(parameters, lines, results) + _as_callee(program.source.forms["loop"])


def _as_callee(loop: str | bytes) -> str:
    assert isinstance(loop, str)
    head, _, rest = loop.partition("\n")
    head = re.sub(r" \{tf\.aliasing_output[^}]*\}", "", head)
    return f"{head.replace('@main', 'private @loop')}\n{rest}"
