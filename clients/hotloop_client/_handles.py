"""The name and the options of a remote model, which are read without a request."""

from __future__ import annotations

import copy
from typing import Any, Generic, TypeVar

from hotloop_client._arrays import Array
from hotloop_client._requests import Fields

C = TypeVar("C")
V = TypeVar("V")


class Handle(Generic[C]):
    # With slots, a mistaken `agent.gamma = 0.9` fails instead of quietly staying on this side.
    __slots__ = ("_client", "_kind", "_name", "_options")

    def __init__(self, client: C, description: Fields) -> None:
        self._client, self._options = client, description["options"]
        self._name: str = description["name"]
        self._kind: str = description["kind"]

    def __repr__(self) -> str:
        return f"<remote {self._kind} {self._name!r}>"

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self._name

    @property
    def options(self) -> Fields:
        """Arguments that make a new model like this one."""
        return copy.deepcopy(dict(self._options))


class _Option(Generic[V]):
    def __init__(self, key: str) -> None:
        self._key = key

    def __get__(self, model: Any, owner: type) -> V:
        value: V = self if model is None else model._options[self._key]  # type: ignore[assignment]
        return value


class AgentOptions:
    __slots__ = ()

    obs_dim = _Option[int]("obs_dim")
    action_dim = _Option[int]("action_dim")
    gamma = _Option[float]("gamma")
    tau = _Option[float]("tau")
    target_entropy = _Option[float]("target_entropy")
    lr = _Option[float]("critic_lr")
    actor_lr = _Option[float]("actor_lr")
    critic_lr = _Option[float]("critic_lr")
    alpha_lr = _Option[float]("alpha_lr")


class TableOptions:
    __slots__ = ()

    vocab = _Option[int]("vocab")
    dim = _Option[int]("dim")
    optimizer = _Option[str]("optimizer")
    lr = _Option[float]("lr")

    @staticmethod
    def _frozen(table: Array) -> Array:
        table.flags.writeable = False  # A write would never reach the server.
        return table
