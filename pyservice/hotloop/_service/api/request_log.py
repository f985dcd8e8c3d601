"""The request log: a line of JSON for each reply. It holds no bodies and no tokens."""

from __future__ import annotations

import datetime
import json
import logging
import logging.handlers

from starlette.types import Scope

from hotloop._errors import HotloopError
from hotloop._service.api.headers import Headers
from hotloop._service.messages import JSON, Reply


class RequestLog:
    """Appends to the file `path`, and follows it if it is rotated. "-" is standard error."""

    def __init__(self, path: str) -> None:
        self._handler: logging.Handler = logging.StreamHandler()
        if path != "-":
            try:
                self._handler = logging.handlers.WatchedFileHandler(path)
            except OSError as error:
                raise HotloopError(f"Could not log to {path}: {error.strerror}.") from error

    def write(self, scope: Scope, headers: Headers, reply: Reply, seconds: float) -> None:
        """Log a request, whose reply took `seconds` to make."""
        entry = {
            "time": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
            "client": (scope.get("client") or [None])[0],
            "method": scope["method"],
            "path": scope["path"][:300],
            "status": reply.status,
            "seconds": round(seconds, 6),
        }
        if key := headers.get(b"idempotency-key"):
            entry |= {"key": key[:255].decode("latin-1"), "replayed": reply.replayed}
        if reply.status >= 400 and reply.content_type == JSON:
            error = json.loads(reply.body)["error"]
            entry |= {"code": error["code"], "field": error["field"]}
        record = logging.makeLogRecord({"msg": json.dumps(entry)})
        try:
            self._handler.handle(record)
        except OSError:  # A log that can't be opened again must not cost a client its reply.
            self._handler.handleError(record)

    def close(self) -> None:
        """Close the file."""
        self._handler.close()
