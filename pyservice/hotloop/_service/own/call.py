"""A request's values as the arguments of a fused method, and its result as a reply's arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._arrays import Array
from hotloop._each import Each
from hotloop._service.messages import ApiError
from hotloop._service.models.kind import Fields, require_known
from hotloop._service.own.arguments import (
    EMPTY,
    Argument,
    checked_array,
    checked_plain,
    invalid,
    require_shape,
)

_INT64, _ANY = np.dtype(np.int64), Argument()


class Habits(NamedTuple):
    """What is assumed of the tensors that declare no dtype."""

    float_dtype: np.dtype[Any]
    device: torch.device | None  # unless it is the CPU
    floats: Collection[str]  # the fields that take floats, though JSON may write 1.0 as 1


class _Group(NamedTuple):
    build: Any
    fields: dict[str, Any]


class Call:
    """A body's values, checked. With `is_run`, its arrays have a first axis of `steps`.

    Attributes:
        tensors: Those among the arguments, by field.
        forms: By field, all that selects a program: a tensor's dtype and one step's shape, a flag
            or a text, or the type of a number.
        guessed: The fields that were read as integers only because they look so.
    """

    def __init__(
        self, arguments: Mapping[str, Argument], fields: Fields, is_run: bool, habits: Habits
    ) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.forms: dict[str, Any] = {}
        self.guessed: list[str] = []
        self._is_run, self._habits, self._sizes = is_run, habits, dict[str, int]()
        self._steps, self._counter = 0, "steps"  # and the field that gave that number
        if is_run and "steps" not in arguments and "steps" in fields:
            fields = dict(fields)
            if (steps := fields.pop("steps")) is not None:
                if type(steps) is not int or steps < 1:
                    raise invalid("steps", f"is {steps!r:.80}, but it must be an integer from 1.")
                self._steps = steps
        self._values = self._group("", fields, arguments)
        if is_run and not self._steps:
            raise invalid("steps", "is missing, and no array has a first axis that counts them.")

    @property
    def steps(self) -> tuple[int, str]:
        """The number of steps, and the field that gave it."""
        return self._steps or 1, self._counter

    def values(self, steps: slice | None = None) -> dict[str, Any]:
        """Return the arguments by name: all of a single call's, or those of some `steps`."""
        return {name: _built(x, steps) for name, x in self._values.items()}

    def _group(self, prefix: str, given: Fields, arguments: Mapping[str, Argument]) -> Any:
        if not given.keys() <= arguments.keys():
            known = [prefix + name for name in arguments]
            require_known((prefix + name for name in given), known, "an argument of this method")
        values = {}
        for name, argument in arguments.items():
            if name in given:
                values[name] = self._value(prefix + name, given[name], argument)
            elif argument.default is EMPTY:
                raise invalid(prefix + name, "is missing.")
        return values

    def _value(self, field: str, value: Any, argument: Argument) -> Any:
        kind = argument.kind
        if value is None and (argument.nullable or kind == "any"):
            return None
        if isinstance(value, dict) and kind in ("group", "any"):
            fields = self._group(f"{field}/", value, argument.fields or dict.fromkeys(value, _ANY))
            # safetensors has no lists, so the items of one are numbered.
            is_listed = kind == "any" and fields.keys() == set(map(str, range(len(fields))))
            return _Group(tuple if is_listed and fields else argument.build, fields)
        if kind == "group":
            raise invalid(field, "must be an object of named arrays.")
        is_array = isinstance(value, np.ndarray)
        if kind == "tensor" or (is_array and kind == "any"):
            return self._tensor(field, value, argument)
        if is_array and self._is_run and value.ndim == 1:
            self._count(field, value.shape)
            values = tuple(checked_plain(field, x, argument) for x in value.tolist())
            self.forms[field] = Each
            return Each(values)
        value = checked_plain(field, value, argument)
        self.forms[field] = value if type(value) in (bool, str) else type(value)
        return value

    def _count(self, field: str, shape: tuple[int, ...]) -> None:
        if not shape or not shape[0]:
            raise invalid(field, f"has shape {list(shape)}, but it needs a first axis of steps.")
        if not self._steps:
            self._steps, self._counter = shape[0], field
        if shape[0] != (steps := self._steps):
            raise invalid(field, f"has {shape[0]:,} steps, but {self._counter} gives {steps:,}.")

    def _tensor(self, field: str, value: Any, argument: Argument) -> torch.Tensor:
        if not isinstance(value, np.ndarray):
            if type(value) not in (int, float, bool):
                raise invalid(field, "must be a number, or an array of them.")
            value = np.asarray(checked_plain(field, value, _ANY))
        if self._is_run:
            self._count(field, value.shape)
        shape = value.shape[self._is_run :]
        if argument.shape is not None:
            require_shape(field, shape, argument.shape, self._sizes)
        if not value.size:
            raise invalid(field, f"has shape {list(value.shape)}, but it must not be empty.")
        dtype = self._dtype(field, value) if argument.dtype is None else argument.dtype
        tensor = torch.from_numpy(checked_array(field, value, dtype, argument.within))
        if self._habits.device is not None:
            tensor = tensor.to(self._habits.device)
        self.tensors[field], self.forms[field] = tensor, (dtype, shape)
        return tensor

    def _dtype(self, field: str, array: Array) -> np.dtype[Any]:
        if array.dtype.kind == "b" or array.dtype == np.uint8:
            return array.dtype
        if array.dtype.kind == "f" or field in self._habits.floats:
            return self._habits.float_dtype
        self.guessed.append(field)
        return _INT64


def _built(value: Any, steps: slice | None) -> Any:
    if type(value) is _Group:
        fields = {name: _built(x, steps) for name, x in value.fields.items()}
        if value.build is tuple:
            return tuple(fields[str(i)] for i in range(len(fields)))
        return value.build(**fields)
    if steps is not None and isinstance(value, torch.Tensor):
        return value[steps]
    return Each(value.values[steps]) if steps is not None and type(value) is Each else value


def reply_fields(result: object) -> dict[str, Any] | None:
    """Return a method's result as arrays: under a dict's own names, and otherwise as "result"."""
    arrays = _arrays(result)
    return arrays or None if type(arrays) is dict or arrays is None else {"result": arrays}


def _arrays(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = value.to_dense() if value.is_sparse else value
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
    if isinstance(value, int | float | np.ndarray | np.generic):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
    elif value is None:
        return None
    elif dataclasses.is_dataclass(value):
        return _arrays({x.name: getattr(value, x.name) for x in dataclasses.fields(value)})
    elif hasattr(value, "_asdict"):
        return _arrays(value._asdict())
    elif hasattr(value, "items"):
        return {str(key): x for key, item in value.items() if (x := _arrays(item)) is not None}
    elif isinstance(value, list | tuple):
        return tuple(np.zeros(0) if (x := _arrays(item)) is None else x for item in value)
    message = f"The method returns a {type(value).__name__}, but a reply holds only numbers."
    raise ApiError(422, "failed", f"{message} Nothing was changed.")


def joined(parts: list[Any]) -> Any:
    """Return one result of those that `reply_fields` gave for consecutive runs of steps."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(set(map(_outline, parts))) > 1:
        message = "The method's steps gave results of different forms. Nothing was changed."
        raise ApiError(422, "failed", message)
    if type(first) is dict:
        return {name: joined([x[name] for x in parts]) for name in first}
    if type(first) is tuple:
        return tuple(joined(list(items)) for items in zip(*parts, strict=True))
    return first if first is None else np.concatenate(parts)


def _outline(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return part.shape[1:]
    return type(part), frozenset(part) if type(part) is dict else len(part or ())
