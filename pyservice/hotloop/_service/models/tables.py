"""Reading an embedding table's rows, and finding their nearest neighbours."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import numpy as np

from hotloop._arrays import Array, as_floats, as_ids, require_finite
from hotloop._backend import Stored
from hotloop._errors import InputError
from hotloop._service.api import schemas
from hotloop._service.codec.bodies import check
from hotloop._service.messages import JSON
from hotloop._service.models.job import Job
from hotloop._service.models.kind import Fields, Result

_MOST_QUERIES = 1024
_PIECE_NUMBERS = 2**20  # A search takes the table in pieces, so its memory doesn't grow with it.


class TableRoutes(abc.ABC):
    """The operations "rows" and "neighbours", for a model that has tables."""

    @abc.abstractmethod
    def tables(self) -> Mapping[str, Stored]:
        """Return the `[rows, dim]` tables by name. The first is the default."""

    def _table(self, name: str | None) -> Stored:
        tables = self.tables()
        if not tables or (name is not None and name not in tables):
            raise InputError(f"table must be one of the model's: {', '.join(tables) or 'none'}.")
        return tables[name or next(iter(tables))]

    def rows(self, fields: Fields, job: Job) -> Result:
        body = check(schemas.RowIds, fields)
        table = self._table(body.table)
        _reserve_reply(body.ids.size * table.shape[1] * table.itemsize, job)
        return {"rows": _rows(table, body.ids)}

    def neighbours(self, fields: Fields, job: Job) -> Result:
        body = check(schemas.Query, fields)
        table = self._table(body.table)
        rows, dim = table.shape
        field, given = ("vectors", body.vectors) if body.ids is None else ("ids", body.ids)
        if given is None or (body.ids is not None and body.vectors is not None):
            raise InputError("ids or vectors must be given, but not both.")
        if field == "vectors" and given.shape[-1:] != (dim,):
            raise InputError(f"vectors has shape {given.shape}, but it must end in {dim}.")
        lead = given.shape if field == "ids" else given.shape[:-1]
        if (count := int(np.prod(lead))) > _MOST_QUERIES:
            raise InputError(f"{field} holds {count:,} queries, but the most is {_MOST_QUERIES:,}.")
        k = min(body.k, rows - (field == "ids"))
        _reserve_reply(count * k * (8 + table.itemsize), job)
        job.reserve_work(48 * (min(rows * max(count, dim), _PIECE_NUMBERS) + count * k), field)
        job.reserve_work(24 * count * dim, field)
        queries = as_floats(field, _rows(table, given) if field == "ids" else given, np.float64)
        require_finite(field, queries)
        skipped = given.astype(np.int64).reshape(count) if field == "ids" else np.full(count, -1)
        ids, cosines = _nearest(table, queries.reshape(count, dim), skipped, k)
        cosines = cosines.astype(table.dtype)
        return {"ids": ids.reshape(*lead, k), "similarities": cosines.reshape(*lead, k)}


def _reserve_reply(size: int, job: Job) -> None:
    limit = "max_json_bytes" if job.request.accept == JSON else "max_body_bytes"
    job.limits.require(limit, size, "ids", "Ask for fewer.")
    job.reserve_reply(size)


def _rows(table: Stored, ids: Array) -> Array:
    flat = as_ids("ids", ids, len(table)).reshape(-1)
    return np.asarray(table[flat]).reshape(*ids.shape, table.shape[1])


def _units(vectors: Array) -> Array:
    """Scale rows to length 1. A row of zeros stays so, and has a cosine of 0 with every other."""
    largest = np.abs(vectors).max(axis=1, keepdims=True, initial=np.finfo(np.float64).tiny)
    scaled = vectors / largest  # or the squares could overflow
    units: Array = scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1)
    return units


def _nearest(table: Stored, queries: Array, skipped: Array, k: int) -> tuple[Array, Array]:
    """Return each query's `k` rows of highest cosine, best first, leaving out its `skipped` row."""
    count, units = len(queries), _units(queries)
    ids, cosines = np.empty((count, 0), np.int64), np.empty((count, 0))
    piece = max(1, _PIECE_NUMBERS // max(count, table.shape[1]))
    for start in range(0, len(table) if k and count else 0, piece):
        new = units @ _units(np.asarray(table[start : start + piece], np.float64)).T
        places = np.broadcast_to(np.arange(start, start + new.shape[1]), new.shape)
        new[places == skipped[:, None]] = -np.inf
        ids, cosines = np.hstack([ids, places]), np.hstack([cosines, new])
        if ids.shape[1] > k:
            best = np.argpartition(-cosines, k - 1, axis=1)[:, :k]
            ids, cosines = np.take_along_axis(ids, best, 1), np.take_along_axis(cosines, best, 1)
    order = np.lexsort((ids, -cosines), axis=1)
    return np.take_along_axis(ids, order, 1), np.take_along_axis(cosines, order, 1)
