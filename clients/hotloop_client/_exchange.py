"""The connection settings and the retry logic that both clients share."""

from __future__ import annotations

import ipaddress
import os
import uuid
from typing import Any, Generic

import httpx

from hotloop_client import _safetensors
from hotloop_client._errors import HotloopError, InputError, ProtocolError, TransportError, error_of
from hotloop_client._files import AsyncPieces, Pieces, size_of
from hotloop_client._requests import JSON, ApiRequest, T
from hotloop_client._retry import RETRY_FAULTS, RETRY_STATUSES, Retry

_CONNECT_SECONDS = 10.0


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def http_options(url: str, token: str | None, timeout: float | None) -> dict[str, Any]:
    """Check a client's arguments, and return those for httpx."""
    try:
        base = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or base.query or base.fragment:
        raise InputError(f"url is {url!r}, but it must look like http://127.0.0.1:8000.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise InputError(f"timeout is {timeout!r}, but it must be positive seconds, or None.")
    token = os.environ.get("HOTLOOP_TOKEN", "") if token is None else token
    if not isinstance(token, str) or not token.strip().isprintable():
        raise InputError("token must be one line of text.")
    return {
        "base_url": base,
        "headers": {"Authorization": f"Bearer {token.strip()}".encode()} if token.strip() else {},
        "timeout": httpx.Timeout(timeout, connect=min(timeout or 1e9, _CONNECT_SECONDS)),
        "trust_env": not _is_loopback(base.host),  # A proxy's loopback is not ours.
    }


class Exchange(Generic[T]):
    """The attempts at one request. All send the same key, so it is applied at most once."""

    def __init__(
        self, call: ApiRequest[T], http: httpx.Client | httpx.AsyncClient, retry: Retry
    ) -> None:
        if http.is_closed:
            raise HotloopError("This client is closed. Make a new one.")
        headers = {"Accept": call.media_type}
        if call.body:
            headers["Content-Type"] = call.media_type
        if call.changes:
            headers["Idempotency-Key"] = uuid.uuid4().hex
        content: bytes | Pieces | AsyncPieces = call.body
        if call.file is not None and call.method == "PUT":
            headers["Content-Type"] = _safetensors.MEDIA_TYPE
            headers["Content-Length"] = str(size_of(call.file))
            content = (Pieces if isinstance(http, httpx.Client) else AsyncPieces)(call.file)
        self.request = http.build_request(call.method, call.path, content=content, headers=headers)
        self.download = call.file if call.method == "GET" else None
        self.key, self.steps = headers.get("Idempotency-Key"), int(call.steps)
        self._call, self._retry, self._failures = call, retry, 0

    @property
    def model(self) -> str:
        """The path of the model that the request is for."""
        return "/".join(self._call.path.split("/")[:4])

    def pause_after(self, outcome: httpx.Response | httpx.RequestError) -> float:
        """Return the seconds to wait before the next attempt, or raise if there will be none."""
        self._failures += 1
        again = self._failures < self._retry.attempts
        if isinstance(outcome, httpx.Response):
            error = error_of(outcome)
            # A 500 that is not hotloop's own comes from a proxy, such as Ray's when a replica dies.
            proxied = error.status == 500 and error.code is None
            if again and (proxied or error.status in RETRY_STATUSES):
                return self._retry.wait(self._failures, outcome.headers.get("Retry-After", ""))
            raise error
        if again and isinstance(outcome, RETRY_FAULTS):
            return self._retry.wait(self._failures)
        url = self.request.url.copy_with(userinfo=b"")
        raise TransportError(
            f"{url} gave no reply in {self._failures} attempts: {outcome!r}. "
            "Check the address, and that `hotloop serve` is running."
        ) from outcome

    def result(self, response: httpx.Response) -> T:
        """Return the value that a successful reply holds."""
        try:
            if response.status_code == 204 or self.download:
                return self._call.read({})
            binary = self._call.media_type != JSON
            fields = _safetensors.decode(response.content) if binary else response.json()
            return self._call.read(fields)
        except (KeyError, TypeError, ValueError) as error:
            message = f"The reply from {self._call.path} can't be read: {error!r}. Is it hotloop's?"
            raise ProtocolError(message) from error
