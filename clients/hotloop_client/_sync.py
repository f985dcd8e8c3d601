"""The blocking client."""

from __future__ import annotations

import time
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


class Client:
    """A connection to `hotloop serve`. Threads may share one.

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
        self._http, self._retry = httpx.Client(**options), retry or Retry()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Models stay on the server."""
        self._http.close()

    def _send(self, call: Call[T]) -> T:
        exchange = Exchange(call, self._http, self._retry)
        while True:
            try:
                response = self._http.send(exchange.request)
            except httpx.RequestError as fault:
                time.sleep(exchange.pause_after(fault))
                continue
            if response.is_success:
                return exchange.result(response)
            time.sleep(exchange.pause_after(response))

    def wait_until_ready(self) -> None:
        """Return once the server has warmed up, or raise when the retries run out."""
        self._send(_calls.ready())

    def info(self) -> Fields:
        """The server's "versions", "device" and "limits"."""
        return self._send(_calls.info())

    def models(self) -> list[str]:
        """The names of the server's models."""
        return self._send(_calls.models())

    def delete(self, name: str) -> None:
        """Delete a model and its stored state."""
        self._send(_calls.delete(name))

    def create_sac(self, name: str, obs_dim: int, action_dim: int, **options: Any) -> SAC:
        """A new agent, or the one of that name if it was made with the same arguments."""
        arguments = {"obs_dim": obs_dim, "action_dim": action_dim, **options}
        return SAC(self, self._send(_calls.create(name, "sac", arguments)))

    def create_embedding(self, name: str, vocab: int, dim: int, **options: Any) -> Embedding:
        """New tables, or those of that name if they were made with the same arguments."""
        arguments = {"vocab": vocab, "dim": dim, **options}
        return Embedding(self, self._send(_calls.create(name, "embedding", arguments)))

    def sac(self, name: str) -> SAC:
        """An agent that exists."""
        return SAC(self, self._send(_calls.describe(name, "sac")))

    def embedding(self, name: str) -> Embedding:
        """Tables that exist."""
        return Embedding(self, self._send(_calls.describe(name, "embedding")))

    def embedding_grad(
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
        return self._send(call)

    def sac_grad(
        self,
        params: Mapping[str, Any],
        batch: Any,
        noise: Any = None,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> SacGrad:
        """`(losses, grads)` of the agent whose `state_dict` is `params`."""
        return self._send(_calls.sac_grad(params, batch, noise, seed, options))


class _Model(Handle[Client]):
    __slots__ = ()

    def describe(self) -> Fields:
        """The model's options, size and counters, as they are now."""
        return self._client._send(_calls.describe(self.name, self._kind))

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights."""
        return self._client._send(_calls.get_state(self.name))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy weights in. The optimiser's state stays as it is."""
        self._client._send(_calls.put_state(self.name, state))


class SAC(_Model, AgentOptions):
    """A `hotloop.SAC` on the server."""

    __slots__ = ()

    @property
    def stored(self) -> int:
        """How many transitions the buffer holds."""
        return int(self.describe()["stored"])

    @property
    def updates(self) -> int:
        """How many updates the agent has had."""
        return int(self.describe()["updates"])

    @property
    def alpha(self) -> float:
        """The entropy coefficient now."""
        return float(np.exp(self.state_dict()["log_ent_coef"][0]))

    def add(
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
        self._client._send(_calls.add(self.name, **step, **ends, env_ids=env_ids))

    def act(self, obs: Any, deterministic: bool = False) -> Any:
        """An action for one observation, or one for each of a batch."""
        return self._client._send(_calls.act(self.name, obs, deterministic))

    def update(self, steps: int = 1, *, indices: Any = None, noise: Any = None) -> Fields:
        """Run `steps` updates, and return "critic_loss", "actor_loss" and "alpha" for each."""
        return self._client._send(_calls.update(self.name, steps, indices, noise))

    def grad(self, batch: Any, noise: Any = None, *, seed: int | None = None) -> SacGrad:
        """The losses and their gradients. Without `noise` the server draws it, from `seed`."""
        return self._client._send(_calls.agent_grad(self.name, batch, noise, seed))


class Embedding(_Model, TableOptions):
    """A `hotloop.Embedding` on the server."""

    __slots__ = ()

    @property
    def steps(self) -> int:
        """The steps taken so far."""
        return int(self.describe()["steps"])

    @property
    def center(self) -> Array:
        """A read-only copy of the center vectors."""
        return self._frozen(self.state_dict()["center"])

    @property
    def context(self) -> Array:
        """A read-only copy of the context vectors."""
        return self._frozen(self.state_dict()["context"])

    def train(self, center_ids: Any, context_ids: Any, labels: Any) -> Any:
        """Take one step for each row of three `[steps, batch]` arrays, and return the losses."""
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return self._client._send(_calls.train(self.name, **pairs))

    def grad(
        self, center_ids: Any, context_ids: Any, labels: Any, *, sparse: bool = False
    ) -> EmbeddingGrad:
        """`(loss, d_center, d_context)` at the present tables. It changes nothing."""
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return self._client._send(_calls.embedding_grad(self.name, sparse, **pairs))
