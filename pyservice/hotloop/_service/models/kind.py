"""What the service needs from each kind of model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from hotloop._arrays import Array
from hotloop._backend import Placement
from hotloop._service.settings import Limits

Fields = Mapping[str, Any]
"""A decoded body, or a constructor's arguments, by name."""
Result = dict[str, Any] | None
"""An operation's arrays by name, or `None` for an empty reply."""


class Checkpoint(NamedTuple):
    """All that is needed to make a model again."""

    options: Fields
    arrays: Mapping[str, Array]


class ServedModel(abc.ABC):
    """A model behind its routes.

    Each name in `OPERATIONS` is a method that takes a body's `Fields` and a `Job`, and returns a
    `Result`. A method that changes the model first sets `changed`, to a function that returns the
    changed arrays. The owner calls that afterwards, even if training diverged or was stopped.
    """

    OPERATIONS: ClassVar[frozenset[str]]
    changed: Callable[[], Mapping[str, Array]] | None = None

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

    @abc.abstractmethod
    def checkpoint(self) -> Checkpoint:
        """Return the whole state. Its arrays are not copies, so use it before the next request."""

    @abc.abstractmethod
    def apply(self, arrays: Mapping[str, Array], /) -> None:
        """Replay a change: write back the arrays that `changed` once returned."""

    @abc.abstractmethod
    def options(self) -> Fields:
        """Return arguments that would create a model like this one."""

    @abc.abstractmethod
    def counters(self) -> dict[str, int]:
        """Return the counts that a description reports, such as the steps taken."""

    @abc.abstractmethod
    def state_bytes(self) -> int:
        """Return the size of the arrays that `get_state` gives."""
