"""What a request must pass before it becomes a `Call`."""

from __future__ import annotations

import asyncio
import functools
import hmac
import ipaddress
import re
import time
from collections.abc import Iterable

from starlette.types import Receive, Send

from hotloop._service.messages import BINARY, JSON, Refusal, Reply
from hotloop._service.settings import Limits, Settings

Headers = dict[bytes, bytes]

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d*)?")


@functools.lru_cache(maxsize=64)
def _is_ours(host: bytes, allowed: tuple[str, ...]) -> bool:
    """Another site can point its own name at this server, but not make an address its origin."""
    if (parts := _HOST.fullmatch(host.decode("latin-1").lower())) is None:
        return False
    name = parts[1] or parts[2]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name in map(str.lower, allowed)
    return True


def authorise(headers: Headers, settings: Settings, *, public: bool) -> None:
    if settings.token is not None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        valid = hmac.compare_digest(token.strip(), settings.token.encode())
        if not public and not (valid and scheme.lower() == b"bearer"):
            message = "Send the server's HOTLOOP_TOKEN, as `Authorization: Bearer <token>`."
            raise Refusal(401, "unauthorized", message, "Authorization")
        return
    host, origin = headers.get(b"host", b""), headers.get(b"origin")
    if not _is_ours(host, settings.allowed_hosts):
        message = "Host is not a name of this server. Start it with --allow-host or HOTLOOP_TOKEN."
        raise Refusal(403, "forbidden", message, "Host")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise Refusal(403, "forbidden", "Another site's pages can't use this server.", "Origin")


@functools.lru_cache(maxsize=64)
def media_types(content_type: bytes | None, accept: bytes) -> tuple[str, str]:
    """The types of the request and of its reply. `content_type` is `None` if it takes no body."""
    sent = JSON if content_type is None else content_type.decode("latin-1").partition(";")[0]
    if (sent := sent.strip().lower()) not in (JSON, BINARY):
        message = f"Content-Type is {sent!r}, but it must be {JSON} or {BINARY}."
        raise Refusal(415, "unsupported_media_type", message, "Content-Type")
    weights = {}
    for item in (accept.decode("latin-1").lower().strip() or "*/*").split(","):
        quality = re.search(r";\s*q=(\d(?:\.\d*)?)", item)
        weights[item.partition(";")[0].strip()] = float(quality[1]) if quality else 1.0
    otherwise = weights.get("application/*", weights.get("*/*", 0.0))
    best = max(JSON, BINARY, key=lambda x: (weights.get(x, otherwise), x in weights, x == sent))
    if not weights.get(best, otherwise):
        raise Refusal(406, "not_acceptable", f"Accept must allow {JSON} or {BINARY}.", "Accept")
    return sent, best


def idempotency_key(headers: Headers) -> str | None:
    if (key := headers.get(b"idempotency-key")) is None:
        return None
    if not 0 < len(key) <= 255:
        message = f"Idempotency-Key has {len(key)} characters, but it must have 1 to 255."
        raise Refusal(422, "invalid", message, "Idempotency-Key")
    return key.decode("latin-1")


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        rule = "1 to 64 of A-Z, a-z, 0-9, _, . and -, starting with a letter or digit"
        raise Refusal(422, "invalid", f"name is {name[:80]!r}, but it must be {rule}.", "name")
    return name


class Bodies:
    """Reads bodies. `held` counts their bytes, until the caller subtracts each one's length."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.held = limits, 0
        self._heard: dict[asyncio.Task[object], float] = {}
        self._watching = False

    def _watch(self) -> None:
        """Cancel readers that hear nothing. A timer for each would cost more than a small call."""
        oldest = time.monotonic() - self._limits.max_silence_seconds
        for task in [task for task, heard in self._heard.items() if heard < oldest]:
            del self._heard[task]
            task.cancel()
        self._watching = bool(self._heard)
        if self._watching:
            asyncio.get_running_loop().call_later(1, self._watch)

    def _require(self, size: int, content_type: str) -> None:
        limits = self._limits
        if size > limits.max_body_bytes:
            message = f"The body is over max_body_bytes, {limits.max_body_bytes:,}. Split it."
            raise Refusal(413, "too_large", message, "body")
        if content_type == JSON and size > limits.max_json_bytes:
            message = f"The body is over max_json_bytes, {limits.max_json_bytes:,}. Send {BINARY}."
            raise Refusal(413, "too_large", message, "body")

    async def read(self, receive: Receive, headers: Headers, content_type: str) -> bytes:
        if (declared := headers.get(b"content-length", b"")).isdigit():
            self._require(int(declared[:30]), content_type)
        chunks, size, more = [], 0, True
        task = asyncio.current_task()
        assert task is not None
        try:
            while more:
                self._heard[task] = time.monotonic()
                if not self._watching:
                    self._watch()
                message = await receive()
                if message["type"] != "http.request":
                    raise Refusal(400, "malformed", "The body was cut short.")
                chunk, more = message.get("body", b""), message.get("more_body", False)
                chunks.append(chunk)
                size += len(chunk)
                self.held += len(chunk)
                self._require(size, content_type)
                if self.held > max(self._limits.max_buffered_bytes, size):
                    raise Refusal(429, "busy", "Bodies fill max_buffered_bytes. Try again shortly.")
            return b"".join(chunks)
        except BaseException as error:
            self.held -= size
            if task not in self._heard and not task.uncancel():
                raise Refusal(408, "timeout", "The rest of the body did not arrive.") from error
            raise
        finally:
            self._heard.pop(task, None)


_EXTRA = {
    401: (b"www-authenticate", b"Bearer"),
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}


async def respond(send: Send, reply: Reply, allowed: Iterable[str]) -> None:
    headers = [(b"allow", ", ".join(allowed).encode())] if reply.status == 405 else []
    if reply.status != 204:
        headers.append((b"content-type", reply.content_type.encode()))
        headers.append((b"content-length", b"%d" % len(reply.body)))
    if reply.status in _EXTRA:
        headers.append(_EXTRA[reply.status])
    if reply.replayed:
        headers.append((b"idempotency-replayed", b"true"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})
