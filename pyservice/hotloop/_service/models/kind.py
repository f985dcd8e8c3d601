"""What the service needs from each kind of model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar

from hotloop._arrays import Array
from hotloop._backend import Placement
from hotloop._errors import InputError
from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits
from hotloop._service.storage.checkpoints import Checkpoint

Fields = Mapping[str, Any]
"""A decoded body, or a constructor's arguments, by name."""
Result = dict[str, Any] | None
"""An operation's arrays by name, or `None` for an empty reply."""

OWN_KIND = "fused"
"""The kind of a model that the operator's own code makes."""


class MisfitError(InputError):
    """A saved state is not one that this model can have. Clients may read the message."""


class ServedModel(abc.ABC):
    """A model behind its routes.

    Each name in `OPERATIONS` is a method that takes a body's `Fields` and a `Job`, and returns a
    `Result`. A method that changes the model first sets `changed`, to a function that returns the
    changed arrays. The owner calls that afterwards, even if training diverged or was stopped.
    """

    OPERATIONS: ClassVar[frozenset[str]]
    FILE_KIND: ClassVar[str]
    """What its checkpoint files call it."""
    changed: Callable[[], Mapping[str, Array]] | None = None

    def body_limits(self, limits: Limits) -> Limits:
        """Return the limits within which this model's bodies are read."""
        return limits

    @abc.abstractmethod
    def checkpoint(self) -> Checkpoint:
        """Return the whole state. Its arrays are not copies, so use it before the next request."""

    def exported(self) -> Checkpoint:
        """Return the same for a file, which says nothing of where the model runs."""
        options, arrays = self.checkpoint()
        machine = ("backend", "device", "tf32", "threads")
        return Checkpoint({name: x for name, x in options.items() if name not in machine}, arrays)

    @abc.abstractmethod
    def restore(self, saved: Checkpoint) -> None:
        """Take a file's state, or raise an `InputError` and change nothing."""

    @abc.abstractmethod
    def apply(self, arrays: Mapping[str, Array], /) -> None:
        """Replay a change: write back the arrays that `changed` or `configure` once returned."""

    @abc.abstractmethod
    def configure(self, settings: Fields) -> Mapping[str, Array]:
        """Change all of some settings or none, and return the change."""

    @abc.abstractmethod
    def options(self) -> Fields:
        """Return arguments that would create a model like this one."""

    @abc.abstractmethod
    def status(self) -> dict[str, Any]:
        """Return the part of a description that requests change, such as the steps taken."""

    @abc.abstractmethod
    def state_bytes(self) -> int:
        """Return the size of the arrays that `get_state` gives."""


class BuiltInModel(ServedModel):
    """A model that a client creates."""

    @abc.abstractmethod
    def __init__(
        self, arguments: Fields, limits: Limits, placement: Placement, saved: Checkpoint | None
    ) -> None:
        """Make a new model from a request's `arguments`, or restore the one that was `saved`."""

    @staticmethod
    @abc.abstractmethod
    def canonical(arguments: Fields, limits: Limits) -> Fields:
        """Return the arguments with defaults resolved, so that those of equal models are equal."""

    @staticmethod
    @abc.abstractmethod
    def checked_size(arguments: Fields, limits: Limits) -> int:
        """Return the bytes that a model would take, or raise a 422 if that is too many."""


def require_known(given: Iterable[str], known: Collection[str], what: str) -> None:
    """Raise a 422 for the first name that is not `what`, such as "a setting of this model"."""
    for name in given:
        if name not in known:
            others = f"Those are {', '.join(known)}." if known else "There are none."
            raise ApiError(422, "invalid", f"{name[:200]} is not {what}. {others}", name)


def merged_options(own: Fields, saved: Fields, free: Collection[str]) -> dict[str, Any]:
    """Return the options that a model has once it takes those that are `free` from a file.

    All others must be the same, so a file can't make the model any larger than it was allowed.
    """
    for name, value in own.items():
        plain = list(value) if isinstance(value, tuple) else value
        if name not in saved or (name not in free and saved[name] != plain):
            raise MisfitError(f"Its {name} is {saved.get(name)!r:.80}, and the model's {plain!r}.")
    return {**own, **{name: saved[name] for name in free}}
