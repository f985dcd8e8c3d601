"""The exception tree.

HotloopError
├── InputError            also a ValueError: an argument has a wrong value or shape
│   └── LimitError            it is past one of the server's limits
├── InputTypeError        also a TypeError: an argument is of a wrong kind
├── DivergenceError       training met a value that is not finite; finished steps stand
├── StoppedError          an update was stopped early; finished steps stand
├── AuthenticationError   the token is missing or wrong, or the server refuses this Host
├── NotFoundError         also a LookupError: there is no such model, method, snapshot or loss
├── ConflictError         the name belongs to another model
├── StorageError          the server's disk is full or failing
│   └── DamagedModelError     the model's journal is damaged
├── UnavailableError      the server was busy or starting on every attempt
├── TransportError        also a ConnectionError: no attempt got a reply
└── ProtocolError         the reply is not one that hotloop gives
"""

from __future__ import annotations

import httpx


class HotloopError(Exception):
    """The base of every error here. Its attributes are `None` unless the server gave them."""

    status: int | None = None
    code: str | None = None
    field: str | None = None


class InputError(HotloopError, ValueError):
    """An argument has a wrong value or shape. Nothing was changed."""


class LimitError(InputError):
    """A request is past one of the limits that `info()` lists. Nothing was changed."""


class InputTypeError(HotloopError, TypeError):
    """An argument is of a wrong kind. Nothing was changed."""


class DivergenceError(HotloopError):
    """Training met a value that is not finite, and stopped before storing it."""


class StoppedError(HotloopError):
    """An update was ended by `stop`, `delete` or a shutdown, after `finished_steps` steps."""

    finished_steps: int | None = None


class AuthenticationError(HotloopError):
    """The token is missing or wrong, or the server doesn't answer to this host name."""


class NotFoundError(HotloopError, LookupError):
    """There is no such model, method, snapshot or loss."""


class ConflictError(HotloopError):
    """The name belongs to a model of another kind, or with other arguments."""


class StorageError(HotloopError):
    """The server could not store the change, and so did not make it."""


class DamagedModelError(StorageError):
    """The model is not served, because its journal is damaged. See `Client.recover`."""


class UnavailableError(HotloopError):
    """The server was busy or starting on every attempt."""


class TransportError(HotloopError, ConnectionError):
    """No attempt got a reply. The request may have been applied, but not more than once."""


class ProtocolError(HotloopError):
    """The reply is not one that hotloop gives."""


_BY_CODE: dict[str | None, type[HotloopError]] = {
    "limit": LimitError,
    "diverged": DivergenceError,
    "stopped": StoppedError,
    "storage": StorageError,
    "damaged": DamagedModelError,
}
_BY_STATUS: dict[int, type[HotloopError]] = {
    **dict.fromkeys((400, 422), InputError),
    **dict.fromkeys((401, 403), AuthenticationError),
    **dict.fromkeys((429, 502, 503, 504), UnavailableError),
    404: NotFoundError,
    408: TransportError,
    409: ConflictError,
    413: LimitError,
    507: StorageError,
}


def error_of(response: httpx.Response) -> HotloopError:
    """Return the exception for a reply that is not a success."""
    status = response.status_code
    kind = _BY_STATUS.get(status, ProtocolError)
    code: str | None
    try:
        said = response.json()["error"]
        message, code, field = said["message"], str(said["code"]), said["field"]
    except (ValueError, TypeError, KeyError):
        message = f"{response.url.path} got {status}, and not from hotloop: {response.text[:200]!r}"
        code = field = None
        if kind in (InputError, NotFoundError, ConflictError):  # A wrong URL is no missing model.
            kind = ProtocolError
    error = _BY_CODE.get(code, kind)(message)
    error.status, error.code, error.field = status, code, field
    if isinstance(error, StoppedError):
        error.finished_steps = said.get("finished_steps")
    return error
