"""The blocking client."""

from __future__ import annotations

import time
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


class Client:
    """A connection to `hotloop serve`. Threads may share one.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        token: The server's token. By default it is this process's `HOTLOOP_TOKEN`.
        timeout: The seconds that one attempt may wait for a reply, or `None` for no limit.
        retry: When to try again. A request is applied once, however often it is sent.
        httpx_options: Arguments for httpx's client, such as `verify` or `transport`.

    Example:
        >>> with Client("http://127.0.0.1:8000") as client:
        ...     agent = client.create_sac("pendulum", obs_dim=3, action_dim=1)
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
        """Close the connections. Models stay on the server.

        Example:
            >>> client.close()
        """
        self._http.close()

    def _send(self, call: ApiRequest[T]) -> T:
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
        """Return once the server can take work, or raise when the retries run out.

        Example:
            >>> client.wait_until_ready()
        """
        self._send(_requests.ready())

    def info(self) -> Fields:
        """Return the server's "versions", "backend", "device" and "limits".

        Example:
            >>> about = client.info()
        """
        return self._send(_requests.info())

    def models(self) -> list[str]:
        """Return the sorted names of the models that are served.

        Example:
            >>> names = client.models()
        """
        return self._send(_requests.models())

    def damaged_models(self) -> list[str]:
        """Return the sorted names of the stored models that the server could not load.

        Example:
            >>> names = client.damaged_models()
        """
        return self._send(_requests.damaged_models())

    def recover(self, name: str) -> Fields:
        """Load a damaged model up to the damage, and return its description.

        The changes after the damage are given up. The server keeps a copy of the damaged file.

        Args:
            name: The model's name.

        Example:
            >>> about = client.recover("pendulum")
        """
        return self._send(_requests.recover(name))

    def delete(self, name: str) -> None:
        """Stop a model's updates, and delete it with its stored state.

        Args:
            name: The model's name.

        Example:
            >>> client.delete("pendulum")
        """
        self._send(_requests.delete(name))

    def create_sac(self, name: str, obs_dim: int, action_dim: int, **options: Any) -> SAC:
        """Return a new agent, or the one of that name if it has the same arguments.

        Args:
            name: 1 to 64 of `A-Z a-z 0-9 _ . -`, starting with a letter or digit.
            obs_dim: The length of an observation.
            action_dim: The length of an action.
            **options: Further arguments of `hotloop.SAC`, such as `hidden` and `lr`.

        Example:
            >>> agent = client.create_sac("pendulum", 3, 1, hidden=(64, 64))
        """
        arguments = {"obs_dim": obs_dim, "action_dim": action_dim, **options}
        return SAC(self, self._send(_requests.create(name, "sac", arguments)))

    def create_embedding(self, name: str, vocab: int, dim: int, **options: Any) -> Embedding:
        """Return new tables, or those of that name if they have the same arguments.

        Args:
            name: 1 to 64 of `A-Z a-z 0-9 _ . -`, starting with a letter or digit.
            vocab: The rows in each table.
            dim: The length of a row.
            **options: Further arguments of `hotloop.Embedding`, such as `optimizer`.

        Example:
            >>> words = client.create_embedding("words", 1000, 16)
        """
        arguments = {"vocab": vocab, "dim": dim, **options}
        return Embedding(self, self._send(_requests.create(name, "embedding", arguments)))

    def sac(self, name: str) -> SAC:
        """Return an agent that is already on the server.

        Args:
            name: The model's name.

        Example:
            >>> agent = client.sac("pendulum")
        """
        return SAC(self, self._send(_requests.describe(name, "sac")))

    def embedding(self, name: str) -> Embedding:
        """Return tables that are already on the server.

        Args:
            name: The model's name.

        Example:
            >>> words = client.embedding("words")
        """
        return Embedding(self, self._send(_requests.describe(name, "embedding")))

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
        """Return the skip-gram `(loss, d_center, d_context)`. The server stores nothing.

        Args:
            center: `[rows, dim]`, the vectors of center words.
            context: `[rows, dim]`, the vectors of context words.
            center_ids: `[pairs]` rows of `center`, counted from 0.
            context_ids: `[pairs]` rows of `context`.
            labels: `[pairs]`, 1 for a true pair and 0 for a negative sample.
            sparse: Whether each gradient is `(ids, rows)`, with only the rows that were used.

        Example:
            >>> loss, *grads = client.embedding_grad([[1.0]], [[2.0]], [0], [0], [1])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        call = _requests.embedding_grad(None, sparse, center=center, context=context, **pairs)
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
        """Return SAC's `(losses, grads)`, each a dict by name. The server stores nothing.

        Args:
            params: An agent's `state_dict`, whose shapes give the networks' sizes.
            batch: `obs`, `action`, `reward`, `next_obs` and `terminated`, by name or in order.
            noise: `[2, batch, action_dim]`, standard normal. By default the server draws it.
            seed: The seed for that draw.
            **options: Any of `activation`, `gamma`, `target_entropy`, `target_critics`, `actor_q`,
                `dropout` and `dtype`, as in `hotloop.SAC`.

        Example:
            >>> losses, grads = client.sac_grad(params, batch, seed=0)
        """
        return self._send(_requests.sac_grad(params, batch, noise, seed, options))


class _Model(Handle[Client]):
    __slots__ = ()

    def describe(self) -> Fields:
        """Return the model's options, size and counters, without waiting for an update.

        During one, "running" has its "finished_steps" and "steps". Otherwise it is `None`.

        Example:
            >>> about = agent.describe()
        """
        return self._client._send(_requests.describe(self.name, self._kind))

    def stop(self) -> Fields:
        """Stop the updates that are running or waiting, and return the model's description.

        Their finished steps are kept, and their callers get a `StoppedError`.

        Example:
            >>> about = agent.stop()
        """
        return self._client._send(_requests.stop(self.name))

    def state_dict(self) -> dict[str, Array]:
        """Return copies of the weights, by name.

        Example:
            >>> weights = agent.state_dict()
        """
        return self._client._send(_requests.get_state(self.name))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the weights. The optimiser's state stays as it is.

        Args:
            state: Arrays with the keys and shapes that `state_dict` gives.

        Example:
            >>> agent.load_state_dict(weights)
        """
        self._client._send(_requests.put_state(self.name, state))


class SAC(_Model, AgentOptions):
    """A `hotloop.SAC` on the server. Get one from `Client.create_sac` or `sac`."""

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
        """Copy one transition into the replay buffer, or a batch along a leading axis.

        Args:
            obs: `[obs_dim]`, the observation before the step.
            action: `[action_dim]`, in [-1, 1].
            reward: The step's reward.
            next_obs: `[obs_dim]`, the observation after the step.
            terminated: Whether the episode reached a final state.
            truncated: Whether the episode was cut off, as by a time limit.
            env_ids: Which environment each transition came from, counted from 0.

        Example:
            >>> agent.add([1, 0, 0], [0.5], -1.0, [0.9, 0.1, 0], False)
        """
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        ends = {"terminated": terminated, "truncated": truncated}
        self._client._send(_requests.add(self.name, **step, **ends, env_ids=env_ids))

    def act(self, obs: Any, deterministic: bool = False) -> Any:
        """Return an action in [-1, 1] for one observation, or for each of a batch.

        Args:
            obs: `[obs_dim]` or `[batch, obs_dim]`.
            deterministic: Whether to use the policy's mean, and not a sample.

        Example:
            >>> action = agent.act([1, 0, 0], deterministic=True)
        """
        return self._client._send(_requests.act(self.name, obs, deterministic))

    def update(self, steps: int = 1, *, indices: Any = None, noise: Any = None) -> Fields:
        """Run updates, and return the "critic_loss", "actor_loss" and "alpha" of each.

        Args:
            steps: The number of updates.
            indices: `[steps, batch_size]` rows of the buffer. By default they are sampled.
            noise: `[steps, 2, batch_size, action_dim]`, standard normal. By default it is drawn.

        Example:
            >>> metrics = agent.update(1000)
        """
        return self._client._send(_requests.update(self.name, steps, indices, noise))

    def grad(self, batch: Any, noise: Any = None, *, seed: int | None = None) -> SacGrad:
        """Return `(losses, grads)` at the present weights, each a dict. It changes nothing.

        Args:
            batch: `obs`, `action`, `reward`, `next_obs` and `terminated`, by name or in order.
            noise: `[2, batch, action_dim]`, standard normal. By default the server draws it.
            seed: The seed for that draw.

        Example:
            >>> losses, grads = agent.grad(batch, seed=0)
        """
        return self._client._send(_requests.agent_grad(self.name, batch, noise, seed))


class Embedding(_Model, TableOptions):
    """A `hotloop.Embedding` on the server. Get one from `Client.create_embedding`."""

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
        """Take one step for each row of the arguments, and return the steps' losses.

        Args:
            center_ids: `[steps, batch]` rows of `center`, counted from 0.
            context_ids: `[steps, batch]` rows of `context`.
            labels: `[steps, batch]`, 1 for a true pair and 0 for a negative sample.

        Example:
            >>> losses = words.train([[0, 1]], [[2, 3]], [[1, 0]])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return self._client._send(_requests.train(self.name, **pairs))

    def grad(
        self, center_ids: Any, context_ids: Any, labels: Any, *, sparse: bool = False
    ) -> EmbeddingGrad:
        """Return `(loss, d_center, d_context)` at the present tables. It changes nothing.

        Args:
            center_ids: `[pairs]` rows of `center`, counted from 0.
            context_ids: `[pairs]` rows of `context`.
            labels: `[pairs]`, 1 for a true pair and 0 for a negative sample.
            sparse: Whether each gradient is `(ids, rows)`, with only the rows that were used.

        Example:
            >>> loss, d_center, d_context = words.grad([0, 1], [2, 3], [1, 0])
        """
        pairs = {"center_ids": center_ids, "context_ids": context_ids, "labels": labels}
        return self._client._send(_requests.embedding_grad(self.name, sparse, **pairs))
