"""A server's settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from hotloop._backend import ANYWHERE, Placement
from hotloop._memory import machine_bytes
from hotloop._service.messages import Refusal


@dataclass(frozen=True)
class Limits:
    """docs/service.md describes each."""

    max_body_bytes: int = 2**28
    max_json_bytes: int = 2**23  # Parsing holds the GIL, and takes many times the text's memory.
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

    def require(self, limit: str, amount: int, field: str, remedy: str) -> None:
        if amount > (most := getattr(self, limit)):
            unit = limit.rpartition("_")[2]
            message = f"{field} calls for {amount:,} {unit}, but {limit} is {most:,}. {remedy}"
            raise Refusal(422, "limit", message, field)


@dataclass(frozen=True)
class Settings:
    state_dir: Path | None = None
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    """Names for `Host` besides localhost and IP addresses. With a token, any is accepted."""
    limits: Limits = field(default_factory=Limits)
    placement: Placement = ANYWHERE
