"""The asyncio client. It mirrors `_sync.py`, and a test holds the two together."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, Self

import httpx
import numpy as np

from hotloop_client import _calls
from hotloop_client._arrays import Array
from hotloop_client._calls import Call, EmbeddingGrad, Fields, SacGrad, T
from hotloop_client._exchange import Exchange, http_options
from hotloop_client._handles import AgentOptions, Handle, TableOptions
from hotloop_client._retry import Retry


class AsyncClient:
    """A connection to `hotloop serve`. Tasks may share one.

    Args:
        url: such as "http://127.0.0.1:8000".
        token: the server's. By default, this process's `HOTLOOP_TOKEN`.
        timeout: the seconds that one attempt may wait for a reply.
        retry: when to try again. A request is applied once, however often it is sent.
        httpx_options: for httpx's client, such as `verify` or `transport`.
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
        """Close the connections. Models stay on the server."""
        await self._http.aclose()

    async def _send(self, call: Call[T]) -> T:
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
        """Return once the server has warmed up, or raise when the retries run out."""
        await self._send(_calls.ready())

    async def info(self) -> Fields:
        """The server's "versions", "device" and "limits"."""
        return await self._send(_calls.info())

    async def models(self) -> list[str]:
        """The names of the server's models."""
        return await self._send(_calls.models())

    async def delete(self, name: str) -> None:
        """Delete a model and its stored state."""
        await self._send(_calls.delete(name))

    async def create_sac(
        self, name: str, obs_dim: int, action_dim: int, **options: Any
    ) -> AsyncSAC:
        """A new agent, or the one of that name if it was made with the same arguments."""
        arguments = {"obs_dim": obs_dim, "action_dim": action_dim, **options}
        return AsyncSAC(self, await self._send(_calls.create(name, "sac", arguments)))

    async def create_embedding(
        self, name: str, vocab: int, dim: int, **options: Any
    ) -> AsyncEmbedding:
        """New tables, or those of that name if they were made with the same arguments."""
        arguments = {"vocab": vocab, "dim": dim, **options}
        return AsyncEmbedding(self, await self._send(_calls.create(name, "embedding", arguments)))

    async def sac(self, name: str) -> AsyncSAC:
        """An agent that exists."""
        return AsyncSAC(self, await self._send(_calls.describe(name, "sac")))

    async def embedding(self, name: str) -> AsyncEmbedding:
        """Tables that exist."""
        return AsyncEmbedding(self, await self._send(_calls.describe(name, "embedding")))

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
        """`(loss, d_center, d_context)`, as `hotloop.embedding_grad` gives them."""
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        call = _calls.embedding_grad(None, sparse, center=center, context=context, **pairs)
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
        """`(losses, grads)` of the agent whose `state_dict` is `params`."""
        return await self._send(_calls.sac_grad(params, batch, noise, seed, options))


class _Model(Handle[AsyncClient]):
    __slots__ = ()

    async def describe(self) -> Fields:
        """The model's options, size and counters, as they are now."""
        return await self._client._send(_calls.describe(self.name, self._kind))

    async def state_dict(self) -> dict[str, Array]:
        """Copies of the weights."""
        return await self._client._send(_calls.get_state(self.name))

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy weights in. The optimiser's state stays as it is."""
        await self._client._send(_calls.put_state(self.name, state))


class AsyncSAC(_Model, AgentOptions):
    """A `hotloop.SAC` on the server."""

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
        """Copy one transition, or a batch of them, into the buffer."""
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        ends = {"terminated": terminated, "truncated": truncated}
        await self._client._send(_calls.add(self.name, **step, **ends, env_ids=env_ids))

    async def act(self, obs: Any, deterministic: bool = False) -> Any:
        """An action for one observation, or one for each of a batch."""
        return await self._client._send(_calls.act(self.name, obs, deterministic))

    async def update(self, steps: int = 1, *, indices: Any = None, noise: Any = None) -> Fields:
        """Run `steps` updates, and return "critic_loss", "actor_loss" and "alpha" for each."""
        return await self._client._send(_calls.update(self.name, steps, indices, noise))

    async def grad(self, batch: Any, noise: Any = None, *, seed: int | None = None) -> SacGrad:
        """The losses and their gradients. Without `noise` the server draws it, from `seed`."""
        return await self._client._send(_calls.agent_grad(self.name, batch, noise, seed))


class AsyncEmbedding(_Model, TableOptions):
    """A `hotloop.Embedding` on the server."""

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
        """Take one step for each row of three `[steps, batch]` arrays, and return the losses."""
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return await self._client._send(_calls.train(self.name, **pairs))

    async def grad(
        self, center_ids: Any, context_ids: Any, labels: Any, *, sparse: bool = False
    ) -> EmbeddingGrad:
        """`(loss, d_center, d_context)` at the present tables. It changes nothing."""
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return await self._client._send(_calls.embedding_grad(self.name, sparse, **pairs))
