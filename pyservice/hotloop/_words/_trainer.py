"""Training on pieces of a corpus, from threads that share the tables without locks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hotloop import _bridge, _host
from hotloop._arrays import Array, aligned_zeros
from hotloop._errors import DivergenceError, HotloopError
from hotloop._settings import MAX_THREADS
from hotloop._words import _native
from hotloop._words._model import Model
from hotloop._words._settings import Settings

_CENTERS = 16
_STEP_BYTES = 48 * 1024  # the weights that are made at a time, which should stay in the cache
_NOISE_POWER = 0.75
_PATIENCE_SECONDS = 2


class Shape(NamedTuple):
    """The size of one step, in which every center is scored against every neighbour and draw."""

    centers: int
    neighbours: int
    draws: int

    @property
    def contexts(self) -> int:
        return self.neighbours + self.draws


def step_shape(settings: Settings) -> Shape:
    # A word has window + 1 neighbours on average. Half as many draws as they would bring, at twice
    # the weight, teach as much. Blocks that would need over 32 are heavy enough to be taken in
    # several steps, each with new draws. The total fills the engine's tiles of 6 columns.
    neighbours = _CENTERS + 2 * settings.window
    draws = min(max(settings.negative * (settings.window + 1) // 2, 8), 32)
    return Shape(_CENTERS, neighbours, draws + -(neighbours + draws) % 6)


def piece_size(settings: Settings) -> int:
    """How many ids a task takes: tens of milliseconds' work, so that Ctrl-C is prompt."""
    return min(max(2**28 // (step_shape(settings).contexts * settings.dim), 2**12), 2**16)


def thread_count(asked: int | None) -> int:
    """How many threads train, or 0 if only the calling thread may enter Julia."""
    if not _other_threads_allowed():
        return 0
    if asked is None and os.environ.get("HOTLOOP_THREADS"):
        return int(_bridge.info()["threads"])
    return asked or min(_bridge.cores(), MAX_THREADS)


def _other_threads_allowed() -> bool:
    guard, allowed = _host.start().guard, threading.Event()

    def ask() -> None:
        with contextlib.suppress(HotloopError):
            guard()
            allowed.set()

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    return allowed.is_set()


def sampler_for(counts: Array, settings: Settings) -> ctypes.Structure:
    """word2vec's subsampling, and its noise: the unigram distribution to the power 0.75."""
    keep = np.ones(len(counts))
    if settings.sample:
        ratio = settings.sample * counts.sum() / np.maximum(counts, 1)
        keep = np.minimum(np.sqrt(ratio) + ratio, 1)
    noise = counts**_NOISE_POWER
    noise /= noise.sum()
    buckets = np.zeros((len(counts), 2), np.int32)
    _native.call("fill_buckets", buckets, noise * len(counts), len(counts))
    return _native.filled(
        _native.Sampler,
        keep=(keep * (2**32 - 1)).astype(np.uint32),
        noise=buckets,
        vocab=len(counts),
        window=settings.window,
        negative=settings.negative,
        top_noise=noise.max(),
    )


class Task(NamedTuple):
    ids: Array
    words: int
    position: int


class Worker:
    """One training thread's buffers, with its running totals."""

    def __init__(self, model: Model, sampler: ctypes.Structure, abandoned: Array) -> None:
        self.words = 0
        self.losses = aligned_zeros((2,), np.float64)
        """The sum of the losses that were computed, and their number."""
        self._settings = settings = model.settings
        self._total = settings.epochs * int(model.vocabulary.counts.sum())
        shape, (rows, dim) = step_shape(settings), model.center.shape
        program = _bridge.compile_program(
            "skipgram",
            threads=1,
            dtype="float32",
            dim=dim,
            centers=rows,
            contexts=rows,
            size=shape.centers,
            neighbours=shape.neighbours,
            draws=shape.draws,
        )
        steps = max(1, _STEP_BYTES // (4 * shape.centers * shape.contexts))
        data = {
            name: aligned_zeros((steps, *port.shape), port.dtype)
            for name, port in program.ports.items()
            if port.role == "data"
        }
        loss = aligned_zeros((), np.float32)
        tables = {"state.tables.center": model.center, "state.tables.context": model.context}
        self._call = program.bind({**tables, **data, "output.loss": loss})
        blocks = _native.filled(
            _native.Blocks,
            **{name.removeprefix("data."): array for name, array in data.items()},
            centers=shape.centers,
            contexts=shape.contexts,
            capacity=steps,
        )
        self._trainer = _native.filled(
            _native.Trainer,
            sampler=sampler,
            blocks=blocks,
            windows=np.zeros((piece_size(settings), 3), np.int32),
            call=self._call.address,
            loss=loss,
            losses=self.losses,
            abandoned=abandoned,
        )

    def train(self, task: Task) -> None:
        piece = _native.filled(
            _native.Piece,
            ids=task.ids,
            length=len(task.ids),
            seed=self._settings.seed,
            position=task.position,
            first_lr=self._lr(task.position),
            last_lr=self._lr(task.position + task.words),
        )
        try:
            status = _native.call("train_piece", self._trainer, piece)
        finally:  # Ctrl-C is raised as the call returns, with the piece done
            self.words += task.words
        if status == 1:
            raise HotloopError("There is not enough memory to train.")
        if status:
            raise DivergenceError("The vectors have grown without bound. Lower --lr.")

    def _lr(self, position: int) -> float:
        settings = self._settings
        return settings.lr + (settings.min_lr - settings.lr) * position / self._total


class Team:
    """A pool of threads. It finishes every submitted task, so a checkpoint's position is exact."""

    def __init__(self, model: Model, threads: int) -> None:
        sampler = sampler_for(model.vocabulary.counts, model.settings)
        self._abandoned = aligned_zeros((1,), np.int64)
        self._workers = [Worker(model, sampler, self._abandoned) for _ in range(max(1, threads))]
        self._threads = [
            threading.Thread(target=self._serve, args=(worker,), name="hotloop-embed", daemon=True)
            for worker in self._workers[:threads]
        ]
        # Unlike other queues and locks, these are left in order by a KeyboardInterrupt.
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._pending = 0

    @property
    def words(self) -> int:
        return sum(worker.words for worker in self._workers)

    @property
    def losses(self) -> Array:
        return sum((worker.losses for worker in self._workers), np.zeros(2))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            for thread in self._threads:
                thread.start()
            yield
        finally:
            for _ in self._threads:
                self._tasks.put(None)
            self._wind_down()

    def submit(self, task: Task) -> None:
        """Hand over a task, once there is room for it."""
        if not self._threads:
            self._workers[0].train(task)
            return
        self.wait(2 * len(self._threads) - 1)
        self._tasks.put(task)
        self._pending += 1

    def wait(self, pending: int = 0) -> None:
        """Wait until at most this many tasks are unfinished."""
        while self._pending > pending:
            self._pending -= 1
            if error := self._results.get():
                raise error

    def _serve(self, worker: Worker) -> None:
        while task := self._tasks.get():
            try:
                worker.train(task)
            except Exception as error:
                self._results.put(error)
            else:
                self._results.put(None)

    def _wind_down(self) -> None:
        """Wait for the threads. If that takes long, they skip what is left of their tasks."""
        running = [thread for thread in self._threads if thread.is_alive()]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            for thread in running:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._abandoned[0] = 1
            for thread in running:
                thread.join()
