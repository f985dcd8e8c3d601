"""Signal handlers for commands that save their work when they are asked to stop."""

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
