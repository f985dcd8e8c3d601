"""Quicker methods that give the same results, set on SB3's objects for the length of one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias

from stable_baselines3.common.vec_env import DummyVecEnv

from hotloop.sb3._known import has_known
from hotloop.sb3._origin import STOCK, is_stock
from hotloop.sb3._quick_forms import add_to_rollout, can_sample, sample, step_wait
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


def quick_batches(model: Any, is_stock_train: bool) -> list[StandIn]:
    """Stand-ins on the buffer, for `train`. Other code than SB3's might sample in other ways."""
    buffer = vars(model).get("replay_buffer", vars(model).get("rollout_buffer"))
    if is_stock_train and model._vec_normalize_env is None and can_sample(buffer):
        return [(vars(buffer), "sample", MethodType(sample, buffer))]
    # A subclass of the user's might give `to_torch` other things than arrays.
    is_own = type(buffer).__module__.startswith(STOCK) and "to_torch" not in vars(buffer)
    if is_own and is_stock(buffer.to_torch) and buffer.device == CPU:
        return [(vars(buffer), "to_torch", to_wide_tensor)]
    return []


def quick_steps(env: Any) -> list[StandIn]:
    """A stand-in for the `step_wait` of a `DummyVecEnv`, inside any wrappers."""
    while (inner := getattr(env, "__dict__", {}).get("venv")) is not None:
        env = inner
    if type(env) is not DummyVecEnv:
        return []
    return _standing_in(env, "step_wait", "DummyVecEnv.step_wait", step_wait)


def quick_rollouts(buffer: Any) -> list[StandIn]:
    return _standing_in(buffer, "add", "RolloutBuffer.add", add_to_rollout)


def _standing_in(owner: Any, attribute: str, name: str, form: Callable[..., Any]) -> list[StandIn]:
    if not has_known(owner, attribute, name):
        return []
    return [(vars(owner), attribute, _QuickMethod(owner, attribute, form))]


class _QuickMethod:
    """A stand-in that callbacks can reach. They may keep it, save it, or patch its class."""

    __slots__ = ("_attribute", "_form", "_owner", "_replaced")

    def __init__(self, owner: object, attribute: str, form: Callable[..., Any]) -> None:
        self._owner, self._attribute, self._form = owner, attribute, form
        self._replaced = getattr(type(owner), attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner
        is_patched = getattr(type(owner), self._attribute) is not self._replaced
        if is_patched and vars(owner).get(self._attribute) is self:
            del vars(owner)[self._attribute]
            return getattr(owner, self._attribute)(*args, **kwargs)
        return (self._replaced if is_patched else self._form)(owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # The file must open without hotloop.
        return functools.partial, (self._replaced, self._owner)
