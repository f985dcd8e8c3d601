"""Holds back signal handlers while a step is recorded.

A recording patches builtins, installs hooks and modes, and really changes the model before it puts
it back. Ctrl-C in the midst of that would leave some of it behind, and a handler that saves the
model would save a step that was never taken. So handlers run only once all is undone. To keep a
slow or stuck step interruptible, the attempt is abandoned at the next point where that is safe.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from hotloop._fuse.source import runs_for_user
from hotloop._lock import to_completion

Result = TypeVar("Result")


class Abandoned(BaseException):
    """Unwinds the user's step. Like `KeyboardInterrupt`, it passes `except Exception`."""


class Interrupts:
    def __init__(self) -> None:
        self.in_step = False  # whether the user's function is running
        self.abandoned = False
        self._is_urgent = False
        self._arrived: dict[int, FrameType | None] = {}
        # Signals whose handlers have returned before. A timer's would abandon every attempt.
        self._harmless: set[int] = set()

    def hold(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, and then the handlers of the signals that arrived meanwhile.

        If none of them raises, an attempt that was abandoned is made again.
        """
        if threading.current_thread() is not threading.main_thread():
            return attempt()  # Python runs handlers on the main thread only
        while True:
            handlers = {
                int(x): f for x in signal.valid_signals() if callable(f := signal.getsignal(x))
            }
            self.abandoned = self._is_urgent = False
            try:
                for number in handlers:
                    signal.signal(number, self._arrive)
                return attempt()
            except Abandoned:
                pass
            finally:
                to_completion(self._restore, handlers)
                while self._arrived:
                    number, frame = self._arrived.popitem()
                    handlers[number](number, frame)
                    self._harmless.add(number)

    def poll(self) -> None:
        """Abandon the attempt if a signal is waiting. Call it only where unwinding is safe."""
        if self._is_urgent and self.in_step:
            self.abandoned, self._is_urgent = True, False
            raise Abandoned

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        self._arrived[number] = frame
        self._is_urgent |= number not in self._harmless
        if runs_for_user(frame):
            self.poll()

    def _restore(self, handlers: dict[int, Callable[[int, FrameType | None], object]]) -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._arrive:
                signal.signal(number, handler)
