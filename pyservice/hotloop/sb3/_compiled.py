"""One model's `train()` under `fuse`, its other compiled parts, and the warnings of both."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3 import HerReplayBuffer

import hotloop
from hotloop._errors import HotloopError, InputError, SetupError
from hotloop._host import can_run
from hotloop.sb3._acting import Acting, too_many_recordings
from hotloop.sb3._modes import ModeSwitch
from hotloop.sb3._views import Predictor, View

# A recording costs what dozens of compiled updates save.
_FREE_RECORDINGS, _CALLS_PER_RECORDING = 48, 20
_FELL_BACK = "It now runs eagerly"  # in the report of a function with `fallback=True`


class Compiled:
    """It holds none of the model's state, so a copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.modes = ModeSwitch()
        self.set_mode = self.modes.set  # one object, since a recording may guard its identity
        self.is_training = False
        self._training: Any = None
        self._training_cause: str | None = None  # why training runs in torch
        self._calls = 0
        self.acting = Acting()
        self._has_reported_acting = False
        self._predictors: dict[bool, Predictor] = {}

    def __reduce__(self) -> tuple[type[Compiled], tuple[()]]:
        return Compiled, ()

    def quick_policy(self, policy: Any, is_collecting: bool) -> View | None:
        """A view of `policy` whose `predict` is compiled, unless that method is not SB3's."""
        predictor = self._predictors.get(is_collecting)
        if predictor is None or not predictor.fits(policy):
            predictor = self._predictors[is_collecting] = Predictor(policy, self, is_collecting)
        return predictor.policy

    def train(self, method: Callable[..., Any], device: torch.device, *args: Any, **kw: Any) -> Any:
        """Call a model's bound `train` method."""
        if self._training_cause is None and (cause := _obstacle(device)) is not None:
            self._stop_training(cause)
        self.is_training = True
        try:
            if self._training_cause is None:
                try:
                    return self._take(method, args, kw)
                except InputError as error:
                    if error.__cause__ is None:
                        raise
                    raise error.__cause__ from None  # what SB3 itself would raise
                except SetupError:
                    raise
                except HotloopError as error:
                    # `fuse` won't fall back once it has drawn a batch. SB3 can draw another.
                    self._stop_training(str(error))
            return method(*args, **kw)
        finally:
            self.is_training = False
            self.report_acting()

    @property
    def has_trained(self) -> bool:
        return self._calls > 0 or self._training_cause is not None

    def train_in_torch(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make this one call without `fuse`, also where it goes on to `super().train()`."""
        self.is_training = True
        try:
            return method(*args, **kwargs)
        finally:
            self.is_training = False

    def _take(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._training is None or self._training.__wrapped__ != method:
            # Looking into HER's sampler, `fuse` would visit a dict for each row of the buffer.
            self._training = hotloop.fuse(method, fallback=True, host=[HerReplayBuffer.sample])
        result = self._training(*args, **kwargs)
        self._calls += 1
        if self._training.recordings > _FREE_RECORDINGS + self._calls // _CALLS_PER_RECORDING:
            self._stop_training(too_many_recordings(self._training))
        return result

    def _stop_training(self, cause: str) -> None:
        self._training_cause = cause
        _warn(f"Training runs as in Stable-Baselines3 from now on: {cause}")

    def report_acting(self) -> None:
        """Warn if acting has fallen back to torch, unless training has given that warning."""
        if self.acting.cause is not None and not self._has_reported_acting:
            self._has_reported_acting = True
            if not self._trains_in_torch():
                _warn(f"The policy acts as in Stable-Baselines3 from now on: {self.acting.cause}")

    def _trains_in_torch(self) -> bool:
        if self._training_cause is not None:
            return True
        return self._training is not None and _FELL_BACK in self._training.explain()

    def explain_training(self) -> str:
        if self._training_cause is not None:
            return f"Training runs in torch: {self._training_cause}"
        if self._training is None or not (self._training.recordings or self._trains_in_torch()):
            return "Training has not been compiled yet."
        state = "runs in torch" if self._trains_in_torch() else "is compiled by fuse"
        return f"Training {state}.\n{self._training.explain()}"


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the model is on {device}, and hotloop.sb3 compiles for the CPU."
    if not can_run():
        return 'Julia does not survive a fork. Use multiprocessing.get_context("spawn").'
    return None


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
