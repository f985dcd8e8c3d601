"""Limits on connections, for `hotloop serve` and for Ray Serve's proxy, which both run uvicorn.

The app sees a request only once its headers are whole, and can't close a connection. Uvicorn puts
no limit on the time or the size of headers, or on a reply that is never read. This module adds
those limits to uvicorn's protocol class. Each connection checks itself once a second, because a
timer for each request would cost more than a small request does.
"""

from __future__ import annotations

import asyncio
import contextlib
import http
import resource
import socket
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from hotloop._service.api.transfer import PIECE_BYTES
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

_MOST_HEADER_BYTES, _MOST_HEADERS, _MOST_PIPELINED = 2**16, 128, 32
_OTHER_FILES = 256  # File descriptors for Julia, the libraries and the listener.
# conda-forge's Pythons are built with headers that are too old to name Linux's option.
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)

_LARGE_HEADERS = ApiError(
    431,
    "too_large",
    f"The headers are over {_MOST_HEADER_BYTES:,} bytes, or there are more than {_MOST_HEADERS}.",
)
_SLOW_HEADERS = ApiError(408, "timeout", "The headers did not arrive within max_silence_seconds.")
_NO_ROOM = ApiError(503, "unavailable", "All max_connections are busy. Try again shortly.")
_NOT_HTTP = ApiError(400, "malformed", "The request is not valid HTTP/1.1.")


class Connection(HttpToolsProtocol):
    """One client's connection. Uvicorn takes a class, so each server sets these on a subclass.

    Attributes:
        patience: The seconds that a client may keep the server waiting.
        most_connections: How many may be open at once.
        halted: Whether the server's time to shut down has run out, so that it waits for no client.
    """

    patience: ClassVar[int]
    most_connections: ClassVar[int]
    halted: ClassVar[bool] = False

    @classmethod
    def configure(cls, limits: Limits) -> None:
        """Apply `limits` to every connection of this class, including those that are open."""
        cls.patience = limits.max_silence_seconds
        cls.most_connections = _connections_allowed(limits)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unanswered: list[RequestResponseCycle] = []
        self._header_bytes = self._idle_seconds = self._head_seconds = self._unread_seconds = 0
        self._parse_error = _NOT_HTTP
        # Otherwise the kernel queues megabytes, and a slow reader can't be told from a stalled one.
        with contextlib.suppress(OSError):
            link = transport.get_extra_info("socket")
            link.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, 2 * PIECE_BYTES)
        if len(self.connections) > self.most_connections:
            self._make_room()
        self._timer = self.loop.call_later(1, self._tick)

    def _make_room(self) -> None:
        """Close the connection that has been idle longest, or else this one."""
        others = cast("set[Connection]", self.connections - {self})
        idle = [x for x in others if not x._is_busy() and not x.transport.is_closing()]
        if idle:
            max(idle, key=lambda x: x._idle_seconds)._drop()
        else:
            self._drop(_NO_ROOM)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # Reset whenever a body or a whole request is parsed.
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self._drop(_LARGE_HEADERS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MOST_HEADERS:
            self._parse_error = _LARGE_HEADERS
            raise ValueError("too many headers")  # Uvicorn then calls `send_400_response`.
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unanswered = [x for x in self._unanswered if not x.response_complete]
        if len(self._unanswered) >= _MOST_PIPELINED:
            raise ValueError("too many pipelined requests")
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._header_bytes = self._idle_seconds = self._head_seconds = 0

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._drop(self._parse_error)

    def resume_writing(self) -> None:
        self._unread_seconds = 0
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._abandon_requests()
        super().connection_lost(exc)

    def _tick(self) -> None:
        """Count a second, and drop the connection if its client has kept it waiting too long.

        A body that stalls is timed by the app, which can still answer it.
        """
        if self not in self.connections:  # Another application on Ray's proxy made it a WebSocket.
            return
        self._timer = self.loop.call_later(1, self._tick)
        patience = 0 if self.halted else self.patience
        if self.transport.get_write_buffer_size():
            self._unread_seconds += 1
            if self._unread_seconds > patience:
                self._drop()
            return
        self._unread_seconds = 0
        if self._is_busy():
            if self.halted and self.cycle.more_body:
                self._drop()
        elif not self.transport.is_closing():
            self._idle_seconds += 1
            # Uvicorn's keep-alive timer runs only from a reply to the next byte that arrives.
            self._head_seconds += self.timeout_keep_alive_task is None
            if self._head_seconds > patience:
                self._drop(_SLOW_HEADERS if self._header_bytes else None)

    def _is_busy(self) -> bool:
        answering = self.cycle is not None and not self.cycle.response_complete
        return answering or self.transport.get_write_buffer_size() > 0

    def _abandon_requests(self) -> None:
        # Uvicorn tells only the latest of several pipelined requests that its client is gone.
        for cycle in self._unanswered:
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()

    def _drop(self, error: ApiError | None = None) -> None:
        """Close the connection, with `error` as its last reply unless others are still due."""
        due = [x for x in self._unanswered if not x.response_complete]
        can_answer = all(x.more_body and not x.response_started for x in due)
        self._abandon_requests()
        if error is None or not can_answer or self.transport.get_write_buffer_size():
            self.transport.abort()
            return
        status, body = http.HTTPStatus(error.reply.status), error.reply.body
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()


def _connections_allowed(limits: Limits) -> int:
    """Raise the limit on open files, and return how many connections leave room for journals."""
    others = _OTHER_FILES + 2 * limits.max_models
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    if soft == resource.RLIM_INFINITY:
        return limits.max_connections
    return min(limits.max_connections, max(soft - others, soft // 2))
