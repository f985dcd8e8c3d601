"""A request while it is handled: its memory, its progress, and whether it has been told to stop."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from hotloop._errors import DivergenceError
from hotloop._service.codec import bodies
from hotloop._service.memory import Reservation
from hotloop._service.messages import BINARY, JSON, ApiError, RawRequest, Reply
from hotloop._service.settings import Limits

T = TypeVar("T")

_RUN_SECONDS, _MOST_GROWTH = 0.2, 64
_JSON_PER_BYTE = 6  # A float32 takes about 22 characters.
_STEP_NUMBER = re.compile(r"(?<=at step )\d+")


class StoppedError(ApiError):
    """An update was stopped early. Its finished steps are kept."""

    def __init__(self, cause: str, done: int, total: int) -> None:
        message = f"Stopped by {cause} after {done:,} of {total:,} steps. Those steps stand."
        super().__init__(409, "stopped", message, finished_steps=done)


class Job:
    """One request. A worker thread runs it, while the event loop may read and set two attributes.

    Attributes:
        progress: The steps done and the steps asked for, once an update has begun.
        stopped_by: Set it to the cause, such as "DELETE", to end `run_steps` early.

    The model tells its owner about the request through three more:
        only_drew: It changed nothing but a random generator, which is not worth a sync.
        may_wait: One like it might wait, as for a disk, and so must not run on the event loop.
        pace: The steps of a short run. `run_steps` starts with so many, and leaves a better guess.
    """

    def __init__(self, request: RawRequest, limits: Limits, reservation: Reservation) -> None:
        self.request, self.limits, self.reservation = request, limits, reservation
        self.progress: tuple[int, int] | None = None
        self.stopped_by: str | None = None
        self.only_drew = self.may_wait = False
        self.pace = 1

    def reserve_work(self, size: int, field: str, program: Hashable = None) -> None:
        """Reserve working memory for a batch, or raise an error that blames `field`.

        `program` identifies the compiled program that will keep that memory, if there is one.
        """
        self.limits.require("max_model_bytes", size, field, "Split the batch.")
        self.reservation.working.add(size)
        if program is not None:
            self.reservation.memory.will_run(program, size)

    def reserve_reply(self, array_bytes: int) -> None:
        """Reserve memory for a reply with so many bytes of arrays, before they are computed."""
        is_json = self.request.accept == JSON
        self.reservation.buffers.add(array_bytes * (_JSON_PER_BYTE if is_json else 1))

    def require_short_json(self, array_bytes: int) -> None:
        """Refuse a long reply in JSON. Writing it would hold the GIL, and stall other requests."""
        if self.request.accept == JSON:
            self.limits.require("max_json_bytes", array_bytes, "Accept", f"Ask for {BINARY}.")

    def reply(self, result: Mapping[str, Any] | None) -> Reply:
        """Return an operation's result in the format that the request asked for."""
        return Reply(204) if result is None else bodies.encode_arrays(result, self.request.accept)

    def report(self, done: int, total: int) -> None:
        """Publish an update's progress, or raise `StoppedError` if it has been told to stop.

        Call it before reserving memory, too: a 429 would make a client repeat a stopped update.
        """
        self.progress = done, total
        if self.stopped_by is not None:
            raise StoppedError(self.stopped_by, done, total)

    def run_steps(self, total: int, run: Callable[[int, int], T]) -> list[T]:
        """Call `run(start, end)` over `total` steps in short runs, and return its results.

        Each run is sized from the speed of the last to take about `_RUN_SECONDS`, so a stop takes
        effect that soon. A model gives the same bits however its steps are split.
        """
        results: list[T] = []
        done = 0
        while done < total or not results:
            self.report(done, total)
            end, began = min(total, done + self.pace), time.perf_counter()
            try:
                results.append(run(done, end))
            except DivergenceError as error:
                raise _counted_from(done, error) from error
            fitting = (end - done) * _RUN_SECONDS / max(time.perf_counter() - began, 1e-9)
            done, self.pace = end, max(1, min(int(fitting), self.pace * _MOST_GROWTH))
        self.progress = done, total
        return results


def _counted_from(start: int, error: DivergenceError) -> DivergenceError:
    """Return `error` with its step counted from the start of the request, and not of the run."""
    return DivergenceError(_STEP_NUMBER.sub(lambda x: str(start + int(x[0])), str(error), count=1))
