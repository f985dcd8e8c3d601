"""Deciding where a call runs, and how many may wait."""

from __future__ import annotations

import asyncio
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from hotloop import embedding_grad
from hotloop._service import gradients
from hotloop._service.messages import BINARY, Call, Refusal, Reply
from hotloop._service.settings import Limits

_QUICK_SECONDS, _SMALL_BYTES, _MOST_SHAPES = 1e-3, 2**17, 16
_READS = frozenset({"act", "grad", "embedding_grad"})


class Queue:
    """Counts the calls that wait or run."""

    def __init__(self, most: int) -> None:
        self.length, self._most = 0, most

    def join(self) -> Self:
        if self.length >= self._most:
            message = f"{self._most} requests are waiting, which is max_queue. Try again shortly."
            raise Refusal(429, "busy", message)
        self.length += 1
        return self

    def leave(self) -> None:
        self.length -= 1


def _shape(call: Call) -> tuple[str, str, bytes] | None:
    if call.operation in _READS and call.content_type == BINARY and len(call.body) < _SMALL_BYTES:
        end = 8 + int.from_bytes(call.body[:8], "little")
        return call.operation, call.accept, call.body[:end]
    return None


class Quick:
    """The calls that may run on the event loop, since a trip to a thread costs more than they do.

    A call qualifies if one with the same header, and so the same program, was just quick. Anything
    slow may have compiled and pushed that program out of its cache, so it clears the list.
    """

    def __init__(self) -> None:
        self._shapes: set[object] = set()

    def __contains__(self, call: Call) -> bool:
        return _shape(call) in self._shapes

    def run(self, handle: Callable[[Call], Reply], call: Call) -> Reply:
        start = time.perf_counter()
        reply = handle(call)
        slow = time.perf_counter() - start > _QUICK_SECONDS
        if slow or len(self._shapes) > _MOST_SHAPES or call.operation == "delete":
            self._shapes.clear()
        elif reply.status == 200 and not reply.replayed and (shape := _shape(call)):
            self._shapes.add(shape)
        return reply


class Stateless:
    """Runs the routes that keep nothing."""

    def __init__(self, limits: Limits) -> None:
        self._handle = functools.partial(gradients.handle, limits=limits)
        self._queue, self._quick = Queue(limits.max_queue), Quick()
        self._threads = ThreadPoolExecutor(min(16, max(4, os.cpu_count() or 1)), "hotloop-grad")

    async def warm_up(self) -> None:
        """Start Julia, and compile and run a first program."""
        arguments = [[0.0]], [[0.0]], [0], [0], [1]
        await asyncio.wrap_future(self._threads.submit(embedding_grad, *arguments))

    async def call(self, call: Call) -> Reply:
        if not self._queue.length and call in self._quick:
            return self._quick.run(self._handle, call)
        self._queue.join()
        try:
            run = asyncio.get_running_loop().run_in_executor
            return await run(self._threads, self._quick.run, self._handle, call)
        finally:
            self._queue.leave()

    def close(self) -> None:
        self._threads.shutdown()
