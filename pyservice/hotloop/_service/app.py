"""The ASGI app: it finds a request's route, checks it, and sends it to whoever can answer."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import platform
import time
from collections.abc import AsyncIterator, Callable

import numpy as np
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from hotloop import _backend, _bridge
from hotloop._service.api import headers as checks
from hotloop._service.api import openapi, routes, transfer
from hotloop._service.api.metrics import Metrics
from hotloop._service.codec import bodies
from hotloop._service.memory import Memory, Reservation
from hotloop._service.messages import ApiError, Models, RawRequest, Reply
from hotloop._service.models.local import LocalModels
from hotloop._service.models.stateless import Stateless
from hotloop._service.settings import Settings

_DOCS = ("/docs", "/openapi.json", "/static-offline-docs/")


def _version() -> str:
    try:
        return importlib.metadata.version("hotloop")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


class Service:
    """The API's routes over some `models`.

    `on_failure` is called if the first program can't run. Without it, `/readyz` gives the error.
    """

    def __init__(
        self,
        settings: Settings,
        models: Models,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self._settings, self._models, self._on_failure = settings, models, on_failure
        self._stateless = Stateless(settings.limits, settings.placement)
        self._memory = Memory(settings.limits)
        self._reader = transfer.BodyReader(settings.limits)
        backend = _backend.select(*settings.placement)
        self._where = {"backend": backend.name, "device": backend.device or "default"}
        self._metrics = Metrics()
        self._unready: Reply | None = ApiError(503, "unavailable", "Julia is starting.").reply
        self._versions = {
            "hotloop": _version(),
            "python": platform.python_version(),
            "numpy": np.__version__,
        }
        if backend.name == "xla":
            self._versions["jaxlib"] = importlib.metadata.version("jaxlib")

    def docs_app(self) -> FastAPI:
        """Return the FastAPI app that serves the docs, and starts and closes the service."""
        app: FastAPI = FastAPIOffline(
            title="hotloop",
            redoc_url=None,
            lifespan=self._lifespan,
            swagger_ui_parameters={"validatorUrl": None},
        )
        described = openapi.document(_version(), secured=self._settings.token is not None)
        app.openapi = lambda: described  # type: ignore[method-assign]
        return app

    def halt(self) -> None:
        """Stop the updates that are running, and refuse every request that has not begun."""
        self._models.halt()
        self._stateless.halt()

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self._models.start()
        warming = asyncio.create_task(self._warm_up())
        try:
            yield
        finally:
            await warming
            self.halt()
            self._stateless.close()
            await self._models.close()

    async def _warm_up(self) -> None:
        try:
            await self._stateless.warm_up()
            self._versions["julia"] = str((await asyncio.to_thread(_bridge.info)).get("julia"))
            self._unready = None
        except Exception as error:
            if self._on_failure is None:
                self._unready = bodies.failure(error)
            else:
                self._on_failure(error)

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Return middleware that answers the API's routes, and leaves the docs to `app`.

        FastAPI's own routing and injection would cost more than a small gradient does.
        """

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            start, operation = time.perf_counter(), "other"
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            headers = dict(scope["headers"])
            methods, name = routes.find(path)
            reservation = Reservation(self._memory)
            try:
                try:
                    if path.startswith(_DOCS):
                        checks.authorise(headers, self._settings, public=True)
                        return await app(scope, receive, send)
                    route = routes.choose(methods, scope["method"])
                    operation = route.operation
                    checks.authorise(headers, self._settings, public=operation in routes.PUBLIC)
                    reply = await self._answer(route, name, headers, receive, reservation)
                except Exception as error:
                    reply = bodies.failure(error)
                self._metrics.count(operation, reply.status, time.perf_counter() - start)
                reservation.keep_only(len(reply.body))
                return await transfer.respond(send, reply, methods, scope["method"] == "HEAD")
            finally:
                reservation.close()

        return serve

    async def _answer(
        self,
        route: routes.Route,
        name: str | None,
        headers: checks.Headers,
        receive: Receive,
        reservation: Reservation,
    ) -> Reply:
        if name is not None:
            checks.check_name(name)
        elif not route.bodies:
            return await self._report(route.operation)
        content_type = headers.get(b"content-type", b"") if route.bodies else None
        sent, accept = checks.media_types(content_type, headers.get(b"accept", b""))
        key = None if route.method == "GET" else checks.idempotency_key(headers)
        body = b""
        if route.bodies:
            state_bytes = None
            if route.operation == "put_state" and name is not None:
                state_bytes = functools.partial(self._state_bytes, name, reservation)
            body = await self._reader.read(receive, headers, sent, reservation.buffers, state_bytes)
        request = RawRequest(route.operation, body, sent, accept, key)
        if name is None:
            return await self._stateless.call(request, reservation)
        return await self._models.call(name, request, reservation)

    async def _state_bytes(self, name: str, reservation: Reservation) -> int:
        """Return the size of a model's weights, or raise the error that describing it gives."""
        reply = await self._models.call(name, RawRequest("describe"), reservation)
        described = json.loads(reply.body)
        if reply.status != 200:
            raise ApiError(reply.status, **described["error"])
        return int(described["state_bytes"])

    async def _report(self, operation: str) -> Reply:
        match operation:
            case "health":
                return bodies.encode({"status": "alive"})
            case "ready":
                if problem := await self._models.storage_problem():
                    raise ApiError(503, "storage", problem)
                return self._unready or bodies.encode({"status": "ready"})
            case "list":
                models, damaged = await self._models.listing()
                return bodies.encode({"models": models} | ({"damaged": damaged} if damaged else {}))
            case "info":
                limits = dataclasses.asdict(self._settings.limits)
                return bodies.encode({"versions": self._versions, **self._where, "limits": limits})
        listing = await self._models.listing()
        gauges = {
            "hotloop_models": len(listing.models),
            "hotloop_damaged_models": len(listing.damaged),
            "hotloop_buffered_bytes": self._memory.buffers.used,
            "hotloop_working_bytes": self._memory.working.used,
            "hotloop_programs": _bridge.compile_program.cache_info().currsize,
        }
        return Reply(200, self._metrics.text(gauges).encode(), "text/plain; version=0.0.4")


def create_app(settings: Settings | None = None, models: Models | None = None) -> FastAPI:
    """Return the service as an app for any ASGI server.

    Its lifespan starts and closes `models`, which by default run in this process.
    """
    settings = settings or Settings()
    service = Service(settings, LocalModels(settings) if models is None else models)
    app = service.docs_app()
    app.add_middleware(service.wrap)
    return app
