"""The replies that were given for idempotency keys."""

from __future__ import annotations

import base64
import hashlib
from collections import OrderedDict
from typing import NamedTuple

from hotloop._service.messages import Call, Refusal, Reply

MOST_KEYS, MOST_BYTES = 10_000, 2**26


class Receipt(NamedTuple):
    key: str
    request: str
    status: int
    content_type: str
    body: str


def _digest(call: Call) -> str:
    digest = hashlib.sha256(call.operation.encode() + b"\n")
    digest.update(call.body)
    return digest.hexdigest()[:32]


def receipts_for(call: Call, reply: Reply) -> list[Receipt]:
    """One receipt if the call has a key, or else none."""
    if call.key is None:
        return []
    body = base64.b64encode(reply.body).decode()
    return [Receipt(call.key, _digest(call), reply.status, reply.content_type, body)]


class Receipts:
    def __init__(self) -> None:
        self.by_key: OrderedDict[str, Receipt] = OrderedDict()
        self._bytes = 0

    def add(self, receipts: list[Receipt]) -> None:
        for receipt in receipts:
            self.by_key[receipt.key] = receipt
            self._bytes += len(receipt.body) * 3 // 4
        while len(self.by_key) > (MOST_KEYS if self._bytes <= MOST_BYTES else 1):
            self._bytes -= len(self.by_key.popitem(last=False)[1].body) * 3 // 4

    def replay(self, call: Call) -> Reply | None:
        if call.key is None or (found := self.by_key.get(call.key)) is None:
            return None
        if found.request != _digest(call):
            message = f"Idempotency-Key {call.key!r} was used for another request. Use a new one."
            raise Refusal(422, "key_reused", message, "Idempotency-Key")
        return Reply(found.status, base64.b64decode(found.body), found.content_type, replayed=True)
