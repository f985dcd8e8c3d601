"""The blocking client."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import httpx

from hotloop_client import _files, _own_requests, _requests
from hotloop_client._exchange import Exchange, http_options
from hotloop_client._progress import Progress, checked_progress, watched
from hotloop_client._requests import ApiRequest, EmbeddingGrad, Fields, SacGrad, T
from hotloop_client._retry import Retry
from hotloop_client._sync_models import SAC, Embedding
from hotloop_client._sync_own import Loss, Model

if TYPE_CHECKING:
    from typing_extensions import Self


class Client:
    """A connection to `hotloop serve`. Threads may share one.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        token: The server's token. By default it is this process's `HOTLOOP_TOKEN`.
        timeout: The seconds that one attempt may wait for a reply, or `None` for no limit.
        retry: When to try again. A request is applied once, however often it is sent.
        httpx_options: Arguments for httpx's client, such as `verify` or `transport`.
        progress: `True` shows a bar during `update`, `train` and `run`. A function is instead
            given the finished steps and their total, a few times a second and at the end.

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
        progress: Progress = False,
    ) -> None:
        self._progress = checked_progress(progress)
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
        if not (self._progress and exchange.steps > 0):
            return self._persist(exchange)
        with watched(self._http, exchange, self._progress):
            return self._persist(exchange)

    def _attempt(self, exchange: Exchange[T]) -> httpx.Response:
        if exchange.download is None:
            return self._http.send(exchange.request)
        response = self._http.send(exchange.request, stream=True)
        try:
            if response.is_success:
                with _files.replacing(exchange.download) as file:
                    for piece in response.iter_bytes(_files.PIECE_BYTES):
                        file.write(piece)
            else:
                response.read()
        finally:
            response.close()
        return response

    def _persist(self, exchange: Exchange[T]) -> T:
        while True:
            try:
                response = self._attempt(exchange)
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

    def model(self, name: str) -> Model:
        """Return a model that the server's operator named with `--model`.

        Args:
            name: The model's name.

        Example:
            >>> model = client.model("line")
        """
        return Model(self, self._send(_requests.describe(name, "fused")))

    def losses(self) -> list[str]:
        """Return the names of the Julia losses that are served.

        Example:
            >>> names = client.losses()
        """
        return list(self._send(_own_requests.losses()))

    def loss(self, name: str) -> Loss:
        """Return a Julia loss that the server's operator named with `--loss`.

        Args:
            name: The loss's name.

        Example:
            >>> ridge = client.loss("ridge")
        """
        served = self._send(_own_requests.losses())
        return Loss(self, name, _own_requests.arguments_of(name, served))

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
