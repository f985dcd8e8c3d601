"""A server's settings and limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hotloop._backend import ANYWHERE, Placement
from hotloop._memory import machine_bytes
from hotloop._service.code import Code
from hotloop._service.messages import ApiError


@dataclass(frozen=True)
class Limits:
    """What the service lets clients use. Each is also an option of `hotloop serve`.

    Args:
        max_body_bytes: The size of a request's body. A model's own state may be larger.
        max_json_bytes: The same for JSON, whose parsing holds the GIL and takes far more memory.
        max_nesting: The depth of lists and objects in JSON.
        max_model_bytes: The memory of one model, and the working memory of one request.
        max_total_bytes: The memory of all models. By default it is half the machine's.
        max_models: The number of models.
        max_layers: The layers of an agent, counted over its actor and all its critics.
        max_steps: The steps of one request.
        max_envs: The environments that one agent's `env_ids` may name.
        max_queue: The requests that may wait for one model, or for the stateless routes.
        max_buffered_bytes: The memory of all bodies and replies that are in transit.
        max_silence_seconds: The time allowed for a request's headers, and for each 64 KiB of a
            body or a reply.
        max_working_bytes: The working memory of all requests that are running.
        max_connections: The number of open connections.
        max_shutdown_seconds: The time that requests get to finish when the server is told to stop.
        max_programs: The programs that each served method or loss may compile.
        max_snapshots: The snapshots of one model.
        max_transfers: The checkpoints that may be on their way to or from clients at once.

    Example:
        >>> application("state", limits=Limits(max_steps=1000, max_models=8))
    """

    max_body_bytes: int = 2**28
    max_json_bytes: int = 2**23
    max_nesting: int = 8
    max_model_bytes: int = 2**31
    max_total_bytes: int = field(default_factory=lambda: machine_bytes() // 2)
    max_models: int = 64
    max_layers: int = 64
    max_steps: int = 100_000
    max_envs: int = 2**16
    max_queue: int = 256
    max_buffered_bytes: int = 2**30
    max_silence_seconds: int = 30
    max_working_bytes: int = 2**32
    max_connections: int = 2048
    max_shutdown_seconds: int = 5
    max_programs: int = 32
    max_snapshots: int = 16
    max_transfers: int = 4

    @property
    def max_names(self) -> int:
        """The named values in one body: a layer and its target have up to 8 arrays between them."""
        return 8 * self.max_layers + 64

    def require(self, limit: str, amount: int, field: str, remedy: str) -> None:
        """Raise a 422 that blames `field` and advises `remedy`, if `amount` is over `limit`."""
        if amount > (most := getattr(self, limit)):
            unit = limit.rpartition("_")[2]
            message = f"{field} calls for {amount:,} {unit}, but {limit} is {most:,}. {remedy}"
            raise ApiError(422, "limit", message, field)


@dataclass(frozen=True)
class Settings:
    """Everything that the operator chooses. With no `state_dir`, models are not stored."""

    state_dir: Path | None = None
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    """Names for `Host` besides localhost and IP addresses. With a token, any is accepted."""
    limits: Limits = field(default_factory=Limits)
    placement: Placement = ANYWHERE
    models: Mapping[str, Code] = field(default_factory=dict)
    """The factories of the operator's own models, by name."""
    losses: Mapping[str, Code] = field(default_factory=dict)
    request_log: str | None = None
    """A file, or "-" for standard error."""
