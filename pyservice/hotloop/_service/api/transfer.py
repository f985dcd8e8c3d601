"""Receiving bodies and sending replies, within the limits on size, memory and time."""

from __future__ import annotations

import asyncio
import hashlib
import io
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from starlette.types import Receive, Send

from hotloop._service.api.headers import Headers
from hotloop._service.memory import Lease
from hotloop._service.messages import BINARY, JSON, ApiError, Reply
from hotloop._service.settings import Limits

PIECE_BYTES = 2**16
"""A transfer must move this much in each `max_silence_seconds`, so that a trickle can't hold it."""

# A float32 takes up to 24 characters in JSON, before its comma, spaces and brackets.
_JSON_PER_BYTE = 8
_BYTES_PER_NAME = 128
_FILE_PIECE_BYTES = 2**20

_EXTRA_HEADERS = {
    401: (b"www-authenticate", b"Bearer"),
    408: (b"connection", b"close"),
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}


def _declared_length(headers: Headers) -> int:
    length = headers.get(b"content-length", b"")
    return int(length[:30]) if length.isdigit() else 0


class BodyReader:
    """Reads the bodies of all requests, and times out those that stall."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._last_progress: dict[asyncio.Task[object], float] = {}
        self._sweeping = False

    async def read(
        self,
        receive: Receive,
        headers: Headers,
        content_type: str,
        lease: Lease,
        state_bytes: Callable[[], Awaitable[int]] | None = None,
    ) -> bytes:
        """Return a request's body, whose bytes are added to `lease` as they arrive.

        If the body is a model's state, `state_bytes` finds the size of that model's weights.
        The body may then pass the usual limits, so that whatever was downloaded can be uploaded.
        """
        most = self._usual_limit(content_type)[1]
        declared = _declared_length(headers)
        if state_bytes is not None and (declared > most or b"content-length" not in headers):
            most = max(most, self._state_limit(content_type, await state_bytes()))
        if declared > most:
            raise self._too_large(content_type, declared, state_bytes is not None)

        def keep(chunk: bytes) -> None:
            if (size := body.tell() + len(chunk)) > most:
                raise self._too_large(content_type, size, state_bytes is not None)
            lease.add(len(chunk))
            body.write(chunk)

        # If it stayed open, an error's traceback would keep it until the next garbage collection.
        with io.BytesIO() as body:
            await self._receive(receive, keep)
            return body.getvalue()  # CPython hands over its buffer, without a copy.

    async def spool(self, receive: Receive, headers: Headers, file: BinaryIO, most: int) -> bytes:
        """Write a checkpoint of at most `most` bytes to `file`, and return its digest."""
        digest, waiting, size = hashlib.sha256(), bytearray(), 0
        message = f"The body is over {most:,} bytes, so it is no checkpoint of this model."
        if _declared_length(headers) > most:
            raise ApiError(413, "too_large", message, "body")

        def write() -> None:
            digest.update(waiting)
            file.write(waiting)
            waiting.clear()

        def keep(chunk: bytes) -> Awaitable[None] | None:
            nonlocal size
            if (size := size + len(chunk)) > most:
                raise ApiError(413, "too_large", message, "body")
            waiting.extend(chunk)
            return asyncio.to_thread(write) if len(waiting) >= _FILE_PIECE_BYTES else None

        await self._receive(receive, keep)
        await asyncio.to_thread(write)
        return digest.digest()

    async def _receive(
        self, receive: Receive, keep: Callable[[bytes], Awaitable[None] | None]
    ) -> None:
        """Pass each chunk of a body to `keep`, and wait for whatever that returns."""
        task = asyncio.current_task()
        assert task is not None
        size, next_piece, more, writing = 0, 0, True, None
        try:
            while more:
                if size >= next_piece:
                    self._last_progress[task], next_piece = time.monotonic(), size + PIECE_BYTES
                    if not self._sweeping:
                        self._sweep()
                message = await receive()
                if message["type"] != "http.request":
                    raise ApiError(400, "malformed", "The body was cut short.")
                chunk, more = message.get("body", b""), message.get("more_body", False)
                size += len(chunk)
                if (writing := keep(chunk)) is not None:
                    self._last_progress.pop(task, None)  # A slow disk is not the client's fault.
                    await writing
                    next_piece, writing = size, None
        except asyncio.CancelledError as error:
            is_cancelled = task in self._last_progress or writing is not None
            if is_cancelled or (sys.version_info >= (3, 11) and task.uncancel()):
                raise
            reason = f"The body stalled: {PIECE_BYTES:,} bytes are due in each max_silence_seconds."
            raise ApiError(408, "timeout", reason) from error
        finally:
            self._last_progress.pop(task, None)

    def _sweep(self) -> None:
        """Cancel the stalled readers. A timer for each would cost more than a small request."""
        oldest = time.monotonic() - self._limits.max_silence_seconds
        for task in [task for task, last in self._last_progress.items() if last < oldest]:
            del self._last_progress[task]
            task.cancel()
        self._sweeping = bool(self._last_progress)
        if self._sweeping:
            asyncio.get_running_loop().call_later(1, self._sweep)

    def _usual_limit(self, content_type: str) -> tuple[str, int]:
        limits = self._limits
        if content_type == JSON and limits.max_json_bytes < limits.max_body_bytes:
            return "max_json_bytes", limits.max_json_bytes
        return "max_body_bytes", limits.max_body_bytes

    def _state_limit(self, content_type: str, state_bytes: int) -> int:
        """Return the longest body that holds a state, or 0 if it is never sent as this type."""
        names = _BYTES_PER_NAME * self._limits.max_names
        if content_type == BINARY:
            return state_bytes + names
        downloads = state_bytes <= self._limits.max_json_bytes
        return _JSON_PER_BYTE * state_bytes + names if downloads else 0

    def _too_large(self, content_type: str, size: int, is_state: bool) -> ApiError:
        name, most = self._usual_limit(content_type)
        if content_type == JSON and (is_state or size <= self._limits.max_body_bytes):
            remedy = f"Send {BINARY}."
        elif is_state:
            remedy = "It is also larger than this model's state. Check its shapes and dtype."
        else:
            remedy = "Split it."
        return ApiError(413, "too_large", f"The body is over {name}, {most:,}. {remedy}", "body")


async def respond(
    send: Send, reply: Reply, allowed: Iterable[str] = (), headers_only: bool = False
) -> None:
    """Send a reply. `allowed` lists the route's methods, for a 405.

    A long body goes in pieces, and the server pauses `send` while the client is behind. So this
    returns only when the reply has left, and until then its bytes count against the budget.
    """
    if reply.file is not None:
        return await _send_file(send, reply.file, headers_only)
    headers = [(b"allow", ", ".join(allowed).encode())] if reply.status == 405 else []
    if reply.status != 204:
        headers.append((b"content-type", reply.content_type.encode()))
        headers.append((b"content-length", b"%d" % len(reply.body)))
    if reply.status in _EXTRA_HEADERS:
        headers.append(_EXTRA_HEADERS[reply.status])
    if reply.replayed:
        headers.append((b"idempotency-replayed", b"true"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    return await send_in_pieces(send, b"" if headers_only else reply.body)


async def _send_file(send: Send, path: Path, headers_only: bool) -> None:
    with path.open("rb") as file:
        path.unlink()  # Its space is freed when it is closed, however this process ends.
        size = os.fstat(file.fileno()).st_size
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % size)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not headers_only and (piece := await asyncio.to_thread(file.read, _FILE_PIECE_BYTES)):
            await send_in_pieces(send, piece, more_body=True)
        await send_in_pieces(send, b"")


async def send_in_pieces(send: Send, body: bytes, *, more_body: bool = False) -> None:
    """Send a reply's body, or with `more_body` a part of it, at most `PIECE_BYTES` at a time."""
    for start in range(0, len(body) or 1, PIECE_BYTES):
        end = start + PIECE_BYTES
        more = more_body or end < len(body)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more})
        if more and not end % (16 * PIECE_BYTES):
            await asyncio.sleep(0)  # `send` never yields to other requests if the client keeps up.
