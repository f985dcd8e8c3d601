"""Deciding where a call runs, and how many may wait."""

from __future__ import annotations

import asyncio
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hotloop import embedding_grad
from hotloop._backend import Placement
from hotloop._bridge import compile_program
from hotloop._service import gradients, tensors
from hotloop._service.messages import BINARY, Call, Refusal, Reply
from hotloop._service.settings import Limits

_QUICK_SECONDS, _SMALL_BYTES, _MOST_SHAPES = 1e-3, 2**17, 16
_READS = frozenset({"act", "grad", "embedding_grad"})


class Queue:
    """Counts the calls that wait or run."""

    def __init__(self, most: int) -> None:
        self.length, self._most = 0, most

    def join(self) -> None:
        if self.length >= self._most:
            message = f"{self._most} requests are waiting, which is max_queue. Try again shortly."
            raise Refusal(429, "busy", message)
        self.length += 1

    def leave(self) -> None:
        self.length -= 1


class Quick:
    """The calls that may run on the event loop, since a trip to a thread costs more than they do.

    A call qualifies if one of the same shape was just quick, and nothing has been compiled since,
    which might have pushed its program out of the cache.
    """

    def __init__(self) -> None:
        self._shapes: set[object] = set()

    @staticmethod
    def shape(call: Call) -> object:
        small = call.content_type == BINARY and len(call.body) < _SMALL_BYTES
        if small and call.operation in _READS and (signature := tensors.signature(call.body)):
            return call.operation, call.accept, signature, compile_program.cache_info().misses
        return None

    def __contains__(self, shape: object) -> bool:
        return shape in self._shapes

    def run(self, handle: Callable[[Call], Reply], call: Call, shape: object) -> Reply:
        start = time.thread_time()  # which leaves out waiting for the GIL
        reply = handle(call)
        quick = time.thread_time() - start < _QUICK_SECONDS
        if len(self._shapes) > _MOST_SHAPES or call.operation == "delete":
            self._shapes.clear()
        if shape and quick and reply.status == 200 and not reply.replayed:
            self._shapes.add(shape)
        else:
            self._shapes.discard(shape)
        return reply


class Stateless:
    """Runs the routes that keep nothing."""

    def __init__(self, limits: Limits, placement: Placement) -> None:
        self._handle = functools.partial(gradients.handle, limits=limits, placement=placement)
        self._gradient = functools.partial(embedding_grad, **placement._asdict())
        self._queue, self._quick = Queue(limits.max_queue), Quick()
        self._threads = ThreadPoolExecutor(min(16, max(4, os.cpu_count() or 1)), "hotloop-grad")

    async def warm_up(self) -> None:
        """Start Julia, and compile and run a first program."""
        arguments = [[0.0]], [[0.0]], [0], [0], [1]
        await asyncio.wrap_future(self._threads.submit(self._gradient, *arguments))

    async def call(self, call: Call) -> Reply:
        if (shape := Quick.shape(call)) in self._quick:
            return self._quick.run(self._handle, call, shape)
        self._queue.join()
        try:
            run = asyncio.get_running_loop().run_in_executor
            return await run(self._threads, self._quick.run, self._handle, call, shape)
        finally:
            self._queue.leave()

    def close(self) -> None:
        self._threads.shutdown()
