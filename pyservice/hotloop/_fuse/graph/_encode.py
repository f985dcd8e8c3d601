"""A graph as the text that `julia/src/bridge/graph.jl` reads, where axes are column-major."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotloop._arrays import Array
from hotloop._bridge import NativeProgram, compile_program

from ._value import DTYPES, Value

_TYPE_NAMES = {dtype: numpy.name for dtype, numpy in DTYPES.items()}


class Port(NamedTuple):
    role: str
    value: Value
    update: Value

    @property
    def is_written(self) -> bool:
        changes = self.update is not self.value or self.role in ("output", "final")
        return changes and self.value.size > 0


class Structure(NamedTuple):
    """All that tells one program from another."""

    nodes: str
    ports: str
    checks: tuple[int, ...]
    names: tuple[str, ...]
    messages: tuple[str, ...]


class Encoded(NamedTuple):
    structure: Structure
    numbers: dict[str, Array]


def reachable(roots: Iterable[Value]) -> list[Value]:
    seen, stack = set(), list(roots)
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            stack.extend(value.args)
    return sorted(seen, key=lambda value: value.serial)


def _words(items: Iterable[object]) -> str:
    return " ".join(map(str, items))


def _attributes(value: Value) -> str:
    """The last two fields of a node's line."""
    op, attrs, rank = value.op, value.attrs, value.ndim
    if op == "constant":
        bits = struct.unpack("q", struct.pack("d", attrs[0]))[0] if value.is_float else attrs[0]
        return f"{int(bits)};"
    if op in ("permute", "concatenate", "sum", "prod", "maximum", "minimum"):
        return f"{_words(rank - axis for axis in reversed(attrs))};"
    if op in ("slice", "pad"):
        return f"{_words(n for pair in reversed(list(zip(*attrs, strict=True))) for n in pair)};"
    if op == "input":
        return ";"
    flags, names = (
        [x for x in attrs if isinstance(x, int)],
        [x for x in attrs if isinstance(x, str)],
    )
    return f"{_words(flags)};{_words(names)}"


def encode(
    ports: Mapping[str, Port], checks: Mapping[Value, str], numbers: Sequence[Array]
) -> Encoded:
    """Only what the states, outputs and checks need is kept. Numbers are pooled by dtype."""
    written = [port for port in ports.values() if port.is_written]
    values = reachable([*checks, *(x for port in written for x in (port.value, port.update))])
    pools: dict[str, list[Array]] = {}
    for value in values:
        if value.op == "number":
            pools.setdefault(_TYPE_NAMES[value.dtype], []).append(numbers[value.attrs[0]].ravel())
    pooled = {dtype: np.concatenate(parts) for dtype, parts in pools.items()}

    lines = [f"input {dtype};;{pool.size};;" for dtype, pool in pooled.items()]
    pool_lines = {dtype: line for line, dtype in enumerate(pooled, 1)}
    taken, line_of = dict.fromkeys(pooled, 0), dict[Value, int]()
    for value in values:
        dtype, dims = _TYPE_NAMES[value.dtype], _words(reversed(value.shape))
        if value.op == "number":
            lines.append(f"slice {dtype};{pool_lines[dtype]};{value.size};{taken[dtype]} 1;")
            lines.append(f"reshape {dtype};{len(lines)};{dims};;")
            taken[dtype] += value.size
        else:
            args = _words(line_of[arg] for arg in value.args)
            lines.append(f"{value.op} {dtype};{args};{dims};{_attributes(value)}")
        line_of[value] = len(lines)

    port_lines = {
        f"numbers.{dtype}": f"hyper {line} {line};{pooled[dtype].size}"
        for dtype, line in pool_lines.items()
    }
    for name, (role, value, update) in ports.items():
        if value in line_of:
            port_lines[name] = (
                f"{role} {line_of[value]} {line_of[update]};{_words(reversed(value.shape))}"
            )
    structure = Structure(
        "\n".join(lines),
        "\n".join(port_lines.values()),
        tuple(line_of[flag] for flag in checks),
        tuple(port_lines),
        tuple(checks.values()),
    )
    return Encoded(structure, {f"numbers.{dtype}": pool for dtype, pool in pooled.items()})


@functools.lru_cache(maxsize=64)
def compiled(structure: Structure, threads: int | None) -> NativeProgram:
    """Julia numbers the ports and checks, so that users' text never has to cross to it."""
    nodes, ports, checks, names, messages = structure
    numbered = compile_program("graph", threads, nodes=nodes, ports=ports, checks=checks)
    return numbered.renamed(names, messages)
