"""The asyncio client. It mirrors `_sync.py`, and a test holds the two together."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import httpx

from hotloop_client import _files, _own_requests, _requests
from hotloop_client._async_models import AsyncEmbedding, AsyncSAC
from hotloop_client._async_own import AsyncLoss, AsyncModel
from hotloop_client._exchange import Exchange, http_options
from hotloop_client._progress import Progress, checked_progress, watched_async
from hotloop_client._requests import ApiRequest, EmbeddingGrad, Fields, SacGrad, T
from hotloop_client._retry import Retry

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncClient:
    """A connection to `hotloop serve`. Tasks may share one.

    It takes the arguments of `Client`. Await whatever asks the server, including properties.

    Example:
        >>> async with AsyncClient("http://127.0.0.1:8000") as client:
        ...     agent = await client.create_sac("pendulum", obs_dim=3, action_dim=1)
        ...     print(await agent.stored)
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: float | None = 600.0,
        retry: Retry | None = None,
        httpx_options: Mapping[str, Any] | None = None,
        progress: Progress = False,
    ) -> None:
        self._progress = checked_progress(progress)
        options = {**http_options(url, token, timeout), **(httpx_options or {})}
        self._http, self._retry = httpx.AsyncClient(**options), retry or Retry()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Models stay on the server.

        Example:
            >>> await client.aclose()
        """
        await self._http.aclose()

    async def _send(self, call: ApiRequest[T]) -> T:
        exchange = Exchange(call, self._http, self._retry)
        if not (self._progress and exchange.steps > 0):
            return await self._persist(exchange)
        async with watched_async(self._http, exchange, self._progress):
            return await self._persist(exchange)

    async def _attempt(self, exchange: Exchange[T]) -> httpx.Response:
        if exchange.download is None:
            return await self._http.send(exchange.request)
        response = await self._http.send(exchange.request, stream=True)
        try:
            if response.is_success:
                with _files.replacing(exchange.download) as file:
                    async for piece in response.aiter_bytes(_files.PIECE_BYTES):
                        await asyncio.to_thread(file.write, piece)
            else:
                await response.aread()
        finally:
            await response.aclose()
        return response

    async def _persist(self, exchange: Exchange[T]) -> T:
        while True:
            try:
                response = await self._attempt(exchange)
            except httpx.RequestError as fault:
                await asyncio.sleep(exchange.pause_after(fault))
                continue
            if response.is_success:
                return exchange.result(response)
            await asyncio.sleep(exchange.pause_after(response))

    async def wait_until_ready(self) -> None:
        """Return once the server can take work, or raise when the retries run out.

        Example:
            >>> await client.wait_until_ready()
        """
        await self._send(_requests.ready())

    async def info(self) -> Fields:
        """Return the server's "versions", "backend", "device" and "limits".

        Example:
            >>> about = await client.info()
        """
        return await self._send(_requests.info())

    async def models(self) -> list[str]:
        """Return the sorted names of the models that are served.

        Example:
            >>> names = await client.models()
        """
        return await self._send(_requests.models())

    async def damaged_models(self) -> list[str]:
        """Return the sorted names of the stored models that the server could not load.

        Example:
            >>> names = await client.damaged_models()
        """
        return await self._send(_requests.damaged_models())

    async def recover(self, name: str) -> Fields:
        """Load a damaged model up to the damage, and return its description.

        `Client.recover` describes the arguments.

        Example:
            >>> about = await client.recover("pendulum")
        """
        return await self._send(_requests.recover(name))

    async def delete(self, name: str) -> None:
        """Stop a model's updates, and delete it with its stored state.

        `Client.delete` describes the arguments.

        Example:
            >>> await client.delete("pendulum")
        """
        await self._send(_requests.delete(name))

    async def create_sac(
        self, name: str, obs_dim: int, action_dim: int, **options: Any
    ) -> AsyncSAC:
        """Return a new agent, or the one of that name if it has the same arguments.

        `Client.create_sac` describes the arguments.

        Example:
            >>> agent = await client.create_sac("pendulum", 3, 1, hidden=(64, 64))
        """
        arguments = {"obs_dim": obs_dim, "action_dim": action_dim, **options}
        return AsyncSAC(self, await self._send(_requests.create(name, "sac", arguments)))

    async def create_embedding(
        self, name: str, vocab: int, dim: int, **options: Any
    ) -> AsyncEmbedding:
        """Return new tables, or those of that name if they have the same arguments.

        `Client.create_embedding` describes the arguments.

        Example:
            >>> words = await client.create_embedding("words", 1000, 16)
        """
        arguments = {"vocab": vocab, "dim": dim, **options}
        return AsyncEmbedding(
            self, await self._send(_requests.create(name, "embedding", arguments))
        )

    async def sac(self, name: str) -> AsyncSAC:
        """Return an agent that is already on the server.

        `Client.sac` describes the arguments.

        Example:
            >>> agent = await client.sac("pendulum")
        """
        return AsyncSAC(self, await self._send(_requests.describe(name, "sac")))

    async def embedding(self, name: str) -> AsyncEmbedding:
        """Return tables that are already on the server.

        `Client.embedding` describes the arguments.

        Example:
            >>> words = await client.embedding("words")
        """
        return AsyncEmbedding(self, await self._send(_requests.describe(name, "embedding")))

    async def model(self, name: str) -> AsyncModel:
        """Return a model that the server's operator named with `--model`.

        `Client.model` describes the arguments.

        Example:
            >>> model = await client.model("line")
        """
        return AsyncModel(self, await self._send(_requests.describe(name, "fused")))

    async def losses(self) -> list[str]:
        """Return the names of the Julia losses that are served.

        Example:
            >>> names = await client.losses()
        """
        return list(await self._send(_own_requests.losses()))

    async def loss(self, name: str) -> AsyncLoss:
        """Return a Julia loss that the server's operator named with `--loss`.

        `Client.loss` describes the arguments.

        Example:
            >>> ridge = await client.loss("ridge")
        """
        served = await self._send(_own_requests.losses())
        return AsyncLoss(self, name, _own_requests.arguments_of(name, served))

    async def embedding_grad(
        self,
        center: Any,
        context: Any,
        center_ids: Any,
        context_ids: Any,
        labels: Any,
        *,
        sparse: bool = False,
    ) -> EmbeddingGrad:
        """Return the skip-gram `(loss, d_center, d_context)`. The server stores nothing.

        `Client.embedding_grad` describes the arguments.

        Example:
            >>> loss, *grads = await client.embedding_grad([[1.0]], [[2.0]], [0], [0], [1])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        call = _requests.embedding_grad(None, sparse, center=center, context=context, **pairs)
        return await self._send(call)

    async def sac_grad(
        self,
        params: Mapping[str, Any],
        batch: Any,
        noise: Any = None,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> SacGrad:
        """Return SAC's `(losses, grads)`, each a dict by name. The server stores nothing.

        `Client.sac_grad` describes the arguments.

        Example:
            >>> losses, grads = await client.sac_grad(params, batch, seed=0)
        """
        return await self._send(_requests.sac_grad(params, batch, noise, seed, options))
