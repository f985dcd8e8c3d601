"""The routes that store nothing, and so may run side by side."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from hotloop import embedding_grad
from hotloop._backend import Placement
from hotloop._service.codec import bodies
from hotloop._service.memory import Reservation
from hotloop._service.messages import ApiError, RawRequest, Reply, shutting_down
from hotloop._service.models import fast_path, gradients
from hotloop._service.models.job import Job
from hotloop._service.models.losses import ServedLoss
from hotloop._service.settings import Limits


def require_room_in_queue(length: int, limits: Limits) -> None:
    """Raise a 429 if a queue that holds `length` requests can take no more."""
    if length >= limits.max_queue:
        message = f"{limits.max_queue} requests are waiting, which is max_queue. Try again shortly."
        raise ApiError(429, "busy", message)


def run_first_program(placement: Placement) -> None:
    """Start Julia, and compile and run a tiny program, so that no request has to wait for that."""
    embedding_grad([[0.0]], [[0.0]], [0], [0], [1], **placement._asdict())


class Stateless:
    """A pool of threads for the gradient routes, which include the operator's `losses`."""

    def __init__(
        self, limits: Limits, placement: Placement, losses: Mapping[str, ServedLoss]
    ) -> None:
        self._limits, self._placement, self._losses = limits, placement, losses
        self._fast, self._queued, self._halted = fast_path.FastPath(), 0, False
        self._threads = ThreadPoolExecutor(min(16, max(4, os.cpu_count() or 1)), "hotloop-grad")

    async def warm_up(self) -> None:
        """Run a first program."""
        await asyncio.wrap_future(self._threads.submit(run_first_program, self._placement))

    async def call(self, request: RawRequest, reservation: Reservation) -> Reply:
        """Return the reply to a request, or raise a 429 if too many are waiting."""
        job, signature = Job(request, self._limits, reservation), fast_path.signature(request)
        if signature in self._fast:
            return self._fast.run(self._handle, job, signature)
        require_room_in_queue(self._queued, self._limits)
        self._queued += 1
        try:
            run = asyncio.get_running_loop().run_in_executor
            return await run(self._threads, self._fast.run, self._handle, job, signature)
        finally:
            self._queued -= 1

    def _handle(self, job: Job) -> Reply:
        try:
            if self._halted:
                return shutting_down().reply
            if job.request.operation != "loss_grad":
                return gradients.handle(job, self._placement)
            if (loss := self._losses.get(name := job.request.target)) is None:
                message = f"There is no loss named {name[:80]!r}. GET /v1/losses lists them."
                raise ApiError(404, "not_found", message, "loss")
            return loss.handle(job)
        except Exception as error:
            return bodies.failure(error)

    def halt(self) -> None:
        """Refuse every request that has not begun."""
        self._halted = True

    def close(self) -> None:
        """Wait for the requests that are running."""
        self._threads.shutdown()
