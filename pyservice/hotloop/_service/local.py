"""Models that live in this process."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from hotloop._errors import HotloopError
from hotloop._service.messages import Call, Reply
from hotloop._service.owner import Owner
from hotloop._service.settings import Settings
from hotloop._service.workers import Queue, Quick

# Deleted models whose idempotency keys are remembered.
_MOST_DELETED = 256


def lock_folder(folder: Path) -> BinaryIO:
    """Hold `folder` until the result is closed, or the process ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / "lock").open("ab")
    except OSError as error:
        raise HotloopError(f"{folder} can't be the state folder: {error.strerror}.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        message = f"Another server is using {folder}. Stop it, or choose another folder."
        raise HotloopError(message) from error
    return file


class _Seat:
    def __init__(self, owner: Owner, most_waiting: int) -> None:
        self.owner, self.turn = owner, asyncio.Lock()
        self.queue, self.quick = Queue(most_waiting), Quick()

    def run(self, call: Call) -> Reply:
        return self.quick.run(self.owner.handle, call, Quick.shape(call))

    def at_once(self, call: Call) -> Reply | None:
        if (shape := Quick.shape(call)) in self.quick and not self.owner.writes_soon:
            return self.quick.run(self.owner.handle, call, shape)
        return None


class LocalModels:
    """A `Models` whose owners run in threads, with their folders under `state_dir/models`."""

    def __init__(self, settings: Settings) -> None:
        self._limits, self._root = settings.limits, settings.state_dir
        self._placement = settings.placement
        self._seats: dict[str, _Seat] = {}
        self._lock: BinaryIO | None = None
        self._creating = asyncio.Lock()
        # A thread for every model, so that long updates can't keep another waiting.
        self._threads = ThreadPoolExecutor(self._limits.max_models + 8, "hotloop-model")

    def open(self) -> None:
        """Lock the state folder and read it, unless that is done."""
        if self._root is not None and self._lock is None:
            self._lock = lock_folder(self._root)
            journals = sorted(self._root.glob("models/*/journal"), key=lambda x: x.stat().st_mtime)
            for journal in journals:
                try:
                    self._seat(journal.parent.name)
                except OSError as error:
                    raise HotloopError(f"Could not read {journal}: {error.strerror}.") from error

    async def start(self) -> None:
        self.open()

    async def close(self) -> None:
        self._threads.shutdown()
        for seat in self._seats.values():
            seat.owner.close()
        if self._lock is not None:
            self._lock.close()

    async def names(self) -> list[str]:
        return sorted(name for name, seat in self._seats.items() if seat.owner.size)

    def _folder(self, name: str) -> Path | None:
        return None if self._root is None else self._root / "models" / name

    def _seat(self, name: str) -> _Seat:
        owner = Owner(name, self._folder(name), self._limits, self._placement)
        return self._seats.setdefault(name, _Seat(owner, self._limits.max_queue))

    async def call(self, name: str, call: Call) -> Reply:
        seat = self._seats.get(name) or self._seat(name)
        if not seat.queue.length and (reply := seat.at_once(call)):
            return reply
        seat.queue.join()
        # The model's turn must last until its thread is done, even if this task is cancelled.
        return await asyncio.shield(self._in_turn(name, seat, call))

    async def _in_turn(self, name: str, seat: _Seat, call: Call) -> Reply:
        try:
            async with seat.turn, contextlib.AsyncExitStack() as stack:
                if call.operation == "create":
                    await stack.enter_async_context(self._creating)
                    call = call._replace(room=self._room())
                run = asyncio.get_running_loop().run_in_executor
                return seat.at_once(call) or await run(self._threads, seat.run, call)
        finally:
            seat.queue.leave()
            if not seat.owner.size:
                self._tidy(name)

    def _room(self) -> int:
        sizes = [seat.owner.size for seat in self._seats.values() if seat.owner.size]
        full = len(sizes) >= self._limits.max_models
        return 0 if full else self._limits.max_total_bytes - sum(sizes)

    def _tidy(self, latest: str) -> None:
        """Forget names with no model, apart from the latest that have idempotency keys."""
        self._seats[latest] = self._seats.pop(latest)
        empty = [n for n, s in self._seats.items() if not s.owner.size and not s.queue.length]
        kept = set([n for n in empty if self._seats[n].owner.has_receipts][-_MOST_DELETED:])
        for name in empty:
            if name not in kept and not self._seats[name].owner.writes_soon:
                self._seats.pop(name).owner.close()
                if (folder := self._folder(name)) is not None:
                    shutil.rmtree(folder, ignore_errors=True)
