"""The processes that hold models, and how a replica reaches them."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from hotloop._backend import ANYWHERE
from hotloop._errors import InputError
from hotloop._service.code import Code
from hotloop._service.codec import bodies
from hotloop._service.memory import Memory, Reservation
from hotloop._service.messages import ApiError, Listing, RawRequest, Reply
from hotloop._service.models.local import LocalModels
from hotloop._service.models.stateless import run_first_program
from hotloop._service.settings import Limits, Settings
from hotloop.ray_serve._local import keep_replica_on_loopback

_LISTING_SECONDS, _READINESS_SECONDS = 10, 3


def owner_of(name: str, owners: int) -> int:
    """Return the index of a model's owner. Stored models are found by it, so never change it."""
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
    """Return one owner's part of the limits on all models. The parts add up to the whole."""
    return dataclasses.replace(
        limits,
        max_models=(limits.max_models + index) // owners,
        max_total_bytes=(limits.max_total_bytes + index) // owners,
    )


async def warm_up() -> None:
    """Start Julia, so that Serve sends nothing to a process that would keep it waiting."""
    await asyncio.to_thread(run_first_program, ANYWHERE)


def _before_draining(callback: Callable[[], object]) -> None:
    """Call `callback`, on another thread, when Serve begins to shut this process down.

    Serve's only public hook, the destructor, runs after every request has ended. That is too late
    to stop a long update.
    """
    replica: Any = importlib.import_module("ray.serve._private.replica").Replica
    shut_down = replica.perform_graceful_shutdown

    async def announced(self: object) -> None:
        callback()
        await shut_down(self)

    replica.perform_graceful_shutdown = announced


class OwnerDeployment:
    """Holds a share of the models. Its folder's lock keeps out a second copy during a restart."""

    # Serve awaits a constructor and a destructor, on the loop that will run the requests.
    async def __init__(  # type: ignore[misc]
        self, state_dir: Path, limits: Limits, models: Mapping[str, Code], index: int, owners: int
    ) -> None:
        keep_replica_on_loopback()
        folder = state_dir / f"owner-{index}-of-{owners}"
        own = {name: code for name, code in models.items() if owner_of(name, owners) == index}
        self._models = LocalModels(
            Settings(folder, limits=share(limits, index, owners), models=own)
        )
        self._memory = Memory(limits)
        check_folder(state_dir, owners)
        await asyncio.to_thread(self._models.open)
        await warm_up()
        loop, grace = asyncio.get_running_loop(), limits.max_shutdown_seconds
        _before_draining(
            lambda: loop.call_soon_threadsafe(loop.call_later, grace, self._models.halt)
        )

    async def __del__(self) -> None:
        await self._models.close()

    async def call(self, name: str, request: RawRequest) -> Reply:
        reservation = Reservation(self._memory)
        try:
            reservation.buffers.add(len(request.body))
            return await self._models.call(name, request, reservation)
        except Exception as error:
            return bodies.failure(error)
        finally:
            reservation.close()

    async def listing(self) -> Listing:
        return await self._models.listing()

    async def storage_problem(self) -> str | None:
        return await self._models.storage_problem()


class RemoteModels:
    """A `Models` that passes each request on to its model's owner."""

    def __init__(self, owners: Sequence[DeploymentHandle[OwnerDeployment]]) -> None:
        self._owners = owners

    async def start(self) -> None:
        """Do nothing: each owner loads its own models."""

    def halt(self) -> None:
        """Do nothing: the owners outlive this replica, and go on serving the others."""

    async def close(self) -> None:
        """Do nothing, for the same reason."""

    async def call(self, name: str, request: RawRequest, reservation: Reservation) -> Reply:
        owner = self._owners[owner_of(name, len(self._owners))]
        reply: Reply = await _answer(owner.call, name, request)
        return reply

    async def listing(self) -> Listing:
        asked = (_answer(owner.listing) for owner in self._owners)
        try:
            parts = await asyncio.wait_for(asyncio.gather(*asked), _LISTING_SECONDS)
        except asyncio.TimeoutError as error:
            raise ApiError(503, "unavailable", "An owner is restarting. Try again.") from error
        models = sorted(name for part in parts for name in part.models)
        return Listing(models, sorted(name for part in parts for name in part.damaged))

    async def storage_problem(self) -> str | None:
        # An owner that is restarting has no say: the others' models can still be served.
        asked = (
            asyncio.wait_for(_answer(owner.storage_problem), _READINESS_SECONDS)
            for owner in self._owners
        )
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return next((answer for answer in answers if isinstance(answer, str)), None)


async def _answer(method: Any, *arguments: object) -> Any:
    """Call an owner's method, and turn Ray's failures into errors for the client."""
    try:
        return await method.remote(*arguments)
    except BackPressureError as error:
        raise ApiError(429, "busy", "max_queue requests await an owner. Try again.") from error
    except (RayError, RayServeException) as error:
        # Only the client may send it again: without a key it could be applied twice.
        message = "An owner stopped. Send the request again, with the same Idempotency-Key."
        raise ApiError(503, "unavailable", message) from error
