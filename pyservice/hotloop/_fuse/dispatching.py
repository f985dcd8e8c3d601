"""The base of all of `fuse`'s dispatch modes, and the way around torch's function modes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop._lock import WITH_CAN_LEAK


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:  # torch's own has no type annotations
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds.
        return False


class _LeakproofOff:
    """Left on by a Ctrl-C, the switch would end `set_default_device` and subclasses' overrides."""

    __slots__ = ("__exit__", "_switch")

    def __init__(self) -> None:
        self._switch = torch._C.DisableTorchFunction()
        self.__exit__ = self._switch.__exit__

    def __enter__(self) -> None:
        enter = self._switch.__enter__
        try:
            enter()
        except BaseException:
            self.__exit__(None, None, None)
            raise


torch_function_off: Callable[[], AbstractContextManager[object]]
"""Inside its block, no `__torch_function__` is called, whether a mode's or a subclass's."""
torch_function_off = _LeakproofOff if WITH_CAN_LEAK else torch._C.DisableTorchFunction
