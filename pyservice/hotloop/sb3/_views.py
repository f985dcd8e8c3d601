"""Stand-ins for `self`, on which Stable-Baselines3's own `predict` methods run.

So its checks, conversions and exploration stay its own, and only the networks' part is replaced.
The model is not touched, which matters when several threads predict.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hotloop.sb3._origin import is_stock

_ACTING_NETWORKS = ("actor", "q_net", "quantile_net")


class View:
    """`target`, with the attributes in `replaced` in place of its own."""

    def __init__(self, target: object, **replaced: object) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)


def function_for_view(method: Any, owner: object) -> Callable[..., Any] | None:
    """The function of `owner`'s bound `method`, if it is SB3's own and can run on a view."""
    if is_stock(method) and method.__self__ is owner and not method.__closure__:  # no `super()`
        function: Callable[..., Any] = method.__func__
        return function
    return None


class _Network(View):
    """A module whose calls go through `_call`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._target.__call__, *args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._target._predict, *args, **kwargs)


def compiled_predict(policy: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """`policy._predict`, with its work done by `call(method, *args, **kwargs)`.

    SB3's off-policy ones only pass the call on to one network. Compiling that network's call
    instead spares `fuse` its guards on the critics and the targets.
    """
    if (function := function_for_view(policy._predict, policy)) is not None:
        for name in _ACTING_NETWORKS:
            if (network := policy._modules.get(name)) is not None:
                view = View(policy, **{name: _Network(network, _call=call)})
                return functools.partial(function, view)
    return functools.partial(call, policy._predict)
