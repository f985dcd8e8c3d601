"""One fused method of an operator's model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from hotloop._errors import HotloopError
from hotloop._fuse.allowance import TooManyProgramsError, most_programs
from hotloop._fuse.fused import Fused
from hotloop._service.codec import bodies
from hotloop._service.messages import JSON, ApiError
from hotloop._service.models.faults import FaultLog, too_many_programs
from hotloop._service.models.job import Job, StoppedError
from hotloop._service.models.kind import Fields, Result
from hotloop._service.own import blame
from hotloop._service.own.arguments import arguments_of, invalid
from hotloop._service.own.call import Call, Habits, joined, reply_fields

_WORK_PER_BYTE = 4  # The arguments are copied, and a step's own temporaries can only be guessed.
_MOST_READINGS = 8
_AT_STEP = re.compile(r"\(\) stopped at step (\d+)")


def methods_of(model: object) -> dict[str, Fused]:
    """Return an object's public methods and attributes that `hotloop.fuse` wraps."""
    names = (x for x in dir(model) if not x.startswith("_"))
    fused = (x for x in names if isinstance(inspect.getattr_static(model, x, None), Fused))
    return {name: getattr(model, name) for name in fused}


class Method:
    """Takes a request's steps. `undo` puts the whole model back as it was before the request."""

    def __init__(
        self, name: str, fused: Fused, owner: object, habits: Habits, undo: Callable[[], None]
    ) -> None:
        self.name, self.fused, self._undo = name, fused, undo
        try:
            self._arguments = arguments_of(fused.__wrapped__, owner)
        except HotloopError as error:
            raise HotloopError(f"The method {name} can't be served. {error}") from error
        parameters = inspect.signature(fused.__wrapped__).parameters.values()
        self._positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._floats: set[str] = set()
        self._habits = habits._replace(floats=self._floats)
        self._faults = FaultLog(f"Method {name!r}")
        # The `Call.forms` of the requests that worked, and the `Job.pace` of each.
        self._accepted: dict[Hashable, Mapping[str, Hashable]] = {}
        self._paces: dict[Hashable, int] = {}

    def described(self) -> dict[str, Any]:
        """Return the method as its model's description lists it."""
        function = self.fused.__wrapped__
        summary = inspect.getdoc(function) or "" if inspect.isroutine(function) else ""
        arguments = {name: x.described() for name, x in self._arguments.items()}
        return {"summary": summary.partition("\n")[0], "arguments": arguments}

    def take(self, fields: Fields, job: Job) -> Result:
        """Take a request's step or steps. An error undoes them all, unless it is a stop.

        Whole numbers that declare no dtype are taken for ids. They may instead be floats, which
        JSON can write with no point, so a failure over a dtype is tried again with those as floats.
        """
        is_run, readings = job.request.operation == "run", [self._habits]
        failures: list[tuple[BaseException, blame.Diagnosis, ApiError]] = []
        while readings and len(failures) < _MOST_READINGS:
            call = Call(self._arguments, fields, is_run, habits := readings.pop())
            try:
                result = self._attempt(call, job, is_first=not failures)
                # Only a field that has failed as integers is read as floats from now on.
                self._floats.update(habits.floats)
                return result
            except ApiError:
                raise
            except (Exception, SystemExit) as error:
                self._undo()
                found = blame.diagnose(error, self.fused.__wrapped__, call, self._accepted.values())
                failures.append((error, found, self._failure(error, found, call, job)))
            if not found.is_about_dtype:
                del failures[:-1]
                break
            guessed = [x for x in reversed(found.suspects) if x in call.guessed]
            readings += [habits._replace(floats={*habits.floats, x}) for x in guessed]
        cause, found, refusal = failures[0]
        self._faults.report(cause, (type(cause).__name__, found.line))
        failures.clear()  # Their tracebacks hold this frame.
        raise refusal

    def _attempt(self, call: Call, job: Job, *, is_first: bool) -> Result:
        form = tuple(call.forms.items())
        if form not in self._accepted and len(self._accepted) >= job.limits.max_programs:
            raise too_many_programs(self.name, job.limits, self._unusual(call))
        if is_first:
            _reserve(call, job)
        token = most_programs.set(job.limits.max_programs)
        try:
            is_run = job.request.operation == "run"
            result = self._run(call, form, job) if is_run else self._call(call, job)
        except StoppedError:
            raise
        except ApiError:
            self._undo()
            raise
        except TooManyProgramsError as error:
            self._undo()
            raise too_many_programs(self.name, job.limits, self._unusual(call)) from error
        finally:
            most_programs.reset(token)
        self._accepted.setdefault(form, call.forms)
        return result

    def _spread(self, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Pass by position what can be, which makes the cheapest call."""
        args = []
        for name in self._positional:
            if name not in values:
                break
            args.append(values.pop(name))
        return args, values

    def _call(self, call: Call, job: Job) -> Result:
        args, kwargs = self._spread(call.values())
        result = reply_fields(self.fused(*args, **kwargs))
        _require_room_for(result, 1, job, "body")
        return result

    def _run(self, call: Call, form: Hashable, job: Job) -> Result:
        total, counter = call.steps

        def run(start: int, end: int) -> Result:
            args, kwargs = self._spread(call.values(slice(start, end)))
            if "steps" in kwargs:
                raise invalid("steps", "is a keyword of this method, which `run` can't pass on.")
            result = reply_fields(self.fused.run(*args, steps=end - start, **kwargs))
            if not start:
                _require_room_for(result, total / end, job, counter)
            return result

        # Numbers can decide how long a step takes, so only a form that has none keeps its pace.
        job.pace = 1 if {int, float} & set(call.forms.values()) else self._paces.get(form, 1)
        result: Result = joined(job.run_steps(total, run))
        self._paces[form] = job.pace
        return result

    def _unusual(self, call: Call) -> str | None:
        """Return a field that no accepted request had in its present form, or else a number."""
        known = self._accepted.values()
        new = (n for n, x in call.forms.items() if all(old.get(n) != x for old in known))
        numbers = (name for name, form in call.forms.items() if form in (int, float))
        return next(new, None) or next(numbers, None)

    def _failure(
        self, error: BaseException, found: blame.Diagnosis, call: Call, job: Job
    ) -> ApiError:
        where = ""
        if job.progress is not None and (step := _AT_STEP.search(str(error))):
            where = f" at step {job.progress[0] + int(step[1]):,}"
        message = f"{self.name}() failed{where}, and nothing was changed: {found.reason}."
        if not found.suspects:
            return ApiError(422, "failed", f"{message} The server's log has more.")
        suspects = (_shown(name, call) for name in found.suspects)
        return ApiError(
            422, "invalid", f"{message} Check {', '.join(suspects)}.", found.suspects[0]
        )


def _shown(field: str, call: Call) -> str:
    form = call.forms[field]
    return f"{field} ({form[0]}{list(form[1])})" if isinstance(form, tuple) else field


def _reserve(call: Call, job: Job) -> None:
    steps, counter = call.steps
    if job.request.operation == "run":
        job.limits.require("max_steps", steps, counter, "Send several requests.")
        job.report(0, steps)
    if sizes := {field: tensor.nbytes for field, tensor in call.tensors.items()}:
        total = sum(sizes.values())
        job.reserve_work(total + _WORK_PER_BYTE * total // steps, max(sizes, key=sizes.__getitem__))


def _require_room_for(result: Result, times: float, job: Job, field: str) -> None:
    """Check and reserve a reply that is so many `times` the size of `result`."""
    size = round(bodies.array_bytes(result or {}) * times)
    limit = "max_json_bytes" if job.request.accept == JSON else "max_body_bytes"
    job.limits.require(limit, size, field, "The reply would be too large. Ask for less at a time.")
    job.reserve_reply(size)
