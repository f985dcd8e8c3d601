"""A graph as the text that `julia/src/bridge/graph.jl` reads, where axes are column-major."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotloop._arrays import Array
from hotloop._bridge import NativeProgram

from ._attributes import encoded, words
from ._value import Value

Build = Callable[..., NativeProgram]
"""`compile_program`, or a back end's stand-in for it."""


class Port(NamedTuple):
    """An array that the caller binds: its role, its value, and a state's value after the step."""

    role: str
    value: Value
    update: Value

    @property
    def is_written(self) -> bool:
        changes = self.update is not self.value or self.role in ("output", "final")
        return changes and self.value.size > 0


class Structure(NamedTuple):
    """A program without its numbers. It is the key of the cache of compiled programs."""

    nodes: str
    ports: str
    checks: tuple[int, ...]
    names: tuple[str, ...]
    messages: tuple[str, ...]


class Encoded(NamedTuple):
    """A program, and the arrays to bind to the ports that hold its numbers."""

    structure: Structure
    numbers: dict[str, Array]


def reachable(roots: Iterable[Value]) -> list[Value]:
    """Everything that `roots` need, arguments first."""
    seen, stack = set(), list(roots)
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            stack.extend(value.args)
    return sorted(seen, key=lambda value: value.serial)


def encode(
    ports: Mapping[str, Port], checks: Mapping[Value, str], numbers: Sequence[Array]
) -> Encoded:
    """Encode what the states, outputs and checks need.

    Numbers that are bound at run time are packed into one input for each dtype, so that a step with
    many of them has few ports.
    """
    written = [port for port in ports.values() if port.is_written]
    values = reachable([*checks, *(x for port in written for x in (port.value, port.update))])
    pools: dict[str, list[Array]] = {}
    for value in values:
        if value.op == "number":
            pools.setdefault(value.type_name, []).append(numbers[value.attrs[0]].ravel())
    pooled = {dtype: np.concatenate(parts) for dtype, parts in pools.items()}

    lines = [f"input {dtype};;{pool.size};;" for dtype, pool in pooled.items()]
    pool_lines = {dtype: line for line, dtype in enumerate(pooled, 1)}
    taken, line_of = dict.fromkeys(pooled, 0), dict[Value, int]()
    for value in values:
        dtype, dims = value.type_name, words(reversed(value.shape))
        if value.op == "number":
            lines.append(f"slice {dtype};{pool_lines[dtype]};{value.size};{taken[dtype]} 1;")
            lines.append(f"reshape {dtype};{len(lines)};{dims};;")
            taken[dtype] += value.size
        else:
            args = words(line_of[arg] for arg in value.args)
            lines.append(f"{value.op} {dtype};{args};{dims};{encoded(value.attrs, value.ndim)}")
        line_of[value] = len(lines)

    port_lines = {
        f"numbers.{dtype}": f"hyper {line} {line};{pooled[dtype].size}"
        for dtype, line in pool_lines.items()
    }
    for name, (role, value, update) in ports.items():
        if value in line_of:
            port_lines[name] = (
                f"{role} {line_of[value]} {line_of[update]};{words(reversed(value.shape))}"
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
def compiled(structure: Structure, threads: int | None, build: Build) -> NativeProgram:
    """Compile a program. Julia knows ports and checks by number, so it never gets users' text."""
    nodes, ports, checks, names, messages = structure
    numbered = build("graph", threads, nodes=nodes, ports=ports, checks=checks)
    return numbered.renamed(names, messages)
