"""The replies to requests that carried an `Idempotency-Key`.

A client that gets no reply can't know whether its request was applied, so it sends it again with
the same key. The first reply is journalled in the same record as the change, and is then replayed.
"""

from __future__ import annotations

import base64
import hashlib
from collections import OrderedDict
from typing import NamedTuple

from hotloop._service.memory import Lease
from hotloop._service.messages import ApiError, RawRequest, Reply

MOST_KEYS, MOST_BYTES = 10_000, 2**26


class StoredReply(NamedTuple):
    """A reply as a journal holds it, in the list that a record's note calls "receipts"."""

    key: str
    request_digest: str
    status: int
    content_type: str
    base64_body: str

    @property
    def size(self) -> int:
        return len(self.base64_body) * 3 // 4


def _digest(request: RawRequest) -> str:
    route = f"{request.operation} {request.target}".rstrip()
    digest = hashlib.sha256(route.encode() + b"\n")
    digest.update(request.body)
    return digest.hexdigest()[:32]


def to_store(request: RawRequest, reply: Reply) -> list[StoredReply]:
    """Return what to store for a request: its reply if it has a key, and otherwise nothing."""
    if request.key is None:
        return []
    body = base64.b64encode(reply.body).decode()
    return [StoredReply(request.key, _digest(request), reply.status, reply.content_type, body)]


class ReplyCache:
    """One model's latest replies, oldest first in `by_key`."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[str, StoredReply] = OrderedDict()
        self._bytes = 0

    def add(self, replies: list[StoredReply]) -> None:
        """Remember `replies`, and forget the oldest beyond `MOST_KEYS` or `MOST_BYTES`."""
        for reply in replies:
            self.by_key[reply.key] = reply
            self._bytes += reply.size
        while len(self.by_key) > (MOST_KEYS if self._bytes <= MOST_BYTES else 1):
            self._bytes -= self.by_key.popitem(last=False)[1].size

    def replay(self, request: RawRequest, buffers: Lease) -> Reply | None:
        """Return the stored reply to a repeated request, or `None` if its key is new."""
        if request.key is None or (found := self.by_key.get(request.key)) is None:
            return None
        if found.request_digest != _digest(request):
            message = f"Idempotency-Key {found.key!r} was used for another request. Use a new one."
            raise ApiError(422, "key_reused", message, "Idempotency-Key")
        buffers.add(found.size)
        body = base64.b64decode(found.base64_body)
        return Reply(found.status, body, found.content_type, replayed=True)
