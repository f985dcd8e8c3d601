"""The values that pass between the HTTP app and the models. Ray pickles them between processes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from hotloop._service.memory import Reservation

JSON = "application/json"
BINARY = "application/x-safetensors"


class RawRequest(NamedTuple):
    """A request whose headers are checked, and whose body is not yet parsed."""

    operation: str
    """The route's `operation` in `api.routes`, such as "update"."""
    body: bytes = b""
    content_type: str = JSON
    accept: str = JSON
    key: str | None = None
    """The `Idempotency-Key` header."""
    target: str = ""
    """The method, the snapshot or the loss that the path names."""
    file: Path | None = None
    """Where an uploaded checkpoint is. `body` is then its digest."""


class Reply(NamedTuple):
    """A response, ready to send."""

    status: int
    body: bytes = b""
    content_type: str = JSON
    replayed: bool = False
    """Whether this is the stored reply to an earlier request with the same key."""
    file: Path | None = None
    """A file to send in place of `body`, and then to delete."""


class ApiError(Exception):
    """An error that the client is told about. `details` are further members of its JSON."""

    def __init__(
        self, status: int, code: str, message: str, field: str | None = None, **details: int
    ) -> None:
        super().__init__(status, code, message, field)
        error = {"code": code, "field": field and field[:200], "message": message[:2000]}
        self.reply = Reply(status, json.dumps({"error": {**error, **details}}).encode())


def shutting_down() -> ApiError:
    """Return the error for a request that had not begun when the server's time to stop ran out."""
    message = "The server is shutting down. Nothing was changed, so send the request again."
    return ApiError(503, "unavailable", message)


class Listing(NamedTuple):
    """The sorted names of the models that are served, and of those that could not be loaded."""

    models: list[str]
    damaged: list[str]


class Models(Protocol):
    """The stored models, wherever they run. Each takes its requests one at a time, in order."""

    async def start(self) -> None:
        """Load the stored models. The server listens only after this."""

    async def call(self, name: str, request: RawRequest, reservation: Reservation) -> Reply:
        """Return the reply of the model `name`, a valid name, or raise an `ApiError`."""

    async def listing(self) -> Listing:
        """Return the models' names."""

    async def storage_problem(self) -> str | None:
        """Return the reason why changes can't be stored now, or `None` if they can."""

    def halt(self) -> None:
        """Stop the updates that are running, and refuse every request that has not begun."""

    async def close(self) -> None:
        """Wait for the requests that are running, and unlock the state folder."""
