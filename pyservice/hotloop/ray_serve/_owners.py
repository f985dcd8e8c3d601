"""The processes that hold models, and how a replica reaches them."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException

from hotloop import embedding_grad
from hotloop._errors import InputError
from hotloop._service import wire
from hotloop._service.local import LocalModels
from hotloop._service.messages import Call, Refusal, Reply
from hotloop._service.settings import Limits, Settings
from hotloop.ray_serve._local import keep_replica_on_loopback

_LISTING_SECONDS = 10


def owner_of(name: str, owners: int) -> int:
    """Stored models are found by this, so it must never change."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big") % owners


def check_folder(state_dir: Path, owners: int) -> None:
    """Refuse a folder whose models these owners would not find."""
    if (state_dir / "models").exists():
        raise InputError(f"state_dir {state_dir} belongs to `hotloop serve`. Choose another.")
    for folder in state_dir.glob("owner-*-of-*"):
        if (before := folder.name.rpartition("-")[2]) != str(owners):
            raise InputError(
                f"owners is {owners}, but {state_dir} was written by {before}, and that number "
                f"decides where each model is. Use owners={before}, or another folder."
            )


def share(limits: Limits, index: int, owners: int) -> Limits:
    """One owner's part of the limits that cover all models. The parts add up to the whole."""
    return dataclasses.replace(
        limits,
        max_models=(limits.max_models + index) // owners,
        max_total_bytes=(limits.max_total_bytes + index) // owners,
    )


async def warm_up() -> None:
    """Start Julia, so that Serve sends nothing to a process that would keep it waiting."""
    await asyncio.to_thread(embedding_grad, [[0.0]], [[0.0]], [0], [0], [1])


class Owner:
    """A deployment of one replica. Its folder's lock keeps out a second, even during a restart."""

    # Serve awaits a constructor and a destructor, on the loop that will run the requests.
    async def __init__(  # type: ignore[misc]
        self, state_dir: Path, limits: Limits, index: int, owners: int
    ) -> None:
        keep_replica_on_loopback()
        folder = state_dir / f"owner-{index}-of-{owners}"
        self._models = LocalModels(Settings(folder, limits=share(limits, index, owners)))
        check_folder(state_dir, owners)
        await asyncio.to_thread(self._models.open)
        await warm_up()

    async def __del__(self) -> None:
        await self._models.close()

    async def call(self, name: str, call: Call) -> Reply:
        try:
            return await self._models.call(name, call)
        except Exception as error:
            return wire.failure(error)

    async def names(self) -> list[str]:
        return await self._models.names()


class RemoteModels:
    """A `Models` that passes each call on to the model's owner."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def call(self, name: str, call: Call) -> Reply:
        owner = self._owners[owner_of(name, len(self._owners))]
        reply: Reply = await _answer(owner.call, name, call)
        return reply

    async def names(self) -> list[str]:
        asked = (_answer(owner.names) for owner in self._owners)
        try:
            parts = await asyncio.wait_for(asyncio.gather(*asked), _LISTING_SECONDS)
        except TimeoutError as error:
            raise Refusal(503, "unavailable", "An owner is restarting. Try again.") from error
        return sorted(name for part in parts for name in part)


async def _answer(method: Any, *arguments: object) -> Any:
    try:
        return await method.remote(*arguments)
    except BackPressureError as error:
        raise Refusal(429, "busy", "max_queue requests await an owner. Try again.") from error
    except (RayError, RayServeException) as error:
        # Only the client may send it again: without a key it could be applied twice.
        message = "An owner stopped. Send the request again, with the same Idempotency-Key."
        raise Refusal(503, "unavailable", message) from error
