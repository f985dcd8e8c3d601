"""A served pair of embedding tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop import Embedding
from hotloop._arrays import Array, as_floats, require_finite
from hotloop._backend import Placement, Stored
from hotloop._embedding import _changes as changes
from hotloop._embedding._pairs import as_pairs
from hotloop._errors import InputError
from hotloop._service.api import schemas
from hotloop._service.codec.bodies import check
from hotloop._service.models import gradients, sizes
from hotloop._service.models.job import Job
from hotloop._service.models.kind import BuiltInModel, Fields, Result, merged_options, require_known
from hotloop._service.models.tables import TableRoutes
from hotloop._service.settings import Limits
from hotloop._service.storage.checkpoints import Checkpoint

_LR = "settings.lr"


class ServedEmbedding(BuiltInModel, TableRoutes):
    """The routes of a `hotloop.Embedding`."""

    OPERATIONS = frozenset({"train", "grad", "rows", "neighbours", "get_state", "put_state"})
    FILE_KIND = "Embedding"

    def __init__(
        self, arguments: Fields, limits: Limits, placement: Placement, saved: Checkpoint | None
    ) -> None:
        self._arguments, self._placement = arguments, placement.unless(arguments["backend"])
        where = self._placement._asdict()
        if saved is None:
            self._model = Embedding(**{**arguments, **where})
        else:
            self._model = changes.restore({**saved.options, **where}, saved.arrays)
        self._dtype = np.dtype(arguments["dtype"])

    @staticmethod
    def canonical(arguments: Fields, limits: Limits) -> Fields:
        return arguments

    @staticmethod
    def checked_size(arguments: Fields, limits: Limits) -> int:
        return sizes.checked_embedding_bytes(arguments, limits)

    def checkpoint(self) -> Checkpoint:
        options, arrays = changes.everything(self._model)
        return Checkpoint(options | {"threads": self._arguments["threads"]}, arrays)

    def restore(self, saved: Checkpoint) -> None:
        options = merged_options(self.exported().options, saved.options, ["lr"])
        for name, array in saved.arrays.items():
            # Neither of these copies an array, and a NaN spreads to both.
            low, high = array.min(initial=0), array.max(initial=0)
            if not np.isfinite([low, high]).all():
                raise InputError(f"{name[:80]} holds a value that is not finite.")
            if low < 0 and name.endswith((".steps", ".squares", ".v")):
                raise InputError(f"{name[:80]} is negative.")
        options |= {"threads": self._arguments["threads"], **self._placement._asdict()}
        self._model = changes.restore(options, saved.arrays)

    def apply(self, arrays: Mapping[str, Array], /) -> None:
        if _LR in arrays:
            self._model.lr = float(arrays[_LR])
        changes.apply(self._model, arrays)

    def configure(self, settings: Fields) -> Mapping[str, Array]:
        require_known(settings, ["lr"], "a setting that can be changed")
        self._model.lr = settings.get("lr", self._model.lr)
        return {_LR: np.array(self._model.lr)}

    def options(self) -> Fields:
        return {**self._arguments, "lr": self._model.lr}

    def status(self) -> dict[str, Any]:
        settings = {"lr": self._model.lr}
        return {"steps": self._model.steps, "settings": settings, "tables": list(self.tables())}

    def tables(self) -> Mapping[str, Stored]:
        return dict(zip(("center", "context"), changes.tables(self._model), strict=True))

    def state_bytes(self) -> int:
        return 2 * self._model.vocab * self._model.dim * self._dtype.itemsize

    def train(self, fields: Fields, job: Job) -> Result:
        body, model = check(schemas.Pairs, fields), self._model
        given = body.center_ids, body.context_ids, body.labels
        if body.center_ids.ndim == 2 and body.center_ids.size:
            steps, batch = body.center_ids.shape
            job.limits.require("max_steps", steps, "center_ids", "Send several requests.")
            job.report(0, steps)
            gradients.reserve_for_pairs(batch, *changes.tables(model), job)
            copies = gradients.converted_bytes(given[:2], np.int64)
            job.reserve_work(copies + gradients.converted_bytes(given[2:], self._dtype), "labels")
            job.reserve_reply(steps * self._dtype.itemsize)
        # Every step's input is checked first, so that a fault in a late one changes nothing.
        i, j, labels = as_pairs(*given, 2, model.vocab, model.vocab, self._dtype)
        before = model.steps

        def changed() -> dict[str, Array]:
            done = model.steps - before
            return changes.after_train(model, i[:done], j[:done]) if done else {}

        def run(start: int, end: int) -> Array:
            losses: Array = model.train(i[start:end], j[start:end], labels[start:end])
            return losses

        self.changed = changed
        return {"loss": np.concatenate(job.run_steps(len(i), run))}

    def grad(self, fields: Fields, job: Job) -> Result:
        body = check(schemas.PairsGrad, fields)
        if not body.sparse:
            job.limits.require("max_body_bytes", self.state_bytes(), "sparse", "Set it.")
        return gradients.of_embedding(*changes.tables(self._model), body, job, self._placement)

    def get_state(self, fields: Fields, job: Job) -> Result:
        job.require_short_json(self.state_bytes())
        job.reserve_reply(self.state_bytes())
        return self._tables()

    def put_state(self, fields: Fields, job: Job) -> Result:
        given, shape = check(schemas.State, fields).root, (self._model.vocab, self._model.dim)
        if given.keys() != {"center", "context"}:
            raise InputError(f"state has the keys {sorted(given)}, not center and context.")
        job.reserve_work(gradients.converted_bytes(given.values(), self._dtype), "body")
        # Both are checked before either is written.
        for name in ("center", "context"):
            if given[name].shape != shape:
                raise InputError(f"{name} has shape {given[name].shape}, but it must be {shape}.")
            given[name] = as_floats(name, given[name], self._dtype)
            require_finite(name, given[name])
        self.changed = self._tables
        self._model.center, self._model.context = given["center"], given["context"]
        return None

    def _tables(self) -> dict[str, Array]:
        return {"center": self._model.center, "context": self._model.context}
