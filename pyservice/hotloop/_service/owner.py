"""A model's owner: the one object that holds it, changes it and stores it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from hotloop._backend import ANYWHERE, Placement
from hotloop._errors import DivergenceError, InputError, InputTypeError
from hotloop._service import schemas, wire
from hotloop._service.journal import Journal, Record
from hotloop._service.kinds import KINDS, Agent, Saved, Tables
from hotloop._service.messages import JSON, Call, Refusal, Reply
from hotloop._service.receipts import Receipt, Receipts, receipts_for
from hotloop._service.settings import Limits


class Owner:
    """Starts from what `folder` holds, which nothing else may use. One call at a time.

    `size` is the model's bytes, or 0 if there is none. With no folder, nothing is stored.
    """

    def __init__(
        self, name: str, folder: Path | None, limits: Limits, placement: Placement = ANYWHERE
    ) -> None:
        self._name, self._limits, self._placement = name, limits, placement
        self._journal = None if folder is None else Journal(folder)
        self._recover()

    def _recover(self) -> None:
        self._stale, self._receipts = True, Receipts()
        self._model: Agent | Tables | None = None
        self._identity: dict[str, Any] = {}
        for note, arrays in self._journal.read() if self._journal else ():
            if self._model is not None:
                self._model.apply(arrays)
            elif identity := note.get("model"):
                saved, self._identity = Saved(note["options"], arrays), identity
                self._model = KINDS[identity["kind"]](
                    identity["arguments"], self._limits, self._placement, saved
                )
            self._receipts.add([Receipt(*fields) for fields in note["receipts"]])
        self.size: int = self._identity.get("bytes", 0)
        self._stale = False

    @property
    def has_receipts(self) -> bool:
        return bool(self._receipts.by_key)

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def handle(self, call: Call) -> Reply:
        """The reply, once what the call changed is stored. It raises nothing."""
        try:
            if self._stale:
                self._recover()
            return self._receipts.replay(call) or self._dispatch(call)
        except OSError as error:
            with contextlib.suppress(Exception):  # then the next call tries again
                self._recover()  # memory may be ahead of the disk
            return wire.failure(error)
        except Exception as error:
            reply = wire.failure(error)
            if self._journal and not isinstance(error, Refusal | InputError | InputTypeError):
                self._stale = True  # it may have stopped halfway
            return reply

    def _dispatch(self, call: Call) -> Reply:
        operation, model = call.operation, self._model
        if operation == "create":
            return self._create(call)
        if model is None:
            message = f"There is no model named {self._name!r}. GET /v1/models lists them."
            raise Refusal(404, "not_found", message, "name")
        if operation == "describe":
            return self._describe(model, 200)
        if operation == "delete":
            self._model, self._identity = None, {}
            return self._replace(call, Reply(204))
        if operation not in model.OPERATIONS:
            message = f"{self._name!r} is of kind {self._identity['kind']}, with no {operation}."
            raise Refusal(409, "wrong_kind", message, "name")
        return self._operate(model, call)

    def _operate(self, model: Agent | Tables, call: Call) -> Reply:
        model.changed = None
        try:
            fields = wire.decode(call, self._limits)
            if isinstance(model, Agent) and call.operation == "act":
                limit = "max_json_bytes" if call.accept == JSON else "max_body_bytes"
                result = model.act(fields, limit)
            else:
                result = getattr(model, call.operation)(fields)
            if result and call.accept == JSON and model.changed is None:
                wire.require_short(result, self._limits)
            reply = Reply(204) if result is None else wire.encode(result, call.accept)
        except DivergenceError as error:
            reply = wire.failure(error)
        changed, model.changed = model.changed, None
        if changed is not None:
            receipts = receipts_for(call, reply)
            if self._journal:
                self._stale = True
                record = {"receipts": receipts}, changed()
                self._journal.append(record, sync=call.operation != "act")
                self._stale = False
            self._receipts.add(receipts)
            if self._journal and self._journal.overgrown:
                with contextlib.suppress(OSError):  # the request itself is stored
                    self._journal.rewrite(self._whole())
        return reply

    @property
    def writes_soon(self) -> bool:
        """Whether even a small call may have to read or write the whole model."""
        return self._stale or (self._journal is not None and self._journal.nearly_overgrown)

    def _describe(self, model: Agent | Tables, status: int) -> Reply:
        about = {"name": self._name, **{x: self._identity[x] for x in ("kind", "bytes")}}
        return wire.encode(about | model.describe(), status=status)

    def _create(self, call: Call) -> Reply:
        fields, limits = wire.decode(call, self._limits), self._limits
        if not isinstance(kind := fields.get("kind"), str) or kind not in KINDS:
            raise Refusal(422, "invalid", 'kind must be "sac" or "embedding".', "kind")
        arguments = wire.check(schemas.NEW[kind], fields).model_dump(exclude={"kind"})
        size = KINDS[kind].size(arguments, limits)
        if self._model is not None:
            differing = ["kind"]
            if kind == self._identity["kind"]:
                given, stored = (
                    KINDS[kind].resolved(x, limits)
                    for x in (arguments, self._identity["arguments"])
                )
                differing = [name for name in given if given[name] != stored.get(name)]
            if not differing:
                return self._describe(self._model, 200)
            message = (
                f"{self._name!r} exists, with another {', '.join(differing)}. "
                "Delete it, or rename this."
            )
            raise Refusal(409, "exists", message, "name")
        field = "buffer_size" if kind == "sac" else "vocab"
        limits.require("max_model_bytes", size, field, "Make the model smaller.")
        if call.room is not None and size > call.room:
            message = (
                f"Another model, of {size:,} bytes, would pass max_models ({limits.max_models}) "
                f"or max_total_bytes ({limits.max_total_bytes:,}). Delete a model."
            )
            raise Refusal(422, "limit", message, "name")
        self._model = KINDS[kind](arguments, limits, self._placement)
        self._identity = {"kind": kind, "arguments": arguments, "bytes": size}
        return self._replace(call, self._describe(self._model, 201))

    def _replace(self, call: Call, reply: Reply) -> Reply:
        self._receipts.add(receipts_for(call, reply))
        if self._journal:
            self._stale = True
            self._journal.rewrite(self._whole())
            self._stale = False
        self.size = self._identity.get("bytes", 0)
        return reply

    def _whole(self) -> Record:
        options, arrays = self._model.everything() if self._model else Saved({}, {})
        receipts = list(self._receipts.by_key.values())
        return {"model": self._identity, "options": options, "receipts": receipts}, arrays
