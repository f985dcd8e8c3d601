"""What passes between the HTTP app and a model's owner. It is all plain, and can be pickled."""

from __future__ import annotations

import json
from typing import NamedTuple, Protocol

JSON = "application/json"
BINARY = "application/x-safetensors"


class Call(NamedTuple):
    """A request, with its body not yet parsed."""

    operation: str
    """For a model: create, describe, delete, get_state, put_state, or a POST route's last word."""
    body: bytes = b""
    content_type: str = JSON
    accept: str = JSON
    key: str | None = None
    room: int | None = None
    """For "create": the bytes that a new model may take. 0 if there are too many models."""


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = JSON
    replayed: bool = False


class Refusal(Exception):
    """A request that gets an error."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(status, code, message, field)
        error = {"code": code, "field": field and field[:200], "message": message[:2000]}
        self.reply = Reply(status, json.dumps({"error": error}).encode())


class Models(Protocol):
    """Finds each model's one `Owner`, and gives it calls one at a time, in order."""

    async def start(self) -> None:
        """Bring back stored models. The server listens only after this."""

    async def call(self, name: str, call: Call) -> Reply:
        """The owner's reply. It may raise a `Refusal`. `name` has been checked."""

    async def names(self) -> list[str]:
        """The models that exist."""

    async def close(self) -> None:
        """Finish what is under way, and let go of the state folder."""
