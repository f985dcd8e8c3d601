"""The progress of a long request, which is found by asking for its model's description."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.util
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import httpx

from hotloop_client._errors import InputError, InputTypeError
from hotloop_client._exchange import Exchange

Progress = bool | Callable[[int, int], object]

_POLL_SECONDS, _PATIENCE_SECONDS = 0.25, 2.0
_NO_ANSWER = (httpx.HTTPError, KeyError, TypeError, ValueError)  # The request itself will say why.


def checked_progress(progress: Progress) -> Progress:
    if progress is True and importlib.util.find_spec("tqdm") is None:
        raise InputError("progress=True needs tqdm. Run pip install tqdm, or pass a function.")
    if not isinstance(progress, bool) and not callable(progress):
        raise InputTypeError(f"progress is {progress!r}, but it must be a bool or a function.")
    return progress


@contextlib.contextmanager
def _reporting(progress: Progress, total: int) -> Iterator[Callable[[int], object]]:
    """Give a function that takes the finished steps. It is told of the last if they all finish."""
    if callable(progress):
        yield lambda done: progress(done, total)
        progress(total, total)
        return
    # The delay keeps short requests from showing a bar at all.
    bars = importlib.import_module("tqdm.auto")
    with bars.tqdm(total=total, unit="step", delay=2 * _POLL_SECONDS) as bar:
        yield lambda done: bar.update(done - bar.n)
        bar.update(total - bar.n)


def _finished(response: httpx.Response, exchange: Exchange[Any]) -> int:
    """Return the request's finished steps, which are 0 while it waits behind another."""
    running = response.json()["running"] or {}
    return int(running["finished_steps"]) if running.get("key") == exchange.key else 0


@contextlib.contextmanager
def watched(http: httpx.Client, exchange: Exchange[Any], progress: Progress) -> Iterator[None]:
    """Report a request's progress from a thread, for as long as the block lasts."""
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            try:
                done = _finished(http.get(exchange.model, timeout=_PATIENCE_SECONDS), exchange)
            except _NO_ANSWER:
                continue
            if done:
                report(done)

    with _reporting(progress, exchange.steps) as report:
        (thread := threading.Thread(target=poll, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


@contextlib.asynccontextmanager
async def watched_async(
    http: httpx.AsyncClient, exchange: Exchange[Any], progress: Progress
) -> AsyncIterator[None]:
    """Report it from a task."""

    async def poll() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                done = _finished(await http.get(exchange.model), exchange)
            except _NO_ANSWER:
                continue
            if done:
                report(done)

    with _reporting(progress, exchange.steps) as report:
        task = asyncio.create_task(poll())
        try:
            yield
        finally:
            task.cancel()
