"""The operator's Julia losses."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

import hotloop
from hotloop._arrays import Array, require_finite
from hotloop._errors import DivergenceError, HotloopError, InputError, InputTypeError
from hotloop._service.code import Code
from hotloop._service.codec import bodies
from hotloop._service.messages import ApiError, Reply
from hotloop._service.models.faults import FaultLog, too_many_programs
from hotloop._service.models.job import Job
from hotloop._service.models.kind import Fields, require_known

_WORK_PER_BYTE = 8  # A guess at the temporaries of a loss and its gradient, for each byte of input.


class ServedLoss:
    """A loss behind its route. Any number of threads may call `handle`."""

    def __init__(self, name: str, code: Code) -> None:
        try:
            self._loss = hotloop.julia_loss(code.folder / code.source, code.function)
        except (HotloopError, OSError) as error:
            raise HotloopError(f"The loss {name!r} could not load from {code}. {error}") from error
        self.arguments: tuple[str, ...] = self._loss.arguments
        if "wrt" in self.arguments:
            raise HotloopError(f"{code} has an argument named wrt, which requests need. Rename it.")
        self._name, self._faults = name, FaultLog(f"Loss {name!r}")
        # The arguments' shapes and types for which there is a program, in the order they came.
        self._forms: dict[Hashable, None] = {}
        self._compiling = threading.Lock()

    def handle(self, job: Job) -> Reply:
        """Return the loss at a request's arguments, with its gradients."""
        fields = bodies.decode(job.request, job.limits)
        require_known(fields, (*self.arguments, "wrt"), f"an argument of {self._name}")
        wrt = self._wrt(fields)
        values = [_value(x, fields, i in wrt) for i, x in enumerate(self.arguments)]
        arrays = list(map(np.asarray, values))
        job.require_short_json(size := sum(arrays[i].nbytes for i in wrt))
        job.reserve_reply(size)
        largest = max(range(len(arrays)), key=lambda i: arrays[i].nbytes, default=None)
        if largest is not None:
            work = _WORK_PER_BYTE * sum(x.nbytes for x in arrays)
            job.reserve_work(work, self.arguments[largest])
        form = tuple(wrt), tuple((x.dtype, x.shape) for x in arrays)
        if form in self._forms:
            loss, grads = self._evaluate(values, wrt, arrays)
        else:
            loss, grads = self._compile(form, values, wrt, arrays, job)
        if not all(np.isfinite(x).all() for x in (loss, *grads)):
            raise DivergenceError("The loss or a gradient is not finite at these arguments.")
        named = {self.arguments[i]: x for i, x in zip(wrt, grads, strict=True)}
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

    def _compile(
        self, form: Hashable, values: list[Any], wrt: list[int], arrays: list[Array], job: Job
    ) -> Any:
        """Evaluate the loss for a new `form`, which counts against the limit if it compiles."""
        with self._compiling:
            if form not in self._forms and len(self._forms) >= job.limits.max_programs:
                raise too_many_programs(self._name, job.limits, self._unusual(arrays) or "wrt")
            before = self._loss.compilations
            try:
                return self._evaluate(values, wrt, arrays)
            finally:
                if self._loss.compilations > before:
                    self._forms[form] = None

    def _evaluate(self, values: list[Any], wrt: list[int], arrays: list[Array]) -> Any:
        try:
            return self._loss.value_and_grad(*values, wrt=wrt)
        except (InputError, InputTypeError) as error:
            reason: str | None = getattr(error, "reason", None)
            self._faults.report(error, reason or "its own code threw")
            field = getattr(error, "argument", None) or self._unusual(arrays)
            pairs = zip(self.arguments, arrays, strict=True)
            given = ", ".join(f"{name} is {x.dtype}{list(x.shape)}" for name, x in pairs)
            reason = reason or "Its own code threw an error, which is in the server's log."
            message = f"{self._name}() failed, where {given}. {reason}"
            raise ApiError(422, "invalid", message, field) from error

    def _unusual(self, arrays: list[Array]) -> str | None:
        """Return the first argument that differs from the most similar ones that compiled."""
        forms: list[Any] = list(self._forms)
        differing = [
            [n for n, x, old in zip(self.arguments, arrays, form, strict=True) if _differs(x, old)]
            for _, form in forms
        ]
        return next(iter(min(differing, key=len, default=[])), None)


def _differs(array: Array, form: object) -> bool:
    return (array.dtype, array.shape) != form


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
