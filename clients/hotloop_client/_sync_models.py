"""The blocking client's handles on the built-in models, and what all models share."""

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
    from hotloop_client._sync import Client  # noqa: F401 (it is named in quotes)


class _Model(Handle["Client"]):
    __slots__ = ()

    def describe(self) -> Fields:
        """Return the model's options, size and counters, without waiting for an update.

        During one, "running" has its "finished_steps" and "steps". Otherwise it is `None`.

        Example:
            >>> about = agent.describe()
        """
        about = self._client._send(_requests.describe(self.name, self._kind))
        return self._noted(about)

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

    def configure(self, **settings: Any) -> Fields:
        """Change settings for later updates, all or none, and return the model's description.

        Args:
            **settings: New values for any of the description's "settings".

        Example:
            >>> about = agent.configure(lr=1e-4, gamma=0.98)
        """
        return self._noted(self._client._send(_requests.configure(self.name, settings)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Download the whole model, with its optimisers and any buffer, to a checkpoint.

        Args:
            path: The file to write. It is replaced only once the new one is whole.

        Example:
            >>> agent.save("agent.safetensors")
        """
        self._client._send(_requests.save(self.name, path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> Fields:
        """Replace the whole model by a checkpoint of one like it, and return its description.

        Args:
            path: A file that `save` wrote, here or on a local model.

        Example:
            >>> agent.save("agent.safetensors")
            >>> about = agent.load_checkpoint("agent.safetensors")
        """
        return self._noted(self._client._send(_requests.load_checkpoint(self.name, path)))

    def snapshot(self, name: str) -> Fields:
        """Keep a copy of the whole model on the server, and return its "name", "bytes" and "taken".

        Args:
            name: What to call it. It replaces any snapshot of this name.

        Example:
            >>> about = agent.snapshot("good")
        """
        return self._client._send(_requests.take_snapshot(self.name, name))

    def snapshots(self) -> list[Fields]:
        """Return the "name", "bytes" and "taken" of each of the model's snapshots.

        Example:
            >>> names = [x["name"] for x in agent.snapshots()]
        """
        return self._client._send(_requests.snapshots(self.name))

    def restore(self, name: str) -> Fields:
        """Go back to a snapshot, which is kept, and return the model's description.

        Args:
            name: The snapshot's name.

        Example:
            >>> about = agent.snapshot("good")
            >>> about = agent.restore("good")
        """
        return self._noted(self._client._send(_requests.restore(self.name, name)))

    def delete_snapshot(self, name: str) -> None:
        """Delete a snapshot.

        Args:
            name: The snapshot's name.

        Example:
            >>> about = agent.snapshot("good")
            >>> agent.delete_snapshot("good")
        """
        self._client._send(_requests.delete_snapshot(self.name, name))


class _Tables(_Model):
    __slots__ = ()

    def rows(self, ids: Any, *, table: str | None = None) -> Any:
        """Return rows of an embedding table, as `[*ids.shape, dim]`.

        Args:
            ids: The rows, counted from 0.
            table: One of the description's "tables". By default it is the first.

        Example:
            >>> vectors = words.rows([0, 3], table="context")
        """
        return self._client._send(_requests.rows(self.name, ids, table))

    def neighbours(
        self, ids: Any = None, k: int = 10, *, vectors: Any = None, table: str | None = None
    ) -> tuple[Any, Any]:
        """Return the `(ids, similarities)` of each query's nearest rows by cosine, best first.

        Args:
            ids: The rows to search around. Each is left out of its own neighbours.
            k: The most neighbours to find for each.
            vectors: `[..., dim]` points to search around, in place of `ids`.
            table: One of the description's "tables". By default it is the first.

        Example:
            >>> ids, similarities = words.neighbours([0, 3], k=2)
        """
        return self._client._send(_requests.neighbours(self.name, ids, vectors, k, table))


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


class Embedding(_Tables, TableOptions):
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
