"""Signal handlers for work that must be saved or finished when it is asked to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

from ._lock import to_completion

Handler = Callable[[int, FrameType | None], object]


@contextlib.contextmanager
def handling(handlers: Mapping[signal.Signals, Handler]) -> Iterator[None]:
    """Install signal handlers inside the block, and put the earlier ones back on leaving it.

    Off the main thread this does nothing, since Python lets only that thread set handlers.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in handlers if on_main_thread}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    try:
        for number in earlier:
            signal.signal(number, handlers[number])
        yield
    finally:
        to_completion(restore)


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Let one Ctrl-C wait until the end of the block. A second one ends the block at once."""
    handler, frames = signal.getsignal(signal.SIGINT), list[FrameType | None]()
    if not callable(handler):
        yield
        return

    def arrive(number: int, frame: FrameType | None) -> None:
        if frames:
            handler(number, frames.pop())
        else:
            frames.append(frame)

    try:
        with handling({signal.SIGINT: arrive}):
            yield
    finally:
        if frames:
            handler(signal.SIGINT, frames.pop())
