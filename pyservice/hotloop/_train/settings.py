"""The settings of a training run, and the record that lets it resume."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotloop._errors import CheckpointError, InputError

_FORMAT = 1
_RANGES = {
    "steps": (1, 10**12),
    "envs": (1, 16_384),
    "seed": (0, 2**62),
    "learning_starts": (0, 10**12),
    "updates_per_step": (0, 10_000),
    "eval_every": (1, 10**12),
    "eval_episodes": (1, 10_000),
    "save_every": (0, math.inf),
}
# These don't change what is learned, so a resumed run may have new ones.
_ADJUSTABLE = ("steps", "eval_every", "eval_episodes", "save_every")


def flag(name: str) -> str:
    """Return a setting's name on the command line."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """A run's command-line options. `agent` holds the keyword arguments for `hotloop.SAC`."""

    env_id: str
    steps: int = 100_000
    envs: int = 1
    seed: int = 0
    learning_starts: int = 100
    updates_per_step: float = 1.0
    eval_every: int = 2_000
    eval_episodes: int = 5
    save_every: float = 300.0
    agent: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{flag(name)} is {value}, but it must be from {low} to {high:,}.")

    def resumed(self, env_id: str, run: dict[str, Any], agent: dict[str, Any]) -> Settings:
        """Return these settings, updated with the `run` options of a `--resume` command.

        Raises `InputError` if an option in `run` or `agent` would change what is learned.
        """
        if env_id != self.env_id:
            raise InputError(f"The run to resume is of {self.env_id}, not of {env_id}.")
        saved = {**dataclasses.asdict(self), **self.agent}
        for name, value in {**run, **agent}.items():
            if name not in _ADJUSTABLE and saved.get(name) != value:
                raise InputError(
                    f"{flag(name)} is {value}, but the run began with "
                    f"{saved.get(name, 'the default')}. Leave it out, or start a new run with -o."
                )
        return dataclasses.replace(self, **run)


@dataclass
class Progress:
    """How far a run has come. `seconds` leaves out evaluation and saving."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0


def write_record(path: Path, settings: Settings, progress: Progress) -> None:
    """Write `run.json` atomically, so that a kill leaves either the old file or the new."""
    record = {
        "format": _FORMAT,
        "settings": dataclasses.asdict(settings),
        "progress": dataclasses.asdict(progress),
    }
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(record, indent=2) + "\n")
    os.replace(draft, path)


def read_record(path: Path) -> tuple[Settings, Progress]:
    """Return the settings and progress in a `run.json`, or raise if it is missing or damaged."""
    if not path.is_file():
        raise InputError(
            f"There is no run to resume in {path.parent}. Name its folder with -o, or leave out "
            "--resume to start one."
        )
    try:
        record = json.loads(path.read_text())
        if record["format"] != _FORMAT:
            raise ValueError(f"its format is {record['format']}, and this release reads {_FORMAT}")
        progress = Progress(**record["progress"])
        if not all(0 <= count < math.inf for count in dataclasses.astuple(progress)):
            raise ValueError("a count is out of range")
        return Settings(**record["settings"]), progress
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not the record of a run: {error}.") from error
