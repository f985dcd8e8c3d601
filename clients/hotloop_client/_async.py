"""The asyncio client. It mirrors `_sync.py`, and a test holds the two together."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

import httpx
import numpy as np
from typing_extensions import Self

from hotloop_client import _requests
from hotloop_client._arrays import Array
from hotloop_client._exchange import Exchange, http_options
from hotloop_client._handles import AgentOptions, Handle, TableOptions
from hotloop_client._requests import ApiRequest, EmbeddingGrad, Fields, SacGrad, T
from hotloop_client._retry import Retry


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
    ) -> None:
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
        while True:
            try:
                response = await self._http.send(exchange.request)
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


class _Model(Handle[AsyncClient]):
    __slots__ = ()

    async def describe(self) -> Fields:
        """Return the model's options, size and counters, without waiting for an update.

        `SAC.describe` describes this in full.

        Example:
            >>> about = await agent.describe()
        """
        return await self._client._send(_requests.describe(self.name, self._kind))

    async def stop(self) -> Fields:
        """Stop the updates that are running or waiting, and return the model's description.

        `SAC.stop` describes this in full.

        Example:
            >>> about = await agent.stop()
        """
        return await self._client._send(_requests.stop(self.name))

    async def state_dict(self) -> dict[str, Array]:
        """Return copies of the weights, by name.

        Example:
            >>> weights = await agent.state_dict()
        """
        return await self._client._send(_requests.get_state(self.name))

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the weights. The optimiser's state stays as it is.

        `SAC.load_state_dict` describes the arguments.

        Example:
            >>> await agent.load_state_dict(weights)
        """
        await self._client._send(_requests.put_state(self.name, state))


class AsyncSAC(_Model, AgentOptions):
    """A `hotloop.SAC` on the server. Get one from `AsyncClient.create_sac` or `sac`."""

    __slots__ = ()

    @property
    async def stored(self) -> int:
        """How many transitions the buffer holds."""
        return int((await self.describe())["stored"])

    @property
    async def updates(self) -> int:
        """How many updates the agent has had."""
        return int((await self.describe())["updates"])

    @property
    async def alpha(self) -> float:
        """The entropy coefficient now."""
        return float(np.exp((await self.state_dict())["log_ent_coef"][0]))

    async def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        env_ids: Any = None,
    ) -> None:
        """Copy one transition into the replay buffer, or a batch along a leading axis.

        `SAC.add` describes the arguments.

        Example:
            >>> await agent.add([1, 0, 0], [0.5], -1.0, [0.9, 0.1, 0], False)
        """
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        ends = {"terminated": terminated, "truncated": truncated}
        await self._client._send(_requests.add(self.name, **step, **ends, env_ids=env_ids))

    async def act(self, obs: Any, deterministic: bool = False) -> Any:
        """Return an action in [-1, 1] for one observation, or for each of a batch.

        `SAC.act` describes the arguments.

        Example:
            >>> action = await agent.act([1, 0, 0], deterministic=True)
        """
        return await self._client._send(_requests.act(self.name, obs, deterministic))

    async def update(self, steps: int = 1, *, indices: Any = None, noise: Any = None) -> Fields:
        """Run updates, and return the "critic_loss", "actor_loss" and "alpha" of each.

        `SAC.update` describes the arguments.

        Example:
            >>> metrics = await agent.update(1000)
        """
        return await self._client._send(_requests.update(self.name, steps, indices, noise))

    async def grad(self, batch: Any, noise: Any = None, *, seed: int | None = None) -> SacGrad:
        """Return `(losses, grads)` at the present weights, each a dict. It changes nothing.

        `SAC.grad` describes the arguments.

        Example:
            >>> losses, grads = await agent.grad(batch, seed=0)
        """
        return await self._client._send(_requests.agent_grad(self.name, batch, noise, seed))


class AsyncEmbedding(_Model, TableOptions):
    """A `hotloop.Embedding` on the server. Get one from `AsyncClient.create_embedding`."""

    __slots__ = ()

    @property
    async def steps(self) -> int:
        """The steps taken so far."""
        return int((await self.describe())["steps"])

    @property
    async def center(self) -> Array:
        """A read-only copy of the center vectors."""
        return self._frozen((await self.state_dict())["center"])

    @property
    async def context(self) -> Array:
        """A read-only copy of the context vectors."""
        return self._frozen((await self.state_dict())["context"])

    async def train(self, center_ids: Any, context_ids: Any, labels: Any) -> Any:
        """Take one step for each row of the arguments, and return the steps' losses.

        `Embedding.train` describes the arguments.

        Example:
            >>> losses = await words.train([[0, 1]], [[2, 3]], [[1, 0]])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return await self._client._send(_requests.train(self.name, **pairs))

    async def grad(
        self, center_ids: Any, context_ids: Any, labels: Any, *, sparse: bool = False
    ) -> EmbeddingGrad:
        """Return `(loss, d_center, d_context)` at the present tables. It changes nothing.

        `Embedding.grad` describes the arguments.

        Example:
            >>> loss, d_center, d_context = await words.grad([0, 1], [2, 3], [1, 0])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return await self._client._send(_requests.embedding_grad(self.name, sparse, **pairs))
