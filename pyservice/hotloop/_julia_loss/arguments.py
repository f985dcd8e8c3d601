"""Checking a Julia function's arguments, and giving them the types that programs take."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from hotloop._arrays import Array, as_array
from hotloop._errors import HotloopError, InputError, InputTypeError
from hotloop._julia_loss.programs import Programs, Spec, fault

_HELD = ("bool", "int32", "int64", "float32", "float64")
_WIDENED = ("int8", "int16", "uint8", "uint16", "uint32")


def spec_of(name: str, dtype: str, shape: Sequence[int], given: object) -> Spec:
    """The spec of an argument that was `given`, and now has this dtype and shape."""
    if dtype not in _HELD + _WIDENED:
        message = f"{name} is {dtype}, but must be float32, float64, bool or fit in int64."
        raise fault(InputTypeError(message), name)
    if 0 in shape:
        raise fault(InputError(f"{name} is empty: its shape is {tuple(shape)}."), name)
    value = given if type(given) is int or type(given) is bool else None
    return Spec("int64" if dtype in _WIDENED else dtype, tuple(shape), value)


def number_dtype(dtypes: Iterable[str]) -> str:
    """A Python float takes the precision of the arrays, as it does in NumPy and torch."""
    found = set(dtypes)
    return "float32" if "float32" in found and "float64" not in found else "float64"


def as_arrays(programs: Programs, args: Sequence[object]) -> tuple[list[Array], list[Spec]]:
    arrays, specs = [], []
    precision = number_dtype(x.dtype.name for x in args if isinstance(x, np.ndarray))
    for position, given in enumerate(args):
        name = programs.name_of(position)
        try:
            array = as_array(name, given)
        except HotloopError as error:
            raise fault(error, name) from None
        dtype = precision if type(given) is float else array.dtype.name
        specs.append(spec_of(name, dtype, array.shape, given))
        arrays.append(np.require(array, specs[-1].dtype, ["C", "A"]))
    return arrays, specs


def positions(programs: Programs, wrt: Iterable[int], specs: Sequence[Spec]) -> tuple[int, ...]:
    """Check that `wrt` names distinct arguments that hold floats."""
    try:
        found = tuple(map(operator.index, wrt))
    except TypeError:
        message = f"wrt is {wrt!r}, but must list positions of arguments, such as [0]."
        raise fault(InputTypeError(message), "wrt") from None
    if not found or len(set(found)) < len(found) or not set(found) <= set(range(len(specs))):
        message = f"wrt is {list(found)}, but needs distinct positions from 0 to {len(specs) - 1}."
        raise fault(InputError(message), "wrt")
    for position in found:
        if not specs[position].dtype.startswith("float"):
            name = programs.name_of(position)
            message = f"{name} is {specs[position].dtype}, which has no gradient."
            raise fault(InputTypeError(message), name)
    return found
