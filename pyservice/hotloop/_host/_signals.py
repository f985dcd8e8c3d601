"""Keeping Python's signal handlers working, although Julia installs its own as it starts.

`preserved` puts Python's handlers back afterwards. `Latch` covers the time in between: it collects
the signals that arrive while Julia starts, and raises them again once Python can handle them.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from .._lock import to_completion

# Julia keeps SIGSEGV and SIGBUS, with which its collector stops threads, and SIGFPE.
_RESTORED = ("INT", "TERM", "QUIT", "USR1", "PIPE", "TRAP", "ABRT", "ILL", "SYS", "INFO")
_SIGACTION_BYTES = 256  # More than `struct sigaction` takes anywhere; it is only copied.


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore signal handlers on leaving. Unlike `signal.signal`, this works on any thread."""
    numbers = [getattr(signal, f"SIG{name}") for name in _RESTORED if hasattr(signal, f"SIG{name}")]
    if callable(signal.getsignal(signal.SIGUSR2)):  # Otherwise Julia's profiler may have it.
        numbers.append(signal.SIGUSR2)
    sigaction = ctypes.CDLL(None).sigaction
    saved = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in numbers}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


def protect_julias() -> None:
    """Make `signal.signal` leave alone the handlers with which Julia's collector stops threads.

    Python doesn't know of them. So code that saves every handler and puts it back, as Lightning's
    trainer does, would remove them, and some later collection would end the process.
    """
    original = _signal.signal

    def set_handler(number: int, handler: object, /) -> object:
        if number in (signal.SIGSEGV, signal.SIGBUS):
            return _signal.getsignal(number)
        return original(number, handler)

    _signal.signal = set_handler


class Latch:
    """A one-time event. While the main thread waits for it, it defers the signals that arrive.

    Julia's SIGINT handler drops a Ctrl-C, and its SIGUSR1 handler ends the process. Python code
    can't replace them sooner, as juliacall holds the GIL for all of its start-up.
    """

    def __init__(self) -> None:
        self._event = threading.Event()
        self._waiter: int | None = None

    def set(self) -> None:
        """Wake the waiter. It sleeps in `sigwait`, so that takes a signal: SIGURG is harmless."""
        self._event.set()
        if self._waiter is not None:
            signal.pthread_kill(self._waiter, signal.SIGURG)

    def wait(self, begin: Callable[[], None]) -> None:
        """Call `begin`, wait for `set`, then deliver the signals that came in between."""
        # Linux offers a signal to the main thread first.
        if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            begin()
            self._event.wait()
            return
        held = set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        try:
            self._waiter = threading.get_ident()
            begin()
            while not self._event.is_set():
                held.add(
                    signal.sigwait({signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG})
                )
        finally:
            to_completion(self._stop_waiting, mask)
        for number in held - {signal.SIGURG}:
            signal.raise_signal(number)

    def _stop_waiting(self, mask: Iterable[int]) -> None:
        self._waiter = None
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
