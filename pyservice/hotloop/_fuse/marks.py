"""`hotloop.host`, which marks a function as one that a fused step really calls."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from hotloop._errors import InputTypeError

Function = TypeVar("Function", bound=Callable[..., Any])
Handler: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# For each thread that is recording a step, what takes the place of its host calls.
handlers: dict[int, Handler] = {}
# Host functions of hotloop's own that run none of the user's code, and neither read nor change
# what a step does. So the guards need no second check after a call of one.
self_contained: set[Callable[..., Any]] = set()


def host(function: Function) -> Function:
    """Mark a function that a fused step must really call, on every step, and not compile.

    `fuse` finds most such calls by itself: samplers, loggers and the like. Mark one that it
    doesn't, or whose own code it should not look into. Elsewhere the mark changes nothing.

    Args:
        function: Any callable. It gets real values, and may return tensors, numbers and other
            objects, alone or in containers. No gradient passes through it.

    Example:
        >>> @hotloop.host
        ... def sample():
        ...     return torch.as_tensor(rows[np.random.randint(len(rows), size=256)])
    """
    if not callable(function):
        raise InputTypeError(f"host takes a function, not {type(function).__name__}.")

    @functools.wraps(function, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        if handlers and (handler := handlers.get(threading.get_ident())) is not None:
            return handler(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, marked)
