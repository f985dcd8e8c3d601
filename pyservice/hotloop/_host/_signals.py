"""Julia takes over signals as it starts. These are given back, and none is lost meanwhile."""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator

# Julia keeps SIGSEGV and SIGBUS, with which its collector stops threads, and SIGFPE.
_RETURNED = ("INT", "TERM", "QUIT", "USR1", "PIPE", "TRAP", "ABRT", "ILL", "SYS", "INFO")
_SIGACTION_BYTES = 256  # More than `struct sigaction` takes anywhere; it is only copied.


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore signal handlers on leaving. Unlike `signal.signal`, this works on any thread."""
    numbers = [getattr(signal, f"SIG{name}") for name in _RETURNED if hasattr(signal, f"SIG{name}")]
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


class Latch:
    """An event whose waiter holds back the signals that Julia's handlers would get meanwhile.

    Julia's SIGINT handler drops a Ctrl-C, and its SIGUSR1 handler ends the process. Python code
    can't replace them sooner, as juliacall holds the GIL for all of its start-up.
    """

    def __init__(self) -> None:
        self._event = threading.Event()
        self._waiter: int | None = None

    def set(self) -> None:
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
            self._waiter = None
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number in held - {signal.SIGURG}:
            signal.raise_signal(number)
