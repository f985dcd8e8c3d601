"""Budgets that bound the memory of all requests together.

A limit on each request is not enough: many requests that each pass it can still exhaust the
machine. So a request reserves memory before it allocates it, and gets a 429 if others hold too
much. A request that is alone is always let through, since waiting would never help it.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable

from hotloop._bridge import compile_program
from hotloop._embedding._gradient import _idle_workers
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

# Programs below this size can't add up to much, since the cache holds only 128.
_LARGE_PROGRAM = 2**22


class Budget:
    """The bytes that all requests hold under one of the limits."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.used, self.lock = name, 0, threading.Lock()
        self.limit: int = getattr(limits, name)

    @property
    def exempt(self) -> int:
        """The most bytes that go uncounted, so that a full budget still lets in a DELETE."""
        return min(2**16, self.limit // 1024)


class Lease:
    """One request's share of a `Budget`."""

    __slots__ = ("_budget", "_closed", "_counted", "_size")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._size, self._counted, self._closed = budget, 0, 0, False

    def add(self, size: int) -> None:
        """Reserve `size` more bytes, or raise a 429."""
        self._resize(self._size + size, may_refuse=True)

    def settle(self, size: int) -> None:
        """Record that the request now holds `size` bytes, which it has already allocated."""
        self._resize(size, may_refuse=False)

    def close(self) -> None:
        """Give everything back. A thread that outlives its request reserves nothing after this."""
        self._closed = True
        self._resize(0, may_refuse=False)

    def _resize(self, size: int, *, may_refuse: bool) -> None:
        budget = self._budget
        is_exempt = size <= budget.exempt
        if is_exempt and not self._counted and may_refuse:
            self._size = size  # Most requests are this small, and the lock would slow them.
            return
        with budget.lock:
            counted = 0 if self._closed or is_exempt else size
            others = budget.used - self._counted
            if may_refuse and counted and others and others + counted > budget.limit:
                message = f"Other requests fill {budget.name}, {budget.limit:,}. Try again shortly."
                raise ApiError(429, "busy", message)
            budget.used, self._counted, self._size = others + counted, counted, size


class Memory:
    """A process's budgets: `buffers` for bodies and replies, and `working` for computation."""

    def __init__(self, limits: Limits) -> None:
        self.buffers = Budget("max_buffered_bytes", limits)
        self.working = Budget("max_working_bytes", limits)
        self.free_transfers = limits.max_transfers  # Each takes a model's size on disk.
        self._programs: dict[Hashable, int] = {}

    def will_run(self, program: Hashable, size: int) -> None:
        """Note a program's working memory, which it keeps for as long as it is cached.

        The caches count programs and not bytes, so a series of small requests with new shapes
        could keep gigabytes each. They are emptied when their programs outgrow the budget.
        """
        if size < _LARGE_PROGRAM:
            return
        with self.working.lock:
            known = self._programs
            if program not in known and sum(known.values()) + size > self.working.limit:
                known.clear()
                _idle_workers.cache_clear()
                compile_program.cache_clear()
            known[program] = size


class Reservation:
    """The memory that one request holds, from its first byte until its reply has been sent."""

    __slots__ = ("_transfers", "buffers", "memory", "working")

    def __init__(self, memory: Memory) -> None:
        self.memory, self._transfers = memory, 0
        self.buffers, self.working = Lease(memory.buffers), Lease(memory.working)

    def take_transfer(self) -> None:
        """Count the request among the checkpoints in transit, or raise a 429."""
        if not self.memory.free_transfers:
            raise ApiError(429, "busy", "max_transfers checkpoints are in transit. Try again.")
        self.memory.free_transfers -= 1
        self._transfers += 1

    def keep_only(self, reply_bytes: int) -> None:
        """Give back all but the reply, once the work is done."""
        self.working.close()
        self.buffers.settle(reply_bytes)

    def close(self) -> None:
        """Give everything back."""
        self.memory.free_transfers += self._transfers
        self._transfers = 0
        self.working.close()
        self.buffers.close()
