"""One model's fused functions, and the choice between them and plain torch."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

import hotloop
from hotloop._errors import HotloopError, InputError, SetupError
from hotloop._host import can_run
from hotloop.sb3._modes import ModeSwitch

# Compiling takes as long as thousands of predictions, so a few of them are left to torch.
CALLS_BEFORE_COMPILING = 1000
_MOST_SHAPES = 16
_FELL_BACK = "It now runs eagerly"  # in the report of a function with `fallback=True`


class Compiled:
    """It holds none of the model's state, so a copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.modes = ModeSwitch()
        self.set_mode = self.modes.set  # one object, since a recording may guard its identity
        self.is_training = False
        self._training: Any = None
        self._training_cause: str | None = None  # why training runs in torch
        self._acting: dict[str, Any] = {}
        self._acting_cause: str | None = None
        self._owes_warning = False
        self._calls: Counter[Hashable] = Counter()

    def __reduce__(self) -> tuple[type[Compiled], tuple[()]]:
        return Compiled, ()

    def train(self, method: Callable[..., Any], device: torch.device, *args: Any, **kw: Any) -> Any:
        """Call a model's bound `train` method."""
        if self._training_cause is None and (cause := _obstacle(device)) is not None:
            self._stop_training(cause)
        self.is_training = True
        try:
            if self._training_cause is None:
                try:
                    return self._fused_train(method)(*args, **kw)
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
            if self._owes_warning:
                self._warn_of_acting()

    def _fused_train(self, method: Callable[..., Any]) -> Any:
        if self._training is None or self._training.__wrapped__ != method:
            self._training = hotloop.fuse(method, fallback=True)
        return self._training

    def _stop_training(self, cause: str) -> None:
        self._training_cause = cause
        _warn(f"Training runs as in Stable-Baselines3 from now on: {cause}")

    def act(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_collecting: bool,
    ) -> Any:
        """Call a policy's bound `method`, whose first argument is a batch of observations."""
        if self._acting_cause is not None or not can_run() or not args:
            return method(*args, **kwargs)
        shape = _shape(args[0])
        is_plain = shape is not None and all(map(_is_plain, (*args[1:], *kwargs.values())))
        if not is_plain or not (is_collecting or self._is_frequent(shape, kwargs)):
            return method(*args, **kwargs)
        name = getattr(method, "__name__", "")
        if (fused := self._acting.get(name)) is None or fused.__wrapped__ != method:
            fused = self._acting[name] = hotloop.fuse(method)
        try:
            return fused(*args, **kwargs)
        except HotloopError as error:
            cause = str(error)
        result = method(*args, **kwargs)  # if the input is at fault, SB3's own error comes now
        self._acting_cause, self._owes_warning = cause, True
        if not is_collecting:  # else it waits for `train`, which may warn of the same cause
            self._warn_of_acting()
        return result

    def _is_frequent(self, shape: Hashable, kwargs: dict[str, Any]) -> bool:
        # A program draws other numbers than torch, so a seed's samples would change at the switch.
        if kwargs.get("deterministic") is not True:
            return False
        if shape in self._calls or len(self._calls) < _MOST_SHAPES:
            self._calls[shape] += 1
        return self._calls[shape] > CALLS_BEFORE_COMPILING

    def _warn_of_acting(self) -> None:
        self._owes_warning = False
        if not self._trains_in_torch():
            _warn(f"The policy acts as in Stable-Baselines3 from now on: {self._acting_cause}")

    def _trains_in_torch(self) -> bool:
        if self._training_cause is not None:
            return True
        return self._training is not None and _FELL_BACK in self._training.explain()

    def explain_training(self) -> str:
        if self._training_cause is not None:
            return f"Training runs in torch: {self._training_cause}"
        if self._training is None:
            return "Training has not been compiled yet."
        state = "runs in torch" if self._trains_in_torch() else "is compiled by fuse"
        return f"Training {state}.\n{self._training.explain()}"

    def explain_acting(self) -> str:
        if self._acting_cause is not None:
            return f"Acting runs in torch: {self._acting_cause}"
        if not self._acting:
            return "Acting has not been compiled yet."
        reports = (fused.explain() for fused in self._acting.values())
        return "\n".join(["Acting is compiled by fuse.", *reports])


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the model is on {device}, and hotloop.sb3 compiles for the CPU."
    if not can_run():
        return 'Julia does not survive a fork. Use multiprocessing.get_context("spawn").'
    return None


def _shape(obs: object) -> Hashable | None:
    """What a program for these observations depends on, or `None` if none can take them."""
    if isinstance(obs, torch.Tensor):
        return (obs.shape, obs.dtype) if obs.is_cpu else None
    if not isinstance(obs, dict):
        return None
    shapes = tuple(map(_shape, obs.values()))
    return None if None in shapes else shapes


def _is_plain(value: object) -> bool:
    """A NumPy array, such as a mask of actions, is not: each new one would be recorded anew."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | torch.Tensor)


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
