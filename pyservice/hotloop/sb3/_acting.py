"""A policy's calls under `fuse`, and the choice between that and plain torch."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

import hotloop
from hotloop._errors import HotloopError
from hotloop._host import can_run
from hotloop.sb3._widening import widened

# Compiling takes as long as thousands of predictions, so a few of them are left to torch.
CALLS_BEFORE_COMPILING = 1000
_MOST_SHAPES = 16
# A recording costs what hundreds of compiled calls save.
_FREE_RECORDINGS, _CALLS_PER_RECORDING = 32, 500
_FLAGS = frozenset({bool, type(None)})
_NOISE = ("exploration_mat", "exploration_matrices")


class Acting:
    """`cause` says why the policy runs in torch from now on, once it does."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self._fused: dict[Hashable, Any] = {}
        self._methods: dict[Hashable, Any] = {}
        self._calls = 0
        self._predictions: Counter[Hashable] = Counter()
        self._noise: dict[Hashable, torch.Tensor] = {}

    def is_frequent(self, obs: object) -> bool:
        """Count a prediction, and say whether those of its shape are worth compiling."""
        shape = _shape(obs)
        if shape in self._predictions or len(self._predictions) < _MOST_SHAPES:
            self._predictions[shape] += 1
        return self._predictions[shape] > CALLS_BEFORE_COMPILING

    def call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a module's bound `method`, with gradients off."""
        if self.cause is not None or not (can_run() and _is_plain(args) and _is_plain(kwargs)):
            return method(*args, **kwargs)
        # A call with nothing but tensors is the quickest, so each value of a flag is fused apart.
        flags = {} if not _FLAGS.issuperset(map(type, kwargs.values())) else kwargs
        key, named = (getattr(method, "__name__", ""), *flags.items()), {} if flags else kwargs
        if (fused := self._fused.get(key)) is None or self._methods[key] != method:
            fused = self._fused[key] = hotloop.fuse(_with_flags(method, flags))
            self._methods[key] = method
        self._calls += 1
        wide = list(map(widened, args))
        distribution = getattr(getattr(method, "__self__", None), "__dict__", {}).get("action_dist")
        try:
            if StateDependentNoiseDistribution in type(distribution).__mro__:  # an ABC is slow
                result = self._with_noise_in_place(distribution, lambda: fused(*wide, **named))
            else:
                result = fused(*wide, **named)
        except HotloopError as error:
            cause = str(error)
        else:
            if fused.recordings > _FREE_RECORDINGS + self._calls // _CALLS_PER_RECORDING:
                self.cause = too_many_recordings(fused)
            return result
        result = method(*args, **kwargs)  # if the input is at fault, SB3's own error comes now
        self.cause = cause
        return result

    def _with_noise_in_place(self, distribution: object, call: Callable[[], Any]) -> Any:
        """gSDE's noise comes in new tensors, each of which `fuse` would record the policy for."""
        own = vars(distribution)
        drawn = {name: own[name] for name in _NOISE if name in own}
        try:
            for name, noise in drawn.items():
                if (key := (name, noise.shape, noise.dtype)) not in self._noise:
                    self._noise[key] = torch.empty_like(noise)
                own[name] = self._noise[key].copy_(noise)
            result = call()
        finally:
            for name, noise in drawn.items():
                # The policy may have drawn again, or written to its noise.
                if own[name] is self._noise.get((name, noise.shape, noise.dtype)):
                    own[name] = noise if torch.equal(own[name], noise) else own[name].clone()
        return result

    def explain(self) -> str:
        if self.cause is not None:
            return f"Acting runs in torch: {self.cause}"
        if not any(fused.recordings for fused in self._fused.values()):
            return "Acting has not been compiled yet."
        return "\n".join(
            ["Acting is compiled by fuse.", *(x.explain() for x in self._fused.values())]
        )


def too_many_recordings(fused: Any) -> str:
    """The cause to give for a function that changes too often to gain from compiling."""
    latest = fused.explain().splitlines()[-1].strip()
    return f"it had to be recorded {fused.recordings} times. The latest was {latest}"


def _with_flags(method: Any, flags: dict[str, Any]) -> Any:
    if not flags:
        return method
    partial: Any = functools.partial(method, **flags)
    partial.__name__ = getattr(method, "__name__", type(method).__name__)
    return partial


def _shape(obs: object) -> Hashable:
    if isinstance(obs, dict):
        return tuple(map(_shape, obs.values()))
    return (obs.shape, obs.dtype) if isinstance(obs, torch.Tensor) else None


def _is_plain(value: object) -> bool:
    """A NumPy array, such as a mask of actions, is not: each new one would be recorded anew."""
    if type(value) is torch.Tensor:
        return value.is_cpu
    if isinstance(value, (tuple, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value.is_cpu if isinstance(value, torch.Tensor) else value is None or type(value) is bool
