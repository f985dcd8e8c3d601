"""Failures of the operator's own code, whose details are for the server's log alone."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from hotloop._service.messages import ApiError
from hotloop._service.settings import Limits

_log = logging.getLogger("hotloop.service")
_MOST_KINDS = 64


class FaultLog:
    """Logs each kind of failure once, so that a client can't fill the log by repeating it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._seen: set[Hashable] = set()

    def report(self, error: BaseException, kind: Hashable) -> None:
        """Log `error`, unless another of its `kind` has been."""
        if kind not in self._seen and len(self._seen) < _MOST_KINDS:
            self._seen.add(kind)
            _log.warning("%s refused a request. %s: %s", self._subject, type(error).__name__, error)


def too_many_programs(function: str, limits: Limits, field: str | None) -> ApiError:
    """Return the error for arguments that would compile a program past `max_programs`."""
    message = (
        f"{function}() has compiled max_programs, {limits.max_programs}, and these arguments need "
        "another. Send shapes, types and flags that it has had before, padding batches if need be."
    )
    return ApiError(422, "limit", message, field)
