"""Small StableHLO modules that copy, fill, read and write arrays on a device.

They are printed here, and not by Julia like a program's loop, because an exported program needs
them on a machine without Julia.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hotloop._xla.device import Type

_ELEMENTS = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "f32", "float64": "f64"}


def tensor_type(kind: Type) -> str:
    return f"tensor<{''.join(f'{n}x' for n in kind.shape)}{_ELEMENTS[kind.dtype.name]}>"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _zeros(kind: Type) -> str:
    zero = {"b": "false", "i": "0", "f": "0.0"}[kind.dtype.kind]
    return f"stablehlo.constant dense<{zero}> : {tensor_type(kind)}"


def function(parameters: Iterable[str], body: Iterable[str], results: Mapping[str, Type]) -> str:
    types = listed(map(tensor_type, results.values()))
    head = f"func.func @main({listed(parameters)}) -> ({types}) {{"
    return "\n".join([head, *body, f"return {listed(results)} : {types}", "}", ""])


def donated(result: int) -> str:
    """The attribute of a parameter whose buffer becomes that of result number `result`."""
    return f" {{tf.aliasing_output = {result} : i32}}"


def copies(kinds: Sequence[Type]) -> str:
    """A module that returns its arguments. They are not donated, so XLA copies them."""
    named = {f"%x{k}": kind for k, kind in enumerate(kinds)}
    return function([f"{name}: {tensor_type(kind)}" for name, kind in named.items()], [], named)


def zeros(kind: Type) -> str:
    scalar = Type((), kind.dtype)
    body = [
        f"%zero = {_zeros(scalar)}",
        "%all = stablehlo.broadcast_in_dim %zero, dims = []"
        f" : ({tensor_type(scalar)}) -> {tensor_type(kind)}",
    ]
    return function([], body, {"%all": kind})


def read_rows(table: Type, rows: Type) -> str:
    """A module that gathers `rows` from a matrix, given the `[row, column]` where each starts."""
    starts = tensor_type(Type((rows.shape[0], 2), np.dtype(np.int64)))
    gather = (
        '%rows = "stablehlo.gather"(%table, %starts) <{dimension_numbers = #stablehlo.gather<'
        "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0, 1], "
        f"index_vector_dim = 1>, slice_sizes = array<i64: 1, {rows.shape[1]}>}}>"
        f" : ({tensor_type(table)}, {starts}) -> {tensor_type(rows)}"
    )
    return function(
        [f"%table: {tensor_type(table)}", f"%starts: {starts}"], [gather], {"%rows": rows}
    )


def write_rows(table: Type, rows: Type) -> str:
    """A module that scatters `rows` into a matrix in place. One that starts outside is dropped."""
    starts, one = (
        tensor_type(Type((rows.shape[0], 2), np.dtype(np.int64))),
        tensor_type(Type((), table.dtype)),
    )
    scatter = (
        '%new = "stablehlo.scatter"(%table, %starts, %rows) <{scatter_dimension_numbers = '
        "#stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 1>}> ({\n"
        f"^bb0(%was: {one}, %is: {one}):\nstablehlo.return %is : {one}\n"
        f"}}) : ({tensor_type(table)}, {starts}, {tensor_type(rows)}) -> {tensor_type(table)}"
    )
    given = [
        f"%table: {tensor_type(table)}{donated(0)}",
        f"%starts: {starts}",
        f"%rows: {tensor_type(rows)}",
    ]
    return function(given, [scatter], {"%new": table})
