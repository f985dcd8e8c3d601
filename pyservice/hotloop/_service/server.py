"""The uvicorn server behind `hotloop serve`, and how it shuts down.

On a signal it stops listening, and gives the requests under way `max_shutdown_seconds` to finish.
Then it stops the updates that are still running, stores their finished steps, and replies.
"""

from __future__ import annotations

import asyncio
import socket

import uvicorn

# This must load before Julia does. Julia exports a modified libuv, which uvloop would then call in
# place of its own, and would lose count of unsent bytes: no backpressure, and replies cut short.
import uvloop  # noqa: F401

from hotloop._service.app import Service
from hotloop._service.connection import Connection
from hotloop._service.messages import Models
from hotloop._service.settings import Settings

# With the default limits this gives 75 seconds, which outlasts the usual proxies' 60.
_KEEP_ALIVE_RATIO = 2.5


class Server(uvicorn.Server):
    """Serves `models` until a signal arrives. `failure` is set if it could never become ready."""

    def __init__(self, settings: Settings, models: Models) -> None:
        class OwnConnection(Connection):
            pass

        OwnConnection.configure(settings.limits)
        self.failure: Exception | None = None
        self._limits, self._connection = settings.limits, OwnConnection
        self._service = Service(settings, models, self._fail)
        config = uvicorn.Config(
            self._service.wrap(self._service.docs_app()),
            http=OwnConnection,
            loop="uvloop",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=round(_KEEP_ALIVE_RATIO * settings.limits.max_silence_seconds),
        )
        super().__init__(config)

    def _fail(self, error: Exception) -> None:
        self.failure, self.should_exit = error, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._limits.max_shutdown_seconds, self._halt)
        try:
            await super().shutdown(sockets)
        finally:
            self._halt()  # After a second Ctrl-C, a running update would keep the process alive.

    def _halt(self) -> None:
        self._connection.halted = True
        self._service.halt()
