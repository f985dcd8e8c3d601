"""Keeping Python's fault handler off while Julia runs.

Julia stops threads for garbage collection with a deliberate segmentation fault, which faulthandler
would take for a crash. Turning faulthandler off is fatal too, since that puts back the handler from
before Julia's. pytest does both, so both functions are replaced by ones that do nothing.
A real crash prints Julia's native backtrace instead.
"""

import faulthandler

_disable, _is_enabled = faulthandler.disable, faulthandler.is_enabled


class _Switch:
    """Remembers what was asked for, so that code which saves and restores the state still works."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def enable(self, file: object = None, all_threads: bool = True) -> None:
        self._enabled = True

    def disable(self) -> bool:
        was, self._enabled = self._enabled, False
        return was

    def is_enabled(self) -> bool:
        return self._enabled


def suspend() -> None:
    """Turn faulthandler off for good. Call this before Julia installs its signal handlers."""
    switch = _Switch(_is_enabled())
    for name in ("enable", "disable", "is_enabled"):
        setattr(faulthandler, name, getattr(switch, name))
    _disable()


def keep_suspended() -> None:
    """Undo a call of the real `enable`, through a name that was imported before Julia started."""
    if _is_enabled():
        _disable()
