"""A served model and its journal in this process, with no HTTP."""

import json

from hotloop._backend import ANYWHERE
from hotloop._service.memory import Memory, Reservation
from hotloop._service.messages import RawRequest
from hotloop._service.models.job import Job
from hotloop._service.models.owner import Owner
from hotloop._service.settings import Limits
from hotloop._service.storage.checkpoints import Archive, Spool
from hotloop._service.storage.disk import DiskHealth
from hotloop._service.storage.journal import Journal

LIMITS = Limits()


def stored_owner(folder, placement=ANYWHERE, own=None):
    """The owner of the model in `folder`, as a server that has just started would make it."""
    archive = Archive(folder / "snapshots", Spool(folder / "transfers"))
    return Owner(folder.name, Journal(folder, DiskHealth(folder)), archive, LIMITS, placement, own)


def handle(owner, operation, body=None, key=None):
    """`operation` may end in its method or snapshot, as "call update" does."""
    operation, _, target = operation.partition(" ")
    request = RawRequest(operation, json.dumps(body or {}).encode(), key=key, target=target)
    return owner.handle(Job(request, LIMITS, Reservation(Memory(LIMITS))))


def ask(owner, operation, body=None):
    return json.loads(handle(owner, operation, body).body or "null")
