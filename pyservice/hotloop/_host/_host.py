"""A running Julia, and the conditions under which it may be called."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._errors import HotloopError
from .._toolchain import announce

FORKED = (
    "This process was forked from one that had started Julia, and Julia does not survive a fork. "
    'Use multiprocessing.get_context("spawn"), or fork before the first hotloop call.'
)
EXITING = "Python is exiting, and Julia has been shut down. Finish hotloop calls before exit."
_SLOW_SECONDS = 2


@dataclass(slots=True)
class Host:
    """Julia as it runs in this process. Call `guard` before each call of one of `functions`."""

    name: str
    """Either `juliacall` or `libjulia`."""
    reason: str
    """Why this host and not the other."""
    julia: str
    """Julia's version and path, for `hotloop doctor`."""
    functions: dict[str, int]
    """The addresses of HotLoop's C functions."""
    check: Callable[[], None]
    """The host's own check before each call, such as that the calling thread may enter Julia."""
    advises_doctor: bool = False
    """Whether only a common fused step's code is precompiled, and the user has not been told."""
    refusal: str | None = None
    """The error message for calls after a fork or at exit, and `None` until then."""

    def guard(self) -> None:
        """Raise a `HotloopError` unless this thread may call into Julia now."""
        if self.refusal is not None:
            if self.refusal is EXITING and threading.current_thread().daemon:
                # This ends a thread silently. Python aborts if one is printing as it finalises.
                raise SystemExit(EXITING)
            raise HotloopError(self.refusal)
        self.check()

    def note_request(self, seconds: float) -> None:
        """If a request took long on the processor, say once how to spare later processes that."""
        if self.advises_doctor and seconds > _SLOW_SECONDS:
            self.advises_doctor = False
            announce(
                f"this program took {seconds:.0f} s to compile, since only a part of hotloop is "
                "precompiled. Run `hotloop doctor` once, for a few minutes, to compile the rest."
            )
