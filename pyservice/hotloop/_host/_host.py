"""A running Julia, and the conditions under which it may be called."""

from collections.abc import Callable
from dataclasses import dataclass

from .._errors import HotloopError

FORKED = (
    "This process was forked from one that had started Julia, and Julia does not survive a fork. "
    'Use multiprocessing.get_context("spawn"), or fork before the first hotloop call.'
)
EXITING = "Python is exiting, and Julia has been shut down. Finish hotloop calls before exit."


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
    refusal: str | None = None
    """The error message for calls after a fork or at exit, and `None` until then."""

    def guard(self) -> None:
        """Raise a `HotloopError` unless this thread may call into Julia now."""
        if self.refusal is not None:
            raise HotloopError(self.refusal)
        self.check()
