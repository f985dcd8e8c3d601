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
from hotloop._service.api import openapi, own_routes, routes, transfer
from hotloop._service.api.metrics import Metrics
from hotloop._service.api.request_log import RequestLog
from hotloop._service.codec import bodies
from hotloop._service.memory import Memory, Reservation
from hotloop._service.messages import ApiError, Models, RawRequest, Reply
from hotloop._service.models.local import LocalModels
from hotloop._service.models.losses import ServedLoss
from hotloop._service.models.stateless import Stateless
from hotloop._service.settings import Settings
from hotloop._service.storage.checkpoints import LONGEST_HEADER, TRANSFERS, Spool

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
        self._losses = {name: ServedLoss(name, code) for name, code in settings.losses.items()}
        self._stateless = Stateless(settings.limits, settings.placement, self._losses)
        self._spool = Spool(settings.state_dir and settings.state_dir / TRANSFERS)
        self._log = None if settings.request_log is None else RequestLog(settings.request_log)
        self._document = openapi.document(_version(), secured=settings.token is not None)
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
        app.openapi = lambda: self._document  # type: ignore[method-assign]
        return app

    async def _document_own_routes(self, reservation: Reservation) -> None:
        """Add the operator's methods and losses. Only a model's owner knows its methods."""
        paths, secured = self._document["paths"], self._settings.token is not None
        for name, loss in self._losses.items():
            paths |= own_routes.of_loss(name, loss.arguments, secured)
        for name in self._settings.models:
            reply = await self._models.call(name, RawRequest("describe"), reservation)
            paths |= own_routes.of_model(name, json.loads(reply.body).get("methods", {}), secured)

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
            if self._log is not None:
                self._log.close()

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
            methods, name, target = routes.find(path)
            reservation = Reservation(self._memory)
            try:
                try:
                    if path.startswith(_DOCS):
                        checks.authorise(headers, self._settings, public=True)
                        if path == "/openapi.json":
                            await self._document_own_routes(reservation)
                        return await app(scope, receive, send)
                    route = routes.choose(methods, scope["method"])
                    operation = route.operation
                    checks.authorise(headers, self._settings, public=operation in routes.PUBLIC)
                    reply = await self._answer(route, name, target, headers, receive, reservation)
                except Exception as error:
                    reply = bodies.failure(error)
                self._metrics.count(operation, reply.status, seconds := time.perf_counter() - start)
                if self._log is not None:
                    self._log.write(scope, headers, reply, seconds)
                reservation.keep_only(len(reply.body))
                return await transfer.respond(send, reply, methods, scope["method"] == "HEAD")
            finally:
                reservation.close()

        return serve

    async def _answer(
        self,
        route: routes.Route,
        name: str | None,
        target: str,
        headers: checks.Headers,
        receive: Receive,
        reservation: Reservation,
    ) -> Reply:
        if name is not None:
            checks.check_name(name)
        elif not route.bodies:
            return await self._report(route.operation)
        if "{snapshot}" in route.path:
            checks.check_name(target, "snapshot")
        if name is not None and route.operation.endswith("_checkpoint"):
            return await self._transfer(route, name, headers, receive, reservation)
        content_type = headers.get(b"content-type", b"") if route.bodies else None
        sent, accept = checks.media_types(content_type, headers.get(b"accept", b""))
        key = None if route.method == "GET" else checks.idempotency_key(headers)
        body = b""
        if route.bodies:
            state_bytes = None
            if route.operation == "put_state" and name is not None:
                state_bytes = functools.partial(self._size, name, "state_bytes", reservation)
            body = await self._reader.read(receive, headers, sent, reservation.buffers, state_bytes)
        request = RawRequest(route.operation, body, sent, accept, key, target)
        if name is None:
            return await self._stateless.call(request, reservation)
        return await self._models.call(name, request, reservation)

    async def _transfer(
        self,
        route: routes.Route,
        name: str,
        headers: checks.Headers,
        receive: Receive,
        reservation: Reservation,
    ) -> Reply:
        """Answer for a checkpoint, which goes through a file whatever its size."""
        reservation.take_transfer()
        if route.method == "GET":
            return await self._models.call(name, RawRequest(route.operation), reservation)
        key, size = checks.idempotency_key(headers), await self._size(name, "bytes", reservation)
        # A model that has not yet trained may lack most of its optimiser's state.
        most = max(2 * size, self._settings.limits.max_model_bytes) + LONGEST_HEADER
        with self._spool.new_file() as (file, path):
            digest = await self._reader.spool(receive, headers, file, most)
        try:
            request = RawRequest(route.operation, digest, key=key, file=path)
            return await self._models.call(name, request, reservation)
        finally:
            path.unlink(missing_ok=True)

    async def _size(self, name: str, which: str, reservation: Reservation) -> int:
        """Return a size from a model's description, or raise the error that describing it gives."""
        reply = await self._models.call(name, RawRequest("describe"), reservation)
        described = json.loads(reply.body)
        if reply.status != 200:
            raise ApiError(reply.status, **described["error"])
        return int(described[which])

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
            case "list_losses":
                return bodies.encode({"losses": {n: x.arguments for n, x in self._losses.items()}})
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
