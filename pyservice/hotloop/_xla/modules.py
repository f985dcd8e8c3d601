"""StableHLO text: the loop around a program's step, and the few operations on resident arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hotloop._bridge import Port
from hotloop._xla.device import Type

STATUS = Type((2,), np.dtype(np.int32))
"""A run's last result: the steps done, and the number of the check that stopped it, or 0."""

_ELEMENTS = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "f32", "float64": "f64"}
_INT, _FLAG = "tensor<i32>", "tensor<i1>"
_MOST_STEPS, _MOST_BYTES = 1024, 2**22


def is_per_step(port: Port) -> bool:
    return port.role in ("data", "output")


def inputs_of(ports: Mapping[str, Port]) -> list[str]:
    return [name for name, port in ports.items() if port.role in ("state", "data", "hyper")]


def results_of(ports: Mapping[str, Port]) -> list[str]:
    return [name for name, port in ports.items() if port.role in ("state", "output", "final")]


def capacity_for(ports: Mapping[str, Port]) -> int:
    """The most steps in one execution. Shapes are static, so per-step arrays have this many."""
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in ports.values() if is_per_step(x))
    return max(1, min(_MOST_STEPS, _MOST_BYTES // max(size, 1)))


def type_of(port: Port, capacity: int) -> Type:
    return Type((capacity, *port.shape) if is_per_step(port) else port.shape, port.dtype)


def _text(kind: Type | Port) -> str:
    return f"tensor<{''.join(f'{n}x' for n in kind.shape)}{_ELEMENTS[kind.dtype.name]}>"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _zeros(kind: Type) -> str:
    zero = {"b": "false", "i": "0", "f": "0.0"}[kind.dtype.kind]
    return f"stablehlo.constant dense<{zero}> : {_text(kind)}"


def _reshape(new: str, old: str, before: Type | Port, after: Type | Port) -> str:
    return f"{new} = stablehlo.reshape {old} : ({_text(before)}) -> {_text(after)}"


def _trimmed(port: Port) -> Type:
    """The shape in which a step computes. In any other, XLA would not update a state in place."""
    return Type(tuple(itertools.dropwhile(lambda n: n == 1, port.shape)), port.dtype)


def _function(parameters: Iterable[str], body: Iterable[str], results: Mapping[str, Type]) -> str:
    types = _listed(map(_text, results.values()))
    head = f"func.func @main({_listed(parameters)}) -> ({types}) {{"
    return "\n".join([head, *body, f"return {_listed(results)} : {types}", "}", ""])


def _donated(result: int) -> str:
    return f" {{tf.aliasing_output = {result} : i32}}"


class _Wrapper:
    """`@main` for an atomic step. Port number `k` is `%in{k}` as an argument."""

    def __init__(self, ports: Mapping[str, Port], step: str, capacity: int) -> None:
        self.ports = list(ports.values())
        self.types = [type_of(port, capacity) for port in self.ports]
        numbers = {name: k for k, name in enumerate(ports)}
        self.inputs = [numbers[name] for name in inputs_of(ports)]
        self.results = [numbers[name] for name in results_of(ports)]
        self.step = step

    def call(self, arguments: Sequence[str]) -> str:
        """Takes `%last` too. Gives `%new#…`, in the order of `results`, and then the verdict."""
        given = _listed([*(_text(self.ports[k]) for k in self.inputs), _FLAG])
        gives = _listed([*(_text(self.ports[k]) for k in self.results), _INT])
        return (
            f"%new:{len(self.results) + 1} = func.call @step({_listed([*arguments, '%last'])})"
            f" : ({given}) -> ({gives})"
        )

    def module(self, extra: list[str], body: list[str], values: list[str], tried: str) -> str:
        """`values` names the results and then the verdict, after `tried` steps."""
        donated = {k: _donated(n) for n, k in enumerate(self.results)}
        parameters = [f"%in{k}: {_text(self.types[k])}{donated.get(k, '')}" for k in self.inputs]
        verdict, one = values[-1], "tensor<1xi32>"
        lines = [
            f"%zero = stablehlo.constant dense<0> : {_INT}",
            f"%one = stablehlo.constant dense<1> : {_INT}",
            *body,
            f"%failed = stablehlo.minimum {verdict}, %one : {_INT}",
            f"%done = stablehlo.subtract {tried}, %failed : {_INT}",
            f"%first = stablehlo.reshape %done : ({_INT}) -> {one}",
            f"%second = stablehlo.reshape {verdict} : ({_INT}) -> {one}",
            f"%status = stablehlo.concatenate %first, %second, dim = 0 : ({one}, {one})"
            f" -> {_text(STATUS)}",
        ]
        results = {values[n]: self.types[k] for n, k in enumerate(self.results)}
        return _function(parameters + extra, lines, results | {"%status": STATUS}) + self.step


def once(ports: Mapping[str, Port], step: str) -> str:
    """One step of a program that has no per-step ports."""
    wrapper = _Wrapper(ports, step, 1)
    body = [
        f"%last = stablehlo.constant dense<true> : {_FLAG}",
        wrapper.call([f"%in{k}" for k in wrapper.inputs]),
    ]
    return wrapper.module([], body, [f"%new#{n}" for n in range(len(wrapper.results) + 1)], "%one")


def loop(ports: Mapping[str, Port], step: str, capacity: int) -> str:
    """One `while` of up to `capacity` steps. It takes the inputs and then the number of steps."""
    wrapper = _Wrapper(ports, step, capacity)
    before, body, after, arguments, carried, initial, kinds = [], [], [], [], [], [], []

    def row(k: int) -> tuple[Type, str, str]:
        """The type of one step's slice of port `k`, and its start with their types."""
        port = wrapper.ports[k]
        start = ["%i", *["%zero"] * len(port.shape)]
        return Type((1, *port.shape), port.dtype), _listed(start), _listed([_INT] * len(start))

    for k in wrapper.inputs:
        port = wrapper.ports[k]
        arguments.append(f"%in{k}" if port.role == "hyper" else f"%now{k}")
        if port.role == "state":
            body.append(_reshape(f"%now{k}", f"%old{k}", _trimmed(port), port))
        elif port.role == "data":
            one, start, ints = row(k)
            body += [
                f"%row{k} = stablehlo.dynamic_slice %in{k}, {start}, sizes = [{_listed(one.shape)}]"
                f" : ({_text(wrapper.types[k])}, {ints}) -> {_text(one)}",
                _reshape(f"%now{k}", f"%row{k}", one, port),
            ]
    body.append(wrapper.call(arguments))
    for n, k in enumerate(wrapper.results):
        port, whole = wrapper.ports[k], wrapper.types[k]
        kind = whole if port.role == "output" else _trimmed(port)
        kinds.append(_text(kind))
        initial.append(f"%old{k} = %start{k}")
        carried.append(f"%next{k}")
        after.append(_reshape(f"%out{k}", f"%end#{n}", kind, whole))
        if port.role == "state":
            before.append(_reshape(f"%start{k}", f"%in{k}", whole, kind))
        else:
            before.append(f"%start{k} = {_zeros(kind)}")
        if port.role == "output":
            one, start, ints = row(k)
            body += [
                _reshape(f"%row{k}", f"%new#{n}", port, one),
                f"%next{k} = stablehlo.dynamic_update_slice %old{k}, %row{k}, {start}"
                f" : ({_text(whole)}, {_text(one)}, {ints}) -> {_text(whole)}",
            ]
        else:
            body.append(_reshape(f"%next{k}", f"%new#{n}", port, kind))

    count, compares = len(wrapper.results), f": ({_INT}, {_INT}) -> {_FLAG}"
    types = _listed([*kinds, _INT, _INT])
    initial += ["%verdict = %zero", "%i = %zero"]
    lines = [
        *before,
        f"%end:{count + 2} = stablehlo.while({_listed(initial)}) : {types}",
        "cond {",
        f"%more = stablehlo.compare LT, %i, %steps {compares}",
        f"%fine = stablehlo.compare EQ, %verdict, %zero {compares}",
        f"%on = stablehlo.and %more, %fine : {_FLAG}",
        f"stablehlo.return %on : {_FLAG}",
        "} do {",
        f"%next = stablehlo.add %i, %one : {_INT}",
        f"%last = stablehlo.compare EQ, %next, %steps {compares}",
        *body,
        f"stablehlo.return {_listed([*carried, f'%new#{count}', '%next'])} : {types}",
        "}",
        *after,
    ]
    values = [*(f"%out{k}" for k in wrapper.results), f"%end#{count}"]
    return wrapper.module([f"%steps: {_INT}"], lines, values, f"%end#{count + 1}")


def copies(kinds: Sequence[Type]) -> str:
    """XLA copies an argument that is returned and not donated."""
    named = {f"%x{k}": kind for k, kind in enumerate(kinds)}
    return _function([f"{name}: {_text(kind)}" for name, kind in named.items()], [], named)


def zeros(kind: Type) -> str:
    scalar = Type((), kind.dtype)
    body = [
        f"%zero = {_zeros(scalar)}",
        f"%all = stablehlo.broadcast_in_dim %zero, dims = [] : ({_text(scalar)}) -> {_text(kind)}",
    ]
    return _function([], body, {"%all": kind})


def read_rows(table: Type, rows: Type) -> str:
    """Takes a matrix and the `[row, column]` at which each of `rows` starts."""
    starts = _text(Type((rows.shape[0], 2), np.dtype(np.int64)))
    gather = (
        '%rows = "stablehlo.gather"(%table, %starts) <{dimension_numbers = #stablehlo.gather<'
        "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0, 1], "
        f"index_vector_dim = 1>, slice_sizes = array<i64: 1, {rows.shape[1]}>}}>"
        f" : ({_text(table)}, {starts}) -> {_text(rows)}"
    )
    return _function([f"%table: {_text(table)}", f"%starts: {starts}"], [gather], {"%rows": rows})


def write_rows(table: Type, rows: Type) -> str:
    """Likewise, with the rows to write in place. One that starts outside is dropped."""
    starts, one = _text(Type((rows.shape[0], 2), np.dtype(np.int64))), _text(Type((), table.dtype))
    scatter = (
        '%new = "stablehlo.scatter"(%table, %starts, %rows) <{scatter_dimension_numbers = '
        "#stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 1>}> ({\n"
        f"^bb0(%was: {one}, %is: {one}):\nstablehlo.return %is : {one}\n"
        f"}}) : ({_text(table)}, {starts}, {_text(rows)}) -> {_text(table)}"
    )
    given = [f"%table: {_text(table)}{_donated(0)}", f"%starts: {starts}", f"%rows: {_text(rows)}"]
    return _function(given, [scatter], {"%new": table})
