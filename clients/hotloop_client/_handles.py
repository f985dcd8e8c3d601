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
    __slots__ = ("_client", "_kind", "_methods", "_name", "_options")

    def __init__(self, client: C, description: Fields) -> None:
        self._client = client
        self._name: str = description["name"]
        self._kind: str = description["kind"]
        self._noted(description)

    def _noted(self, description: Fields) -> Fields:
        """Keep what a new description says of the model, and return it."""
        self._options = copy.deepcopy(description["options"])
        self._methods: Fields = description.get("methods", {})
        return description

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


class MethodHandle(Generic[C]):
    """A served method, which is an attribute of its model `C`."""

    def __init__(self, model: C, name: str, methods: Fields) -> None:
        if name not in methods:
            raise AttributeError(f"{model!r} has no {name}. Its methods are {', '.join(methods)}.")
        self._model, self._name, self.__doc__ = model, name, methods[name]["summary"]

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._model!r}>"


class LossHandle(Generic[C]):
    def __init__(self, client: C, name: str, arguments: tuple[str, ...]) -> None:
        self._client, self._name, self._arguments = client, name, arguments

    def __repr__(self) -> str:
        return f"<remote loss {self._name}({', '.join(self._arguments)})>"

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the Julia function's arguments."""
        return self._arguments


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
