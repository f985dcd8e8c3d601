"""Quicker methods that give the same results, set on SB3's objects for the length of one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from stable_baselines3.common.vec_env import DummyVecEnv

from hotloop.sb3._origin import STOCK, is_stock
from hotloop.sb3._views import CPU
from hotloop.sb3._widening import to_wide_tensor

StandIn: TypeAlias = tuple[dict[str, Any], str, object]  # an object's attributes, a name, a value


def call_with(stand_ins: list[StandIn], call: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Make a call with the stand-ins in place. One that has been replaced meanwhile stays so."""
    try:
        for own, name, stand_in in stand_ins:
            own[name] = stand_in
        return call(*args, **kw)
    finally:
        for own, name, stand_in in stand_ins:
            if own.get(name) is stand_in:
                del own[name]


def quick_batches(buffer: Any) -> list[StandIn]:
    """A subclass of the user's might give `to_torch` other things than arrays, so it gets none."""
    is_own = type(buffer).__module__.startswith(STOCK) and "to_torch" not in vars(buffer)
    if is_own and is_stock(buffer.to_torch) and buffer.device == CPU:
        return [(vars(buffer), "to_torch", to_wide_tensor)]
    return []


def quick_copies(env: Any) -> list[StandIn]:
    """`DummyVecEnv` copies its observations with `deepcopy`, which takes as long as a step."""
    while (inner := getattr(env, "__dict__", {}).get("venv")) is not None:
        env = inner
    if type(env) is not DummyVecEnv or not is_stock(env._obs_from_buf) or env.keys != [None]:
        return []
    if "_obs_from_buf" in vars(env) or any(x.dtype.hasobject for x in env.buf_obs.values()):
        return []
    return [(vars(env), "_obs_from_buf", _CopyOfObservations(env))]


class _CopyOfObservations:
    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self) -> Any:
        return self._env.buf_obs[None].copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # If a callback saves the environment, the file must open without hotloop.
        return functools.partial, (DummyVecEnv._obs_from_buf, self._env)
