"""The operator's Julia losses."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

import hotloop
from hotloop._arrays import require_finite
from hotloop._errors import DivergenceError, HotloopError, InputError, SetupError
from hotloop._service.code import Code
from hotloop._service.codec import bodies
from hotloop._service.messages import ApiError, Reply
from hotloop._service.models.faults import FaultLog, too_many_programs
from hotloop._service.models.job import Job
from hotloop._service.models.kind import Fields, require_known

_WORK_PER_BYTE = 8  # A guess at the temporaries of a loss and its gradient, for each byte of input.
_WHOLE = (int, bool)
_SEE_LOG = "Its own code threw an error, which is in the server's log."

_Form = tuple[tuple[int, ...], tuple[Hashable, ...]]


class ServedLoss:
    """A loss behind its route. Any number of threads may call `handle`."""

    def __init__(self, name: str, code: Code) -> None:
        try:
            self._loss = hotloop.julia_loss(code.folder / code.source, code.function)
        except (HotloopError, OSError) as error:
            raise HotloopError(f"The loss {name!r} could not load from {code}. {error}") from error
        self.arguments: tuple[str, ...] = self._loss.arguments
        if "wrt" in self.arguments or not 0 < len(set(self.arguments)) == len(self.arguments):
            raise HotloopError(f"{code} needs arguments with names of their own, other than wrt.")
        self._name, self._faults = name, FaultLog(f"Loss {name!r}")
        # The arguments' shapes and types for which there is a program, in the order they came.
        self._forms: dict[_Form, None] = {}
        self._needs_values = False  # of its integer arguments, as it would for a size
        self._compiling = threading.Lock()

    def handle(self, job: Job) -> Reply:
        """Return the loss at a request's arguments, with its gradients."""
        fields = bodies.decode(job.request, job.limits)
        require_known(fields, (*self.arguments, "wrt"), f"an argument of {self._name}")
        wrt = self._wrt(fields)
        values = [_value(x, fields, i in wrt) for i, x in enumerate(self.arguments)]
        sizes = {name: np.asarray(x).nbytes for name, x in zip(self.arguments, values, strict=True)}
        job.require_short_json(size := sum(sizes[self.arguments[i]] for i in wrt))
        job.reserve_reply(size)
        job.reserve_work(_WORK_PER_BYTE * sum(sizes.values()), max(sizes, key=sizes.__getitem__))
        try:
            loss, grads = self._evaluate(values, wrt, job)
        except SetupError:
            raise
        except HotloopError as error:
            raise self._failure(error, values) from error
        if not all(np.isfinite(x).all() for x in (loss, *grads)):
            raise DivergenceError("The loss or a gradient is not finite at these arguments.")
        named = {self.arguments[i]: x for i, x in zip(wrt, grads, strict=True)}
        if np.ndim(loss):
            raise ApiError(422, "failed", f"{self._name}() returns an array, and not a number.")
        return job.reply({"loss": loss, "grads": named})

    def _wrt(self, fields: Fields) -> list[int]:
        """Return the positions of the arguments whose gradients are asked for."""
        if (given := fields.get("wrt")) is None:
            kinds = [np.asarray(fields.get(x, 0)).dtype.kind for x in self.arguments]
            return [i for i, kind in enumerate(kinds) if kind == "f"]
        items = given.tolist() if isinstance(given, np.ndarray) else given
        positions = set()
        for item in items if type(items) is list else [items]:
            if type(item) is int and 0 <= item < len(self.arguments):
                positions.add(item)
            elif type(item) is str and item in self.arguments:
                positions.add(self.arguments.index(item))
            else:
                raise InputError(
                    f"wrt holds {item!r:.80}, but it must list arguments by name, or by position "
                    f"from 0. Those are {', '.join(self.arguments)}."
                )
        return sorted(positions)

    def _evaluate(self, values: list[Any], wrt: list[int], job: Job) -> Any:
        """Evaluate the loss, with one program for all values of its integers if it can have one."""
        as_data = [np.asarray(x) if type(x) in _WHOLE else x for x in values]
        has_whole = any(type(x) in _WHOLE for x in values)
        if not (has_whole and self._needs_values):
            try:
                return self._counted(as_data, wrt, job)
            except InputError:
                if not has_whole or _form(as_data, wrt) in self._forms:
                    raise
        result = self._counted(values, wrt, job)
        self._needs_values = True
        return result

    def _counted(self, values: list[Any], wrt: list[int], job: Job) -> Any:
        """Evaluate the loss. Arguments of a new form count against the limit if they compile."""
        if (form := _form(values, wrt)) in self._forms:
            return self._run(values, wrt)
        with self._compiling:
            if form not in self._forms and len(self._forms) >= job.limits.max_programs:
                raise too_many_programs(self._name, job.limits, self._unusual(values) or "wrt")
            try:
                result = self._run(values, wrt)
            except InputError as error:
                if self._was_compiled(error, values, wrt):
                    self._forms[form] = None
                raise
            self._forms[form] = None
            return result

    def _run(self, values: list[Any], wrt: list[int]) -> Any:
        return self._loss.value_and_grad(*values, wrt=wrt) if wrt else (self._loss(*values), ())

    def _was_compiled(self, error: InputError, values: list[Any], wrt: list[int]) -> bool:
        """Whether a failure came from a program, which only ids that are out of range can cause."""
        are_ids = [isinstance(x, np.ndarray) and x.dtype.kind == "i" for x in values]
        if getattr(error, "argument", None) in set(itertools.compress(self.arguments, are_ids)):
            return True
        if not any(are_ids):
            return False
        try:
            self._run(
                [np.ones_like(x) if y else x for x, y in zip(values, are_ids, strict=True)], wrt
            )
        except InputError:
            return False
        return True

    def _failure(self, error: HotloopError, values: list[Any]) -> ApiError:
        reason: str | None = getattr(error, "reason", None)
        self._faults.report(error, re.sub(r"\d+", "", reason or ""))
        pairs = zip(self.arguments, map(np.asarray, values), strict=True)
        given = ", ".join(f"{name} is {x.dtype}{list(x.shape)}" for name, x in pairs)
        message = f"{self._name}() failed, where {given}. {reason or _SEE_LOG}"
        field = getattr(error, "argument", None) or self._unusual(values)
        if field is None and len(self.arguments) == 1:
            (field,) = self.arguments
        return ApiError(422, "invalid", message, field)

    def _unusual(self, values: list[Any]) -> str | None:
        """Return the first argument that differs from the most similar ones that compiled."""
        new = _form(values, [])[1]
        differing = [
            [name for name, a, b in zip(self.arguments, new, old, strict=True) if a != b]
            for _, old in list(self._forms)
        ]
        fewest = min(differing, key=len) if differing else []
        return fewest[0] if fewest else None


def _form(values: list[Any], wrt: list[int]) -> _Form:
    """Return all that selects a program. A Python integer is compiled in, and a float is not."""

    def form_of(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.dtype.name, value.shape
        return type(value), value if type(value) in _WHOLE else None

    return tuple(wrt), tuple(map(form_of, values))


def _value(name: str, fields: Fields, takes_gradient: bool) -> Any:
    """Return an argument as an array of one of a few types, or as a Python number."""
    if name not in fields:
        raise ApiError(422, "invalid", f"{name} is missing.", name)
    value = fields[name]
    if not isinstance(value, np.ndarray | int | float) or (array := np.asarray(value)).dtype == "O":
        raise ApiError(422, "invalid", f"{name} must be a number, or an array of them.", name)
    kind = array.dtype.kind
    if kind == "f":
        array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    elif takes_gradient:  # JSON may write 1.0 as 1.
        array = array.astype(np.float64)
    elif kind != "b":
        if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
            raise ApiError(422, "invalid", f"{name} holds an integer beyond int64.", name)
        array = array.astype(np.int64, copy=False)
    try:
        require_finite(name, array)
    except InputError as error:
        raise ApiError(422, "invalid", str(error), name) from error
    return array if isinstance(value, np.ndarray) else array.item()
