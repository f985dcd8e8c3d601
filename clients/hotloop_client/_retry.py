"""When to send a request again."""

from __future__ import annotations

import dataclasses
import math
import random

import httpx

from hotloop_client._errors import InputError

# 408 is a body that stalled. 502 and 504 come from a proxy whose server is restarting.
RETRY_STATUSES = frozenset({408, 429, 502, 503, 504})
RETRY_FAULTS = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)

_jitter = random.SystemRandom()  # The global generator is the user's, and may be seeded.


@dataclasses.dataclass(frozen=True)
class Retry:
    """How often a request is tried, and how long the client waits between tries.

    Args:
        attempts: The most tries, including the first.
        first_wait: The seconds before the second try. Each later wait is twice the last.
        max_wait: The longest wait, even if the server's `Retry-After` asks for more.

    Example:
        >>> client = Client("http://127.0.0.1:8000", retry=Retry(attempts=100, max_wait=2))
    """

    attempts: int = 10
    first_wait: float = 0.25
    max_wait: float = 10.0

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise InputError(f"attempts is {self.attempts!r}, but it must be an integer from 1.")
        for name in ("first_wait", "max_wait"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InputError(f"{name} is {value!r}, but it must be seconds, from 0.")

    def wait(self, failures: int, retry_after: str = "") -> float:
        """Return the seconds to wait before the next try, with random jitter.

        Args:
            failures: The tries that have failed so far, from 1.
            retry_after: The last reply's `Retry-After` header, if it had one.

        Example:
            >>> seconds = Retry().wait(3, retry_after="1")
        """
        backoff = min(self.first_wait * 2.0 ** min(failures - 1, 64), self.max_wait)
        asked = float(retry_after) if retry_after.isdecimal() else 0.0
        return min(max(asked, backoff * _jitter.uniform(0.5, 1)), self.max_wait)
