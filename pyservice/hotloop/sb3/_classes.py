"""The algorithms that run through `fuse` alone, and `accelerate` for any other."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm

from hotloop._errors import InputTypeError
from hotloop.sb3._accelerated import Accelerated, drop_in
from hotloop.sb3._algorithm import SAC

_Model = TypeVar("_Model", bound=BaseAlgorithm)


@drop_in
class TD3(Accelerated, stable_baselines3.TD3):
    """Stable-Baselines3's TD3, with its arguments, and with its updates and actions compiled.

    Example:
        >>> from hotloop.sb3 import TD3
        >>> model = TD3("MlpPolicy", "Pendulum-v1")
    """


@drop_in
class DDPG(Accelerated, stable_baselines3.DDPG):
    """Stable-Baselines3's DDPG, with its arguments, and with its updates and actions compiled.

    Example:
        >>> from hotloop.sb3 import DDPG
        >>> model = DDPG("MlpPolicy", "Pendulum-v1")
    """


@drop_in
class DQN(Accelerated, stable_baselines3.DQN):
    """Stable-Baselines3's DQN, with its arguments, and with its updates and actions compiled.

    Example:
        >>> from hotloop.sb3 import DQN
        >>> model = DQN("MlpPolicy", "CartPole-v1")
    """


@drop_in
class PPO(Accelerated, stable_baselines3.PPO):
    """Stable-Baselines3's PPO, with its arguments, and with its updates and actions compiled.

    Example:
        >>> from hotloop.sb3 import PPO
        >>> model = PPO("MlpPolicy", "CartPole-v1")
    """


@drop_in
class A2C(Accelerated, stable_baselines3.A2C):
    """Stable-Baselines3's A2C, with its arguments, and with its updates and actions compiled.

    Example:
        >>> from hotloop.sb3 import A2C
        >>> model = A2C("MlpPolicy", "CartPole-v1")
    """


_DROP_INS: dict[type, type] = {x.__bases__[-1]: x for x in (SAC, TD3, DDPG, DQN, PPO, A2C)}


def accelerate(model: _Model) -> _Model:
    """Compile an existing model's updates and actions, and return the model.

    Its class becomes a subclass of the one it had, with the same name. Its state stays as it is.

    Args:
        model: Any of Stable-Baselines3's algorithms, one of sb3-contrib's, or your own subclass.

    Example:
        >>> import stable_baselines3
        >>> model = hotloop.sb3.accelerate(stable_baselines3.PPO("MlpPolicy", "CartPole-v1"))
    """
    if not isinstance(model, BaseAlgorithm) or not hasattr(model, "train"):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InputTypeError(
            f"accelerate takes a Stable-Baselines3 model with a train() method, not {what}."
        )
    model.__class__ = _accelerated(type(model))
    return model


@functools.cache
def _accelerated(kind: Any) -> type:
    if kind in _DROP_INS:
        return _DROP_INS[kind]
    members: dict[str, Any] = {}
    if not issubclass(kind, Accelerated):
        is_sac = issubclass(kind, stable_baselines3.SAC)
        front = SAC if is_sac and kind.train is stable_baselines3.SAC.train else Accelerated
        bases: tuple[type, ...] = (front, kind)
    elif kind.train.__module__.startswith("hotloop."):
        return kind  # type: ignore[no-any-return]
    else:  # a subclass of a drop-in, whose own `train` comes before the compiled one

        def train(self: Accelerated, *args: Any, **kwargs: Any) -> Any:
            return self._train_compiled(kind.train.__get__(self), args, kwargs)

        bases, members["train"] = (kind,), train

    def reduce(self: Accelerated, protocol: int) -> tuple[Any, ...]:
        # The new class can't be found by its name, so a pickle names the one it was made from.
        if type(self) is not made:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        state = getattr(self, "__getstate__", None)  # Python 3.10 has none by default.
        return _blank, (kind,), vars(self) if state is None else state()

    members |= {"__init__": kind.__init__, "__reduce_ex__": reduce, "__doc__": kind.__doc__}
    if hasattr(kind, "explain"):  # ours must not hide a method of the same name
        members["explain"] = kind.explain
    made: type = type(kind)(kind.__name__, bases, members | {"__module__": __name__})
    return made


def _blank(kind: Any) -> object:
    return object.__new__(_accelerated(kind))
