"""Running very small requests on the event loop, where a trip to a thread would cost more."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

from hotloop._bridge import compile_program
from hotloop._service.codec import tensor_reader
from hotloop._service.messages import BINARY, RawRequest, Reply
from hotloop._service.models.job import Job

_FAST_SECONDS, _SMALL_BYTES, _MOST_SIGNATURES = 1e-3, 2**17, 16
_OPERATIONS = frozenset({"act", "grad", "embedding_grad", "call", "loss_grad", "rows"})
# After these a model may have to record or compile again.
_RESETS = frozenset({"delete", "configure", "put_checkpoint", "restore_snapshot"})


def signature(request: RawRequest) -> Hashable:
    """Return all that decides a small request's cost, or `None` if it must run in a thread.

    That includes the state of the program cache, since compiling may have evicted its program.
    """
    small = request.content_type == BINARY and len(request.body) < _SMALL_BYTES
    if not small or request.operation not in _OPERATIONS:
        return None
    if not (shapes := tensor_reader.signature(request.body)):
        return None
    misses = compile_program.cache_info().misses
    return request.operation, request.target, request.accept, shapes, misses


class FastPath:
    """The signatures of requests that lately took under a millisecond."""

    def __init__(self) -> None:
        self._signatures: set[Hashable] = set()

    def __contains__(self, signature: Hashable) -> bool:
        return signature in self._signatures

    def run(self, handle: Callable[[Job], Reply], job: Job, signature: Hashable) -> Reply:
        """Return `handle(job)`, and remember whether it was fast."""
        start = time.thread_time()  # which leaves out waiting for the GIL
        reply = handle(job)
        fast = time.thread_time() - start < _FAST_SECONDS and not job.may_wait
        if len(self._signatures) > _MOST_SIGNATURES or job.request.operation in _RESETS:
            self._signatures.clear()
        if signature and fast and reply.status == 200 and not reply.replayed:
            self._signatures.add(signature)
        else:
            self._signatures.discard(signature)
        return reply
