"""A served model and its journal in this process, with no HTTP."""

import inspect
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


def fault(owner, operation, body=None):
    """An error's status, code and field."""
    reply = handle(owner, operation, body)
    error = json.loads(reply.body)["error"]
    return reply.status, error["code"], error["field"]


def whole_state(made):
    """Copies of an object's attributes, with those that have a `state_dict` as that."""
    if hasattr(made, "numpy"):
        return made.detach().numpy().copy()
    if isinstance(made, dict | list | tuple):
        items = made.items() if isinstance(made, dict) else enumerate(made)
        return {key: whole_state(x) for key, x in items if not str(key).startswith("_")}
    saved = whole_state(made.state_dict()) if hasattr(made, "state_dict") else {}
    return (
        (saved, whole_state(vars(made)))
        if hasattr(made, "__dict__") and not inspect.isroutine(made)
        else made
    )
