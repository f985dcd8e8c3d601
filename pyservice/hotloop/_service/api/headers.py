"""Checks of a request's headers and of the name in its path, made before its body is read."""

from __future__ import annotations

import functools
import hmac
import ipaddress
import re

from hotloop._service.code import NAME, NAME_RULE
from hotloop._service.messages import BINARY, JSON, ApiError
from hotloop._service.settings import Settings

Headers = dict[bytes, bytes]

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d*)?")


@functools.lru_cache(maxsize=64)
def _is_ours(host: bytes, allowed: tuple[str, ...]) -> bool:
    """Return whether `host` names this server. The check stops DNS rebinding.

    Another site can point its own name at this server, but it can't make an address its origin.
    """
    if (parts := _HOST.fullmatch(host.decode("latin-1").lower())) is None:
        return False
    name = parts[1] or parts[2]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name in map(str.lower, allowed)
    return True


def authorise(headers: Headers, settings: Settings, *, public: bool) -> None:
    """Require the token unless the route is `public`. With no token, refuse other sites' pages."""
    if settings.token is not None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        valid = hmac.compare_digest(token.strip(), settings.token.encode())
        if not public and not (valid and scheme.lower() == b"bearer"):
            message = "Send the server's HOTLOOP_TOKEN, as `Authorization: Bearer <token>`."
            raise ApiError(401, "unauthorized", message, "Authorization")
        return
    host, origin = headers.get(b"host", b""), headers.get(b"origin")
    if not _is_ours(host, settings.allowed_hosts):
        message = "Host is not a name of this server. Start it with --allow-host or HOTLOOP_TOKEN."
        raise ApiError(403, "forbidden", message, "Host")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise ApiError(403, "forbidden", "Another site's pages can't use this server.", "Origin")


@functools.lru_cache(maxsize=64)
def media_types(content_type: bytes | None, accept: bytes) -> tuple[str, str]:
    """Return the types of a request and its reply. `content_type` is `None` if it has no body."""
    sent = JSON if content_type is None else content_type.decode("latin-1").partition(";")[0]
    if (sent := sent.strip().lower()) not in (JSON, BINARY):
        message = f"Content-Type is {sent!r}, but it must be {JSON} or {BINARY}."
        raise ApiError(415, "unsupported_media_type", message, "Content-Type")
    weights = {}
    for item in (accept.decode("latin-1").lower().strip() or "*/*").split(","):
        quality = re.search(r";\s*q=(\d(?:\.\d*)?)", item)
        weights[item.partition(";")[0].strip()] = float(quality[1]) if quality else 1.0
    otherwise = weights.get("application/*", weights.get("*/*", 0.0))
    best = max(JSON, BINARY, key=lambda x: (weights.get(x, otherwise), x in weights, x == sent))
    if not weights.get(best, otherwise):
        raise ApiError(406, "not_acceptable", f"Accept must allow {JSON} or {BINARY}.", "Accept")
    return sent, best


def idempotency_key(headers: Headers) -> str | None:
    """Return the request's `Idempotency-Key`, or `None` if it has none."""
    if (key := headers.get(b"idempotency-key")) is None:
        return None
    if not 0 < len(key) <= 255:
        message = f"Idempotency-Key has {len(key)} characters, but it must have 1 to 255."
        raise ApiError(422, "invalid", message, "Idempotency-Key")
    return key.decode("latin-1")


def check_name(name: str, field: str = "name") -> str:
    """Refuse the name of a model or a snapshot, unless it is safe as the name of a file."""
    if not NAME.fullmatch(name):
        message = f"{field} is {name[:80]!r}, but it must be {NAME_RULE}."
        raise ApiError(422, "invalid", message, field)
    return name
