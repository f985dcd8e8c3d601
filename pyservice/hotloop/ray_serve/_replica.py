"""The deployment that receives requests. It runs the service's app over remote models."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Sequence

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotloop._service.app import create_app
from hotloop._service.messages import JSON, ApiError
from hotloop._service.settings import Settings
from hotloop.ray_serve._local import keep_replica_on_loopback
from hotloop.ray_serve._owners import OwnerDeployment, RemoteModels, warm_up
from hotloop.ray_serve._proxy import limits_header

_EXPOSED = ApiError(
    403,
    "forbidden",
    "This server has no token, so it answers only on loopback. Deploy it with HOTLOOP_TOKEN set, "
    "or with allow_unauthenticated=True.",
).reply


def came_by_loopback(scope: Scope) -> bool:
    """Return whether a request arrived at a loopback address, and so from this machine."""
    try:
        address = ipaddress.ip_address((scope.get("server") or [""])[0])
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class _Streamed(Response):
    """The app's reply to a request with no body, passed on piece by piece as it is made."""

    def __init__(self, app: ASGIApp, scope: Scope, headers: Sequence[tuple[bytes, bytes]]) -> None:
        super().__init__()
        self._app, self._scope, self._added = app, scope, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *self._added]}
            await send(message)

        await self._app(self._scope, receive, send_with_headers)


class ReplicaDeployment:
    """Checks each request, and answers it or passes it to its model's owner."""

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        allow_unauthenticated: bool,
        *owners: DeploymentHandle[OwnerDeployment],
    ) -> None:
        self._running = contextlib.AsyncExitStack()
        keep_replica_on_loopback()
        # Where Serve listens is not ours to choose, so each request is checked instead.
        self._loopback_only = settings.token is None and not allow_unauthenticated
        identifier = serve.get_replica_context().replica_id.unique_id.encode()
        self._headers = (b"hotloop-replica", identifier), limits_header(settings.limits)
        await warm_up()
        self._app = await asyncio.to_thread(create_app, settings, RemoteModels(owners))
        await self._running.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __del__(self) -> None:
        await self._running.aclose()

    async def __call__(self, request: Request) -> Response:
        if self._loopback_only and not came_by_loopback(request.scope):
            return Response(_EXPOSED.body, _EXPOSED.status, media_type=JSON)
        if request.method == "GET" and request.scope["path"].endswith("/checkpoint"):
            return _Streamed(self._app, request.scope, self._headers)
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await self._app(request.scope, request.receive, send)
        response = Response(b"".join(x.get("body", b"") for x in sent[1:]), sent[0]["status"])
        response.raw_headers = [*sent[0].get("headers", ()), *self._headers]
        return response
