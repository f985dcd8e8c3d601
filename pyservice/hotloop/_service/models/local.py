"""The models of this process, each with a queue of requests and a thread to run them.

A long update holds its model's queue, so three requests act on arrival, without waiting their
turn. A description is answered from the last stored state, with the update's progress. A stop or a
DELETE tells the updates ahead of it to end, and then waits for them like any other request.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from hotloop._errors import HotloopError
from hotloop._service.code import Code, call_factory
from hotloop._service.codec import bodies
from hotloop._service.memory import Reservation
from hotloop._service.messages import Listing, RawRequest, Reply, shutting_down
from hotloop._service.models import fast_path
from hotloop._service.models.job import Job
from hotloop._service.models.kind import MisfitError
from hotloop._service.models.owner import Owner
from hotloop._service.models.stateless import require_room_in_queue
from hotloop._service.settings import Settings
from hotloop._service.storage.checkpoints import TRANSFERS, Archive, Spool
from hotloop._service.storage.disk import DiskHealth, lock_folder
from hotloop._service.storage.journal import Journal

if TYPE_CHECKING:
    from hotloop._service.own.model import OwnModel

_log = logging.getLogger("hotloop.service")
_MOST_DELETED = 256  # The deleted models whose idempotency keys are remembered.
_STOPS = {"stop": "a request to stop", "delete": "DELETE"}


class _Queue:
    """The requests to one name, in order. The first is running, or about to."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.turn = owner, asyncio.Lock()
        self.jobs: list[Job] = []
        self._fast = fast_path.FastPath()

    def run(self, job: Job) -> Reply:
        return self._fast.run(self.owner.handle, job, fast_path.signature(job.request))

    def run_if_fast(self, job: Job) -> Reply | None:
        signature = fast_path.signature(job.request)
        if signature in self._fast and not self.owner.may_block:
            return self._fast.run(self.owner.handle, job, signature)
        return None

    def stop(self, cause: str) -> None:
        for job in self.jobs:
            job.stopped_by = job.stopped_by or cause

    def running(self) -> dict[str, str | int] | None:
        if not self.jobs or (progress := self.jobs[0].progress) is None:
            return None
        operation, (done, total) = self.jobs[0].request.operation, progress
        key = {} if self.jobs[0].request.key is None else {"key": self.jobs[0].request.key}
        return {"operation": operation, "finished_steps": done, "steps": total, **key}


class LocalModels:
    """A `Models` whose owners run in threads, with their folders under `state_dir/models`."""

    def __init__(self, settings: Settings) -> None:
        self._limits, self._placement = settings.limits, settings.placement
        self._root, self._code = settings.state_dir, dict(settings.models)
        # With no state folder, snapshots and downloads go to one that is made when first needed.
        self._files = self._root or Path(tempfile.gettempdir(), f"hotloop-{os.urandom(8).hex()}")
        self._spool = Spool(self._files / TRANSFERS)
        self._disk = None if self._root is None else DiskHealth(self._root)
        self._queues: dict[str, _Queue] = {}
        self._lock: BinaryIO | None = None
        self._is_open = False
        self._creating, self._halted = asyncio.Lock(), False
        # A thread for every model, so that long updates can't keep another waiting.
        self._threads = ThreadPoolExecutor(self._limits.max_models + 8, "hotloop-model")

    def open(self) -> None:
        """Lock the state folder, make the operator's models and load all, unless that is done."""
        if self._is_open:
            return
        self._is_open = True
        if self._root is not None:
            self._lock = lock_folder(self._root)
            self._spool.sweep()
        for name, code in self._code.items():
            self._open_own(name, code)
        try:
            folders = [x for x in (self._files / "models").iterdir() if x.is_dir()]
        except FileNotFoundError:
            return
        except OSError as error:
            raise HotloopError(f"Could not read {error.filename}: {error.strerror}.") from error
        for folder in sorted(folders, key=os.path.getmtime):
            with contextlib.suppress(OSError):
                if not any(folder.iterdir()):
                    _log.warning("%s has no journal, so no model is loaded from it.", folder)
            self._queue_of(folder.name)

    def _open_own(self, name: str, code: Code) -> None:
        made = call_factory(name, code)
        if "torch" not in sys.modules:
            raise HotloopError(f"{code} made an object with no method that hotloop.fuse wraps.")
        from hotloop._service.own.model import OwnModel

        try:
            self._queue_of(name, OwnModel(name, made, self._limits))
        except MisfitError as error:
            raise HotloopError(
                f"The stored state of {name!r} does not fit {code}. {error} Nothing was changed. "
                f"Go back to the earlier code, choose another name, or move {self._folder(name)} "
                "away to start afresh."
            ) from error
        except OSError as error:
            raise HotloopError(f"Could not store {name!r}: {error.strerror}.") from error

    async def start(self) -> None:
        self.open()

    def halt(self) -> None:
        self._halted = True
        for queue in self._queues.values():
            queue.stop("the server's shutdown")

    async def close(self) -> None:
        self.halt()
        self._threads.shutdown()
        for queue in self._queues.values():
            queue.owner.close()
        if self._lock is not None:
            self._lock.close()
        if self._root is None:
            shutil.rmtree(self._files, ignore_errors=True)

    async def listing(self) -> Listing:
        owners = sorted((name, queue.owner) for name, queue in self._queues.items())
        return Listing([n for n, x in owners if x.size], [n for n, x in owners if x.fault])

    async def storage_problem(self) -> str | None:
        if self._disk is None or not self._disk.is_suspect:
            return None
        return await asyncio.to_thread(self._disk.problem)

    async def call(self, name: str, request: RawRequest, reservation: Reservation) -> Reply:
        queue, job = self._queue_of(name), Job(request, self._limits, reservation)
        if request.operation == "describe" and (description := queue.owner.description):
            return bodies.encode(description | {"running": queue.running()})
        if not queue.jobs and (reply := queue.run_if_fast(job)):
            return reply
        # A repeated stop must not end an update that was sent after the first.
        is_refused = request.operation == "delete" and queue.owner.refuses_deletion
        if request.operation in _STOPS and not (is_refused or queue.owner.has_answered(request)):
            queue.stop(_STOPS[request.operation])
        else:
            require_room_in_queue(len(queue.jobs), self._limits)
        queue.jobs.append(job)
        # The model's turn must last until its thread is done, even if this task is cancelled.
        return await asyncio.shield(self._in_turn(name, queue, job))

    async def _in_turn(self, name: str, queue: _Queue, job: Job) -> Reply:
        run = asyncio.get_running_loop().run_in_executor
        try:
            async with queue.turn:
                if self._halted:
                    return shutting_down().reply
                if job.request.operation == "create":
                    async with self._creating:  # Two at once could each take the last room.
                        return await run(self._threads, queue.owner.handle, job, self._free_bytes())
                return queue.run_if_fast(job) or await run(self._threads, queue.run, job)
        finally:
            queue.jobs.remove(job)
            if not queue.owner.size:
                self._forget_unused(name)

    def _folder(self, name: str) -> Path | None:
        return None if self._root is None else self._root / "models" / name

    def _queue_of(self, name: str, own: OwnModel | None = None) -> _Queue:
        if (queue := self._queues.get(name)) is None:
            folder = self._folder(name)
            journal = Journal(folder, self._disk) if folder and self._disk else None
            archive = Archive(self._files / "models" / name / "snapshots", self._spool)
            owner = Owner(name, journal, archive, self._limits, self._placement, own)
            queue = self._queues[name] = _Queue(owner)
        return queue

    def _free_bytes(self) -> int:
        sizes = [size for queue in self._queues.values() if (size := queue.owner.size)]
        full = len(sizes) >= self._limits.max_models
        return 0 if full else self._limits.max_total_bytes - sum(sizes)

    def _forget_unused(self, latest: str) -> None:
        """Forget the names that have no model, apart from the latest that have idempotency keys."""
        self._queues[latest] = self._queues.pop(latest)
        unused = {
            name: queue.owner
            for name, queue in self._queues.items()
            if not (queue.jobs or queue.owner.size or queue.owner.fault or queue.owner.may_block)
        }
        kept = set([name for name, owner in unused.items() if owner.has_keys][-_MOST_DELETED:])
        for name in unused.keys() - kept - self._code.keys():
            self._queues.pop(name).owner.close()
            if (folder := self._folder(name)) is not None:
                with contextlib.suppress(OSError):  # The folder stays if it keeps a damaged file.
                    (folder / "journal").unlink(missing_ok=True)
                    folder.rmdir()
