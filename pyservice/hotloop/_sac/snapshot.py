"""Convert an agent's state to plain options and arrays, and back, for checkpoints and pickles."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop._arrays import Array, require_finite
from hotloop._backend import Stored, on_host
from hotloop._errors import InputError
from hotloop._sac.learner import Learner
from hotloop._sac.policy import Policy
from hotloop._sac.replay import CLOSED, Replay
from hotloop._sac.transitions import LINK, TERMINATED

_MOST_STEPS = 2**62


def current_options(learner: Learner) -> dict[str, Any]:
    """The fields of `Options`, with the settings as they are now."""
    settings = {name: float(value) for name, value in learner.settings.items()}
    return dataclasses.asdict(learner.options) | settings


def stored(learner: Learner, policy: Policy) -> dict[str, Stored]:
    """Return every array of the state except the replay buffer, without copying any."""
    return learner.state() | {"rng.act": policy.rng}


def arrays_of(learner: Learner, policy: Policy, replay: Replay | None) -> dict[str, Array]:
    """The state, copied only if it is on a device."""
    arrays = on_host(stored(learner, policy))
    if replay is not None and replay.total:
        arrays["replay.rows"] = replay.rows[: replay.count]
        arrays["replay.total"] = np.array(replay.total, np.int64)
        arrays["replay.open_ends"] = replay.open_ends
    return arrays


def restore(learner: Learner, policy: Policy, replay: Replay, saved: Mapping[str, Array]) -> None:
    """Fill new parts from `saved`, or raise an `InputError` that says what is wrong with it."""
    for name, array in stored(learner, policy).items():
        array[...] = entry = _entry(saved, name, array.dtype, array.shape)
        if name.startswith(("adam.v.", "adam.steps.", "clock.")) and entry.min() < 0:
            raise InputError(f"{name} is negative.")
    if any(name.startswith("replay.") for name in saved):
        _restore_replay(replay, saved)


def _entry(
    saved: Mapping[str, Array], name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None
) -> Array:
    if name not in saved:
        raise InputError(f"{name} is missing.")
    array = saved[name]
    shape = (array.size,) if shape is None else shape
    if array.dtype != dtype or array.shape != shape:
        raise InputError(f"{name} is {array.dtype} {array.shape}, not {dtype} {shape}.")
    require_finite(name, array)
    return array


def _restore_replay(replay: Replay, saved: Mapping[str, Array]) -> None:
    whole = np.dtype(np.int64)
    replay.total = int(_entry(saved, "replay.total", whole, ()))
    if not 0 < replay.total < _MOST_STEPS:
        raise InputError(f"replay.total is {replay.total}.")
    count = replay.count
    rows = _entry(saved, "replay.rows", replay.rows.dtype, (count, replay.rows.shape[1]))
    ends = _entry(saved, "replay.open_ends", whole, None)

    # The update program follows links without looking.
    links, newer_rows = rows[:, LINK], (replay.oldest - 1 - np.arange(count)) % count
    if ((links < TERMINATED) | (links > newer_rows) | (links != np.floor(links))).any():
        raise InputError("replay.rows has a link to a transition that it does not hold.")
    if not ends.size or ends.min() < CLOSED or ends.max() >= replay.total:
        raise InputError("replay.open_ends names a transition that was never added.")
    replay.rows[:count], replay.open_ends = rows, ends.copy()
