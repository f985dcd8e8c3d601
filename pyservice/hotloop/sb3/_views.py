"""Stand-ins for `self`, on which Stable-Baselines3's own `predict` methods run.

So its checks, conversions and exploration stay its own, and only the networks' part is replaced.
The model is not touched, which matters when several threads predict.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotloop.sb3._origin import is_stock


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
