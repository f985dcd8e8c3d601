"""The service's limits on connections and replies, applied inside Serve's HTTP proxy.

The proxy owns the clients' connections, and takes a replica's whole reply at once. So a replica
can't see a half-sent header or a stalled download. Serve calls `guard_proxy` in each proxy before
it listens, which is before any application exists. The proxy therefore starts with the default
limits, and takes the application's from a header on the replicas' replies.
"""

from __future__ import annotations

import json
import re

import uvicorn.config
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotloop._service.api import transfer
from hotloop._service.connection import Connection
from hotloop._service.memory import Budget, Lease
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

_LIMITS_HEADER = b"hotloop-limits"
_PROXY_LIMITS = ("max_buffered_bytes", "max_silence_seconds", "max_connections")
_READS = ("/grad", "/act", "/rows", "/neighbours")
_METHOD = re.compile(r"/v1/models/[^/]+/(call|run)/")


class ProxyConnection(Connection):
    """A connection to this process's proxy."""


def limits_header(limits: Limits) -> tuple[bytes, bytes]:
    """Return the header with which a replica tells the proxy its limits."""
    return _LIMITS_HEADER, json.dumps({x: getattr(limits, x) for x in _PROXY_LIMITS}).encode()


def guard_proxy() -> list[Middleware]:
    """Make Serve's HTTP proxy time out stalled clients, and bound the replies that it holds.

    It takes no arguments, and Serve is what calls it. `local_ray` arranges that. On a cluster,
    name it in the environment of every node.

    Example:
        $ export RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=hotloop.ray_serve.guard_proxy
        $ ray start --head
    """
    ProxyConnection.configure(Limits())
    # Serve has no setting for uvicorn's protocol class, and leaves it at "auto".
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{ProxyConnection.__name__}"
    return [Middleware(ReplyBudget)]


def _may_discard_reply(scope: Scope) -> bool:
    """Return whether a request trains and stores nothing, so that its client may just repeat it."""
    method, path = str(scope["method"]), str(scope["path"])
    if _METHOD.search(path):  # The operator's own method may have any name.
        return False
    return method == "GET" or (method == "POST" and path.endswith(_READS))


class ReplyBudget:
    """Middleware that counts each reply against `max_buffered_bytes` until its client has it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._told = app, b""
        self._budget = Budget("max_buffered_bytes", Limits())

    def _adopt(self, told: bytes) -> None:
        if told != self._told:
            self._told, limits = told, Limits(**json.loads(told))
            self._budget.limit = limits.max_buffered_bytes
            ProxyConnection.configure(limits)

    def _admit(self, scope: Scope, start: Message, lease: Lease) -> Message:
        """Reserve memory for the reply that `start` opens, and return `start` for the client."""
        headers = dict(start.get("headers", ()))
        if _LIMITS_HEADER not in headers:  # It is another application's.
            return start
        self._adopt(headers.pop(_LIMITS_HEADER))
        size = 0 if scope["method"] == "HEAD" else int(headers.get(b"content-length", 0))
        if _may_discard_reply(scope):
            lease.add(size)
        else:
            lease.settle(size)
        return {**start, "headers": list(headers.items())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease, refused = Lease(self._budget), False

        async def send_within_budget(message: Message) -> None:
            nonlocal refused
            if refused:
                return None
            if message["type"] == "http.response.body":
                body, more = message.get("body", b""), message.get("more_body", False)
                return await transfer.send_in_pieces(send, body, more_body=more)
            if message["type"] == "http.response.start":
                try:
                    message = self._admit(scope, message, lease)
                except ApiError as error:
                    refused = True
                    return await transfer.respond(send, error.reply)
            return await send(message)

        try:
            await self._app(scope, receive, send_within_budget)
        finally:
            lease.close()
