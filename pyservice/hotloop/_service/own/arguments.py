"""What a method's signature says of its arguments, and a body's values checked against that.

A tensor may declare its dtype, its shape and a bound on its ids, each of which may be left out:

    Annotated[Tensor, "float32[batch, obs_dim]"]      Annotated[Tensor, "int64[batch] < tasks"]

A word there stands for the object's integer attribute of that name. If it has none, the word is a
size that must be the same in every argument.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from hotloop._arrays import Array, describe_first
from hotloop._errors import HotloopError
from hotloop._service.messages import ApiError

EMPTY = inspect.Parameter.empty

_DTYPES = "float32|float64|int32|int64|uint8|bool"
_DECLARATION = re.compile(rf"({_DTYPES})?\s*(?:\[([\w\s,]*)\])?\s*(?:<\s*(\w+))?")
_LOOKS_DECLARED = re.compile(rf"(?:{_DTYPES})$|\w*\[|<")
_KINDS: dict[Any, str] = {int: "integer", float: "number", bool: "boolean", str: "string"}
_TYPED_TENSORS = {
    torch.FloatTensor: "float32",
    torch.DoubleTensor: "float64",
    torch.LongTensor: "int64",
    torch.BoolTensor: "bool",
}
_LONGEST_TEXT = 256
_FEW = 64  # Python checks so many numbers sooner than NumPy would start to.


@dataclasses.dataclass(frozen=True)
class Argument:
    """One parameter. `kind` is "tensor", "group", "any", or JSON's name for a plain type."""

    kind: str = "any"
    default: Any = EMPTY
    nullable: bool = False
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str, ...] | None = None
    within: range | None = None
    choices: tuple[Any, ...] | None = None
    fields: Mapping[str, Argument] | None = None  # of a group, if they are known
    build: Callable[..., Any] = dict  # makes a group from its fields

    def described(self) -> dict[str, Any]:
        """Return the argument as a model's description lists it."""
        about: dict[str, Any] = {"type": self.kind, "required": self.default is EMPTY}
        is_finite = type(self.default) is not float or math.isfinite(self.default)
        if type(self.default) in _KINDS and is_finite:
            about["default"] = self.default
        optional = {
            "nullable": self.nullable or None,
            "dtype": None if self.dtype is None else self.dtype.name,
            "shape": None if self.shape is None else list(self.shape),
            "minimum": None if self.within is None else self.within.start,
            "maximum": None if self.within is None else self.within.stop - 1,
            "enum": self.choices and list(self.choices),
            "fields": {name: x.described() for name, x in (self.fields or {}).items()} or None,
        }
        return about | {key: value for key, value in optional.items() if value is not None}


def arguments_of(function: Callable[..., Any], owner: object) -> dict[str, Argument]:
    """Return the named parameters of a method of `owner`, or of a dataclass or a named tuple."""
    try:
        # These two are often imported for type checkers alone.
        usual = {"torch": torch, "Tensor": torch.Tensor}
        hints = typing.get_type_hints(function, localns=usual, include_extras=True)
    except NameError as error:
        raise HotloopError(f"Its annotations can't be read: {error}. Import that name.") from error
    except TypeError:  # It is no function, but a partial one or a callable object.
        hints = {}
    return {
        name: _argument(hints.get(name, x.annotation), x.default, owner)
        for name, x in inspect.signature(function).parameters.items()
        if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
    }


def _argument(hint: Any, default: Any, owner: object) -> Argument:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    plain = Argument(default=default, nullable=default is None)
    if origin is typing.Annotated:
        return _declared(_argument(parts[0], default, owner), parts[1:], owner)
    if origin in (typing.Union, types.UnionType):
        others = [x for x in parts if x is not type(None)]
        inner = _argument(others[0], default, owner) if len(others) == 1 else plain
        return dataclasses.replace(inner, nullable=len(others) < len(parts))
    if origin is typing.Literal:
        kinds = {_KINDS.get(type(x), "any") for x in parts}
        kind = kinds.pop() if len(kinds) == 1 else "any"
        return dataclasses.replace(plain, kind=kind, choices=parts)
    if hint is EMPTY and type(default) in (bool, float, str):  # `scale=1` may well take 0.5.
        hint = type(default)
    if not isinstance(hint := origin or hint, type):
        return plain
    if hint in _KINDS:
        return dataclasses.replace(plain, kind=_KINDS[hint])
    if hint is torch.Tensor or hint in _TYPED_TENSORS:
        dtype = np.dtype(_TYPED_TENSORS[hint]) if hint in _TYPED_TENSORS else None
        return dataclasses.replace(plain, kind="tensor", dtype=dtype)
    if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"):
        return dataclasses.replace(
            plain, kind="group", fields=arguments_of(hint, owner), build=hint
        )
    return dataclasses.replace(plain, kind="group") if issubclass(hint, Mapping) else plain


def _declared(argument: Argument, notes: Iterable[object], owner: object) -> Argument:
    def size(word: str) -> int | str:
        value = int(word) if word.isdecimal() else getattr(owner, word, None)
        return value if type(value) is int else word

    for note in notes:
        if isinstance(note, range) and argument.kind == "integer" and note.step == 1:
            argument = dataclasses.replace(argument, within=note)
        elif isinstance(note, str) and argument.kind == "tensor" and _LOOKS_DECLARED.match(note):
            found = _DECLARATION.fullmatch(note.strip())
            bound = size(found[3]) if found and found[3] else None
            if found is None or isinstance(bound, str):
                raise HotloopError(
                    f"{note!r} must be like 'float32[batch, 3]' or 'int64[batch] < 10', in one of "
                    f"{_DTYPES}. A bound is a number, or an integer attribute of the model."
                )
            dtype = found[1] or (None if bound is None else "int64")
            words = None if found[2] is None else found[2].replace(",", " ").split()
            argument = dataclasses.replace(
                argument,
                dtype=argument.dtype if dtype is None else np.dtype(dtype),
                shape=None if words is None else tuple(map(size, words)),
                within=None if bound is None else range(bound),
            )
    return argument


def invalid(field: str, fault: str) -> ApiError:
    """Return a 422 whose message is `field` and then `fault`."""
    return ApiError(422, "invalid", f"{field[:200]} {fault}", field)


def checked_plain(field: str, value: Any, argument: Argument) -> Any:
    """Return a number, a flag or a text as the method takes it."""
    kind, found = argument.kind, _KINDS.get(type(value))
    if found == "integer" and not -(2**63) <= value < 2**63:
        raise invalid(field, "is an integer of more than 64 bits.")
    if (kind, found) == ("number", "integer"):
        return checked_plain(field, float(value), argument)
    if found is None or kind not in (found, "any"):
        what = "an array" if isinstance(value, np.ndarray) else f"{value!r:.80}"
        raise invalid(field, f"is {what}, but it must be of type {kind}.")
    if found == "number" and not math.isfinite(value):
        raise invalid(field, f"is {value}, but it must be finite.")
    if found == "string" and len(value) > _LONGEST_TEXT:
        raise invalid(field, f"is over {_LONGEST_TEXT} characters.")
    if argument.choices is not None and value not in argument.choices:
        raise invalid(field, f"is {value!r}, but it must be one of {list(argument.choices)}.")
    if (within := argument.within) is not None and value not in within:
        raise invalid(
            field, f"is {value}, but it must be from {within.start} to {within.stop - 1}."
        )
    return value


def checked_array(field: str, array: Array, dtype: np.dtype[Any], within: range | None) -> Array:
    """Return a writable copy of an array as `dtype`, if that changes no more than rounding."""
    if array.dtype == dtype and 0 < array.size <= _FEW:
        values = array.ravel().tolist()
        is_within = within is None or (within.start <= min(values) and max(values) < within.stop)
        if is_within and math.isfinite(sum(values)):
            return np.array(array, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        made = array.astype(dtype)
    if dtype.kind == "f":
        if np.count_nonzero(finite := np.isfinite(made)) < made.size:
            raise _wrong(field, array, ~finite, f"it must be finite as {dtype}")
        return made
    if array.dtype != dtype and (lost := (made != array) | ((made < 0) != (array < 0))).any():
        raise _wrong(field, array, lost, f"it must hold {dtype} values")
    if within is not None and (outside := (made < within.start) | (made >= within.stop)).any():
        raise _wrong(field, array, outside, f"it must be from {within.start} to {within.stop - 1}")
    return made


def _wrong(field: str, array: Array, wrong: Array, rule: str) -> ApiError:
    message = f"{describe_first(field[:200], array, wrong)}, but {rule}."
    return ApiError(422, "invalid", message, field)


def require_shape(
    field: str, shape: tuple[int, ...], declared: tuple[int | str, ...], sizes: dict[str, int]
) -> None:
    """Check a shape. `sizes` has the named sizes of earlier arguments, and gains this one's."""
    wanted = [
        sizes.setdefault(x, size) if isinstance(x, str) else x
        for x, size in zip(declared, shape, strict=False)
    ]
    if len(shape) != len(declared) or wanted != list(shape):
        differing = {x: n for x, n, size in zip(declared, wanted, shape, strict=False) if n != size}
        parts = (f"{x}={differing[x]}" if x in differing and x in sizes else x for x in declared)
        rule = ", ".join(map(str, parts))
        raise invalid(field, f"has shape {list(shape)}, but it must be [{rule}].")
