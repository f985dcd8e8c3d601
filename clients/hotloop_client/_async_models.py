"""The asyncio client's handles on the built-in models, and what all models share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop_client import _requests
from hotloop_client._arrays import Array
from hotloop_client._handles import AgentOptions, Handle, TableOptions
from hotloop_client._requests import EmbeddingGrad, Fields, SacGrad

if TYPE_CHECKING:
    from hotloop_client._async import AsyncClient  # noqa: F401 (it is named in quotes)


class _Model(Handle["AsyncClient"]):
    __slots__ = ()

    async def describe(self) -> Fields:
        """Return the model's options, size and counters, without waiting for an update.

        `SAC.describe` describes this in full.

        Example:
            >>> about = await agent.describe()
        """
        about = await self._client._send(_requests.describe(self.name, self._kind))
        return self._noted(about)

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

    async def configure(self, **settings: Any) -> Fields:
        """Change settings for later updates, all or none, and return the model's description.

        `SAC.configure` describes the arguments.

        Example:
            >>> about = await agent.configure(lr=1e-4, gamma=0.98)
        """
        return self._noted(await self._client._send(_requests.configure(self.name, settings)))

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Download the whole model, with its optimisers and any buffer, to a checkpoint.

        `SAC.save` describes the arguments.

        Example:
            >>> await agent.save("agent.safetensors")
        """
        await self._client._send(_requests.save(self.name, path))

    async def load_checkpoint(self, path: str | os.PathLike[str]) -> Fields:
        """Replace the whole model by a checkpoint of one like it, and return its description.

        `SAC.load_checkpoint` describes the arguments.

        Example:
            >>> await agent.save("agent.safetensors")
            >>> about = await agent.load_checkpoint("agent.safetensors")
        """
        return self._noted(await self._client._send(_requests.load_checkpoint(self.name, path)))

    async def snapshot(self, name: str) -> Fields:
        """Keep a copy of the whole model on the server, and return its "name", "bytes" and "taken".

        `SAC.snapshot` describes the arguments.

        Example:
            >>> about = await agent.snapshot("good")
        """
        return await self._client._send(_requests.take_snapshot(self.name, name))

    async def snapshots(self) -> list[Fields]:
        """Return the "name", "bytes" and "taken" of each of the model's snapshots.

        Example:
            >>> names = [x["name"] for x in await agent.snapshots()]
        """
        return await self._client._send(_requests.snapshots(self.name))

    async def restore(self, name: str) -> Fields:
        """Go back to a snapshot, which is kept, and return the model's description.

        `SAC.restore` describes the arguments.

        Example:
            >>> about = await agent.snapshot("good")
            >>> about = await agent.restore("good")
        """
        return self._noted(await self._client._send(_requests.restore(self.name, name)))

    async def delete_snapshot(self, name: str) -> None:
        """Delete a snapshot.

        `SAC.delete_snapshot` describes the arguments.

        Example:
            >>> about = await agent.snapshot("good")
            >>> await agent.delete_snapshot("good")
        """
        await self._client._send(_requests.delete_snapshot(self.name, name))


class _Tables(_Model):
    __slots__ = ()

    async def rows(self, ids: Any, *, table: str | None = None) -> Any:
        """Return rows of an embedding table, as `[*ids.shape, dim]`.

        `Embedding.rows` describes the arguments.

        Example:
            >>> vectors = await words.rows([0, 3], table="context")
        """
        return await self._client._send(_requests.rows(self.name, ids, table))

    async def neighbours(
        self, ids: Any = None, k: int = 10, *, vectors: Any = None, table: str | None = None
    ) -> tuple[Any, Any]:
        """Return the `(ids, similarities)` of each query's nearest rows by cosine, best first.

        `Embedding.neighbours` describes the arguments.

        Example:
            >>> ids, similarities = await words.neighbours([0, 3], k=2)
        """
        return await self._client._send(_requests.neighbours(self.name, ids, vectors, k, table))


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


class AsyncEmbedding(_Tables, TableOptions):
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
