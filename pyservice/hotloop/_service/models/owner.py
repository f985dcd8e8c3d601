"""A model's owner: the one object that holds the model, changes it and stores it.

A request changes the model in memory first, and then appends the change to the journal. If that
write fails, memory is ahead of the disk, so the owner loads the model again before it goes on.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotloop._arrays import Array
from hotloop._backend import ANYWHERE, Placement
from hotloop._errors import DivergenceError, InputError, InputTypeError
from hotloop._service.api import schemas
from hotloop._service.codec import bodies
from hotloop._service.messages import ApiError, RawRequest, Reply
from hotloop._service.models.embedding import ServedEmbedding
from hotloop._service.models.job import Job, StoppedError
from hotloop._service.models.kind import OWN_KIND, BuiltInModel, Fields, MisfitError, ServedModel
from hotloop._service.models.sac import ServedSAC
from hotloop._service.settings import Limits
from hotloop._service.storage import checkpoints
from hotloop._service.storage.checkpoints import Archive, Checkpoint
from hotloop._service.storage.idempotency import ReplyCache, StoredReply, to_store
from hotloop._service.storage.journal import DamagedJournalError, Journal
from hotloop._service.storage.records import Record

if TYPE_CHECKING:
    from hotloop._service.own.model import OwnModel

KINDS: dict[str, type[BuiltInModel]] = {"sac": ServedSAC, "embedding": ServedEmbedding}

_log = logging.getLogger("hotloop.service")


class Owner:
    """Handles the requests to one name, one at a time. With no `journal`, nothing is stored.

    `own` is the model that the operator's code made, if this name is for one. It takes the stored
    state, and a `MisfitError` is raised at once if it can't.

    Any thread may read these attributes at any time:
        description: The model as of its last stored change, or `None` if none is served.
        fault: Why the stored model could not be loaded, or `None`.
    """

    def __init__(
        self,
        name: str,
        journal: Journal | None,
        archive: Archive,
        limits: Limits,
        placement: Placement = ANYWHERE,
        own: OwnModel | None = None,
    ) -> None:
        self._archive, self._own = archive, own
        self._name, self._journal, self._limits, self._placement = name, journal, limits, placement
        self.description: dict[str, Any] | None = None
        self.fault: str | None = None
        self._model: ServedModel | None = None
        self._identity: dict[str, Any] = {}  # The model's "kind", "arguments" and "bytes".
        self._replies, self._must_reload = ReplyCache(), False
        if journal is not None:
            self._load(journal, is_strict=own is not None)
        self._begin_own()

    @property
    def size(self) -> int:
        """The model's bytes, or 0 if none is served."""
        return int(description["bytes"]) if (description := self.description) else 0

    @property
    def has_keys(self) -> bool:
        """Whether it remembers any idempotency key."""
        return bool(self._replies.by_key)

    @property
    def may_block(self) -> bool:
        """Whether even a small request may have to read or write the whole model."""
        return self._must_reload or (self._journal is not None and self._journal.compacts_soon)

    @property
    def refuses_deletion(self) -> bool:
        """Whether the model is the operator's, and not a client's to delete."""
        return self._own is not None and not self.fault

    def has_answered(self, request: RawRequest) -> bool:
        """Return whether a request's idempotency key has been seen. Any thread may ask."""
        return request.key in self._replies.by_key

    def close(self) -> None:
        """Close the journal."""
        if self._journal:
            self._journal.close()

    def handle(self, job: Job, free_bytes: int | None = None) -> Reply:
        """Return the reply to a request, once what it changed is stored. It raises nothing.

        `free_bytes` is the most that a new model may take.
        """
        try:
            if self._journal and self._must_reload:
                self._load(self._journal)
                self._begin_own()
            replayed = self._replies.replay(job.request, job.reservation.buffers)
            return replayed or self._dispatch(job, free_bytes)
        except Exception as error:
            if self._journal and not isinstance(error, ApiError | InputError | InputTypeError):
                self._must_reload = True  # The request may have stopped halfway.
            return bodies.failure(error)

    def _load(self, journal: Journal, *, is_strict: bool = False) -> None:
        """Load the model from its journal, or else set `fault` and log it."""
        try:
            self._replay(journal)
        except Exception as error:
            self._model = self.description = None
            if isinstance(error, MisfitError):
                if is_strict:
                    raise
                fault, self._must_reload = str(error).rstrip("."), False
            elif isinstance(error, DamagedJournalError):
                fault, self._must_reload = f"its journal is damaged: {error}", False
            else:  # It may pass, as a lack of memory does, so the next request tries again.
                reason = error.strerror if isinstance(error, OSError) else repr(error)
                fault, self._must_reload = f"its journal could not be loaded: {reason}", True
            if fault != self.fault:
                message = "Model %r is not served, because %s. The file is left as it is: %s"
                _log.error(message, self._name, fault, journal.path)
            self.fault = fault
        else:
            self.fault, self._must_reload = None, False
            self._describe_anew()

    def _replay(self, journal: Journal, *, up_to_damage: bool = False) -> None:
        self._model, self._identity, replies = None, {}, ReplyCache()
        for note, arrays in journal.read(up_to_damage=up_to_damage):
            if self._model is not None:
                self._model.apply(arrays)
            elif identity := note.get("model"):
                self._identity = identity
                self._model = self._from_checkpoint(Checkpoint(note["options"], arrays))
            replies.add([StoredReply(*fields) for fields in note["receipts"]])
        if self._own is not None and self._model is not None:
            self._own.end_replay()
        self._replies = replies

    def _from_checkpoint(self, saved: Checkpoint) -> ServedModel:
        kind, arguments = self._identity["kind"], self._identity["arguments"]
        if self._own is None:
            if kind == OWN_KIND:
                raise MisfitError("the server was started without its code, which --model names.")
            return KINDS[kind](arguments, self._limits, self._placement, saved)
        if kind != OWN_KIND:
            raise MisfitError(f"It is a built-in model, of kind {kind}.")
        self._own.begin_replay(saved)
        return self._own

    def _begin_own(self) -> None:
        """Store and serve the operator's model as it was made, if the journal holds no other."""
        if self._own is not None and self._model is None and not self.fault:
            self._archive.clear()
            self._model, self._identity = self._own, {"kind": OWN_KIND, "arguments": {}}
            self._rewrite()
            self._describe_anew()

    def _rewrite(self) -> None:
        if self._journal:
            self._journal.rewrite(self._checkpoint())

    def _dispatch(self, job: Job, free_bytes: int | None) -> Reply:
        request, operation, model = job.request, job.request.operation, self._model
        if self._journal and self.fault:
            return self._handle_fault(self._journal, request)
        if operation == "create":
            return self._create(request, free_bytes)
        if model is None:
            raise self._not_found()
        if operation in ("describe", "recover"):
            return self._described()
        if operation == "stop":  # The queue has already stopped the updates that came before it.
            reply = self._described()
            with contextlib.suppress(OSError):  # A full disk must not make a stop look failed.
                self._store({}, request, reply)
            return reply
        if operation == "delete":
            if self.refuses_deletion:
                message = (
                    f"{self._name!r} is served by --model, so only the operator can delete it."
                )
                raise ApiError(409, "wrong_kind", message, "name")
            return self._delete(request)
        if operation == "configure":
            changes = model.configure(bodies.decode(request, self._limits))
            return self._store_description(model, request, changes)
        if operation.endswith(("_checkpoint", "_snapshot", "_snapshots")):
            return self._use_archive(model, job)
        if operation not in model.OPERATIONS:
            message = f"{self._name!r} is of kind {self._identity['kind']}, with no {operation}."
            raise ApiError(409, "wrong_kind", message, "name")
        return self._operate(model, job)

    def _not_found(self) -> ApiError:
        message = f"There is no model named {self._name!r}. GET /v1/models lists them."
        return ApiError(404, "not_found", message, "name")

    def _operate(self, model: ServedModel, job: Job) -> Reply:
        try:
            try:
                fields = bodies.decode(job.request, model.body_limits(self._limits))
                reply = job.reply(getattr(model, job.request.operation)(fields, job))
            except (DivergenceError, StoppedError) as error:  # The finished steps stand.
                reply = bodies.failure(error)
            changed = model.changed
        finally:
            model.changed = None
        if changed is not None:
            job.may_wait |= self._journal is not None and not job.only_drew
            self._store(changed() if self._journal else {}, job.request, reply, not job.only_drew)
            if self.description is not None and not job.only_drew:
                self.description = self.description | model.status()
        return reply

    def _store_description(
        self, model: ServedModel, request: RawRequest, changes: Mapping[str, Array] | None
    ) -> Reply:
        """Store `changes`, or with `None` the whole model, and reply with its new description."""
        description = self._description_of(model)
        reply = bodies.encode(description)
        if changes is None:
            self._replies.add(to_store(request, reply))
            self._rewrite()
        else:
            self._store(changes, request, reply)
        self.description = description
        return reply

    def _use_archive(self, model: ServedModel, job: Job) -> Reply:
        archive, request, name = self._archive, job.request, job.request.target
        match request.operation:
            case "get_checkpoint":
                return Reply(200, file=archive.export(model.FILE_KIND, model.exported()))
            case "put_checkpoint":
                assert request.file is not None
                return self._restore(model, job, request.file, "body")
            case "restore_snapshot":
                return self._restore(model, job, archive.path_of(name), "snapshot")
            case "list_snapshots":
                return bodies.encode({"snapshots": list(map(archive.describe, archive.names()))})
            case "put_snapshot":
                count = len({name, *archive.names()})
                job.limits.require("max_snapshots", count, "snapshot", "Delete one.")
                archive.save(name, model.FILE_KIND, model.exported())
                reply = bodies.encode(archive.describe(name))
            case _:
                archive.delete(name)
                reply = Reply(204)
        with contextlib.suppress(OSError):  # It has been done, even if its key can't be kept.
            self._store({}, request, reply)
        return reply

    def _restore(self, model: ServedModel, job: Job, path: Path, field: str) -> Reply:
        job.reservation.working.add(path.stat().st_size)  # The old state lives until the new does.
        try:
            model.restore(checkpoints.read(path, model.FILE_KIND, field))
        except (InputError, InputTypeError) as error:
            message = f"{field} does not fit this model, which is unchanged. {error}"
            raise ApiError(422, "invalid", message, field) from error
        return self._store_description(model, job.request, None)

    def _store(
        self, changes: Mapping[str, Array], request: RawRequest, reply: Reply, sync: bool = True
    ) -> None:
        journal, replies = self._journal, to_store(request, reply)
        if journal and (changes or replies):
            journal.append(Record({"receipts": replies}, changes), sync=sync)
        self._replies.add(replies)
        if journal and journal.needs_compaction:
            with contextlib.suppress(OSError, MemoryError):  # The request itself is stored.
                journal.rewrite(self._checkpoint())

    def _checkpoint(self) -> Record:
        options, arrays = self._model.checkpoint() if self._model else Checkpoint({}, {})
        replies = list(self._replies.by_key.values())
        return Record({"model": self._identity, "options": options, "receipts": replies}, arrays)

    def _description_of(self, model: ServedModel) -> dict[str, Any]:
        about = {"name": self._name, **{x: self._identity.get(x) for x in ("kind", "bytes")}}
        about |= {"state_bytes": model.state_bytes(), "options": model.options()}
        return about | model.status() | {"running": None}

    def _describe_anew(self) -> None:
        self.description = self._description_of(self._model) if self._model else None

    def _described(self) -> Reply:
        if self.description is None:
            raise self._not_found()
        return bodies.encode(self.description)

    def _create(self, request: RawRequest, free_bytes: int | None) -> Reply:
        fields, limits = bodies.decode(request, self._limits), self._limits
        if not isinstance(kind := fields.get("kind"), str) or kind not in KINDS:
            raise ApiError(422, "invalid", 'kind must be "sac" or "embedding".', "kind")
        arguments = bodies.check(schemas.NEW[kind], fields).model_dump(exclude={"kind"})
        if self._model is not None:
            self._require_same(kind, arguments)
            return self._described()
        size = KINDS[kind].checked_size(arguments, limits)
        if free_bytes is not None and size > free_bytes:
            message = (
                f"Another model, of {size:,} bytes, would pass max_models ({limits.max_models}) "
                f"or max_total_bytes ({limits.max_total_bytes:,}). Delete a model."
            )
            raise ApiError(422, "limit", message, "name")
        self._archive.clear()  # A crash may have cut short the deletion of an earlier model.
        self._model = KINDS[kind](arguments, limits, self._placement, None)
        self._identity = {"kind": kind, "arguments": arguments, "bytes": size}
        description = self._description_of(self._model)
        reply = bodies.encode(description, 201)
        self._replies.add(to_store(request, reply))
        if self._journal:
            try:
                self._journal.rewrite(self._checkpoint())
            except OSError:
                self._load(self._journal)  # which frees the model's memory now
                raise
        self.description = description
        return reply

    def _require_same(self, kind: str, arguments: Fields) -> None:
        differing = ["kind"]
        if kind == self._identity["kind"]:
            given = KINDS[kind].canonical(arguments, self._limits)
            stored = KINDS[kind].canonical(self._identity["arguments"], self._limits)
            differing = [name for name in given if given[name] != stored.get(name)]
        if differing:
            message = (
                f"{self._name!r} exists, with another {', '.join(differing)}. "
                "Delete it, or rename this."
            )
            raise ApiError(409, "exists", message, "name")

    def _delete(self, request: RawRequest) -> Reply:
        """Replace the journal by one that holds only the idempotency keys."""
        self._model, self._identity = None, {}
        self._replies.add(to_store(request, Reply(204)))
        if journal := self._journal:
            try:
                journal.rewrite(self._checkpoint())
            except OSError:
                # Deleting is how a client frees a full disk, so it must work with no space at all.
                journal.remove()
                with contextlib.suppress(OSError):
                    journal.rewrite(self._checkpoint())
        self._archive.clear()
        self.description = None
        self._begin_own()
        return Reply(204)

    def _handle_fault(self, journal: Journal, request: RawRequest) -> Reply:
        """Answer for a model that could not be loaded. Only two requests may touch its file."""
        if request.operation == "delete":
            with contextlib.suppress(FileNotFoundError):
                self._archive.set_aside(kept := journal.set_aside())
                _log.warning("Deleted %r. Its journal is kept as %s", self._name, kept)
            self.fault, self._must_reload = None, False
            return self._delete(request)
        remedy = "POST to its /recover to go on from what is intact, or DELETE it."
        if request.operation == "recover":
            self._recover(journal)
            if not self.fault:
                return self._described()
            remedy = (
                "Nothing can be recovered. Put a copy in its place and ask again, or DELETE it."
            )
        message = f"{self._name!r} is not served, because {self.fault}. {remedy}"
        raise ApiError(507, "damaged", message, "name")

    def _recover(self, journal: Journal) -> None:
        """Go on from the records before the damage, and keep a copy of the damaged file."""
        self._load(journal)  # The operator may have put a good copy in its place.
        if not self.fault or self._must_reload:
            return
        try:
            self._replay(journal, up_to_damage=True)
        except (DamagedJournalError, MisfitError):
            return
        kept = journal.keep_copy()
        journal.rewrite(self._checkpoint())
        _log.warning("Recovered %r up to the damage. Its old journal is %s", self._name, kept)
        self.fault = None
        self._describe_anew()
