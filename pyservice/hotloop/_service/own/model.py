"""An object of the operator's, behind its routes."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._arrays import Array
from hotloop._backend import Stored
from hotloop._errors import DivergenceError, HotloopError, InputError
from hotloop._fuse.footprint import footprint, stamp
from hotloop._fuse.runtime.addresses import AddressRanges
from hotloop._service.api import schemas
from hotloop._service.codec.bodies import check
from hotloop._service.messages import ApiError
from hotloop._service.models.job import Job, StoppedError
from hotloop._service.models.kind import Fields, MisfitError, Result, ServedModel, require_known
from hotloop._service.models.tables import TableRoutes
from hotloop._service.own import trees
from hotloop._service.own.arguments import checked_array, invalid, require_shape
from hotloop._service.own.call import Habits
from hotloop._service.own.method import Method, methods_of
from hotloop._service.own.places import Survey
from hotloop._service.own.shadow import Shadow, array_of
from hotloop._service.own.state import VALUES, ObjectState, Reading
from hotloop._service.own.tuning import Tuning
from hotloop._service.settings import Limits
from hotloop._service.storage.checkpoints import Checkpoint

_log = logging.getLogger("hotloop.service")
_FORMAT = 1  # of the arrays that `state` and `shadow` define
_STEPS = "#steps"
_SMALL_BYTES = 2**16
_PARSED_PER_BYTE = 32  # The most that Python's objects take for each byte of JSON.


class _Watch(NamedTuple):
    """Where a method's steps can change the state, for as long as it has this `stamp`."""

    stamp: Hashable
    is_whole: bool  # Otherwise they could change any of it.
    arrays: list[tuple[str, Array]]  # views of the model's memory
    generators: list[tuple[str, Callable[[], torch.Tensor]]]
    reads_values: bool
    may_record: bool


class OwnModel(ServedModel, TableRoutes):
    """The routes of `made`, the object that a factory returned."""

    OPERATIONS = frozenset({"call", "run", "rows", "neighbours", "get_state", "put_state"})
    FILE_KIND = "Fused"

    def __init__(self, name: str, made: object, limits: Limits) -> None:
        if not (methods := methods_of(made)):
            raise HotloopError(
                f"The model {name!r} is a {type(made).__name__}, with no public method that "
                "hotloop.fuse wraps. Put @hotloop.fuse on those that clients may call."
            )
        self._name, self._survey, self._limits = name, Survey(made), limits
        self._state = ObjectState(self._survey)
        self._tuning = Tuning(made, self._survey.places)
        self._watches: dict[str, _Watch] = {}
        self._not_durable: list[str] = []
        self._leave_out(self._survey.left_out)
        reading = self._state.read()
        arrays = self._state.arrays(reading)
        if (size := 2 * sum(x.nbytes for x in arrays.values())) > limits.max_model_bytes:
            raise HotloopError(
                f"The model {name!r} takes {size:,} bytes, with the copy that the server keeps of "
                f"its state, but --max-model-bytes is {limits.max_model_bytes:,}. Raise that."
            )
        self._shadow = self._replayed = Shadow(arrays | {_STEPS: np.zeros((), np.int64)})
        self._take_stock(reading)
        habits = _habits(reading)
        self._methods = {
            x: Method(x, fused, made, habits, self._undo) for x, fused in methods.items()
        }
        self._described = {name: method.described() for name, method in self._methods.items()}

    def _leave_out(self, paths: list[str]) -> None:
        if new := [x for x in dict.fromkeys(paths) if x not in self._not_durable]:
            self._not_durable = [*self._not_durable, *new]
            message = "Model %r has state that is not durable, and that no snapshot holds: %s."
            _log.warning(message, self._name, ", ".join(new))

    def _take_stock(self, reading: Reading) -> None:
        """Work out what is asked often, and changes only when the whole state has been read."""
        places, arrays = reading.places, self._shadow.arrays
        self._reading = reading
        self._weights = [name for name, x in places.items() if x.role in ("weight", "custom")]
        self._generators = {name for name, x in places.items() if x.role == "generator"}
        self._trained = {
            name
            for name, live in reading.live.items()
            if places[name].role in ("optimiser", "custom") or getattr(live, "requires_grad", False)
            if arrays[name].dtype.kind == "f"
        }
        self._status: dict[str, Any] = {
            "bytes": 2 * sum(x.nbytes for x in arrays.values()),
            "state_bytes": self.state_bytes(),
            "settings": self._tuning.values(),
            "tables": list(self.tables()),
        }

    def body_limits(self, limits: Limits) -> Limits:
        # A body may name all the weights, however many layers the operator gave the model.
        if len(self._weights) <= limits.max_layers:
            return limits
        return dataclasses.replace(limits, max_layers=len(self._weights))

    def options(self) -> Fields:
        return {}

    def status(self) -> dict[str, Any]:
        steps = int(self._shadow.arrays[_STEPS])
        own = {"steps": steps, "methods": self._described, "not_durable": self._not_durable}
        return self._status | own

    def state_bytes(self) -> int:
        return sum(self._shadow.arrays[name].nbytes for name in self._weights)

    def tables(self) -> Mapping[str, Stored]:
        kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
        paths = (path for path, x in self._survey.modules.items() if isinstance(x, kinds))
        found = {x: self._shadow.arrays.get(x) for x in (trees.join(p, "weight") for p in paths)}
        return {name: x for name, x in found.items() if x is not None and x.dtype.kind == "f"}

    def checkpoint(self) -> Checkpoint:
        return Checkpoint({"format": _FORMAT}, self._shadow.arrays)

    def begin_replay(self, saved: Checkpoint) -> None:
        """Start from a journal's first record. The object is left alone until `end_replay`."""
        _require_format(saved)
        self._replayed = Shadow(saved.arrays)

    def apply(self, arrays: Mapping[str, Array], /) -> None:
        self._replayed.apply(arrays)

    def end_replay(self) -> None:
        """Give the object the state that the journal ends in, or raise a `MisfitError`."""
        try:
            self._adopt(self._replayed)
        finally:
            self._replayed = self._shadow

    def restore(self, saved: Checkpoint) -> None:
        _require_format(saved)
        values = saved.arrays.get(VALUES)
        if values is not None and _PARSED_PER_BYTE * values.nbytes > self._limits.max_model_bytes:
            raise MisfitError("Its Python values would take more than max_model_bytes.")
        for name in self._trained & saved.arrays.keys():
            if self._spoils(name, saved.arrays[name]):
                raise MisfitError(f"Its {name} holds a value that is not finite.")
        self._adopt(Shadow(saved.arrays))

    def _adopt(self, shadow: Shadow) -> None:
        steps = shadow.arrays.get(_STEPS)
        if steps is None or steps.dtype != np.int64 or steps.shape or not 0 <= steps < 2**62:
            raise MisfitError("It has no count of its steps.")
        self._state.require_fit(shadow.arrays)
        self._watches.clear()
        try:
            self._state.write(shadow.arrays)
            reading = self._state.read()
            # The object's own `load_state_dict` may have left something other than it was given.
            shadow.apply(shadow.whole_difference(self._state.arrays(reading) | {_STEPS: steps}))
        except Exception as error:
            self._undo()
            _log.warning("Model %r could not load a state. %r", self._name, error)
            raise MisfitError(f"Loading it raised {type(error).__name__}.") from error
        self._shadow = self._replayed = shadow
        self._take_stock(reading)

    def _undo(self) -> None:
        """Put the object back as it was after the last request."""
        if self._difference(self._state.read()):
            self._watches.clear()
            self._state.write(self._shadow.arrays)
            self._take_stock(self._state.read())

    def _difference(self, reading: Reading) -> dict[str, Array]:
        arrays = self._state.arrays(reading) | {_STEPS: self._shadow.arrays[_STEPS]}
        return self._shadow.whole_difference(arrays)

    def _keep_all(self) -> dict[str, Array]:
        """Accept whatever has been done to the object, and return that."""
        difference = self._difference(reading := self._state.read())
        self._shadow.apply(difference)
        self._take_stock(reading)
        return difference

    def configure(self, settings: Fields) -> Mapping[str, Array]:
        self._tuning.change(settings)
        return self._keep_all()

    def get_state(self, fields: Fields, job: Job) -> Result:
        job.require_short_json(size := self.state_bytes())
        job.reserve_reply(size)
        return {name: self._shadow.arrays[name] for name in self._weights}

    def put_state(self, fields: Fields, job: Job) -> Result:
        given, arrays = check(schemas.State, fields).root, dict(self._shadow.arrays)
        require_known(given, dict.fromkeys(self._weights), "a key of this model's state")
        job.reservation.working.add(self.state_bytes())
        for name in self._weights:
            if name not in given:
                raise invalid(name, "is missing.")
            require_shape(name, given[name].shape, arrays[name].shape, {})
            # What the model holds may always be sent back, even a mask of infinities.
            if not np.array_equal(given[name], arrays[name], equal_nan=True):
                arrays[name] = checked_array(name, given[name], arrays[name].dtype, None)
        self._watches.clear()
        try:
            self._state.write(arrays)
        except Exception as error:
            self._undo()
            raise InputError(f"body could not be loaded: {type(error).__name__}.") from error
        difference = self._keep_all()
        self.changed = lambda: difference
        return None

    def call(self, fields: Fields, job: Job) -> Result:
        if (method := self._methods.get(name := job.request.target)) is None:
            message = (
                f"{self._name!r} has no method {name[:80]!r}, only {', '.join(self._methods)}."
            )
            raise ApiError(404, "not_found", message, "method")
        try:
            result = method.take(fields, job)
        except StoppedError:
            self._keep_steps(method, job)
            raise
        self._keep_steps(method, job)
        return result

    run = call

    def _keep_steps(self, method: Method, job: Job) -> None:
        """Accept what a method's steps have changed, unless they diverged."""
        watch, reading, left_out = self._watches.get(method.name), None, len(self._not_durable)
        is_known = watch is not None and watch.stamp == stamp(method.fused)
        if watch is not None and is_known and watch.is_whole:
            job.may_wait = watch.may_record
            if not (difference := self._watched_difference(watch)):
                return
        else:
            job.may_wait, before = True, self._reading
            difference = self._difference(reading := self._state.read())
            self._trained |= {n for n, x in reading.places.items() if x.role == "optimiser"}
            self._leave_out(self._survey.resized())
            if not _same_memory(before, reading):
                self._watches.clear()
        if not (only_drew := difference.keys() <= self._generators):
            self._require_finite(difference)
            steps = 1 if job.progress is None else job.progress[0]
            difference[_STEPS] = np.asarray(self._shadow.arrays[_STEPS] + steps)
        self._shadow.apply(difference)
        if reading is not None:
            self._take_stock(reading)
            if method.name not in self._watches or not is_known:
                self._watches[method.name] = self._watch(method, reading)
        elif VALUES in difference:
            self._status = self._status | {"settings": self._tuning.values()}
        if difference:
            self.changed, job.only_drew = lambda: difference, only_drew
        elif len(self._not_durable) > left_out:
            self.changed = dict  # There is nothing to store, but the description has changed.

    def _watched_difference(self, watch: _Watch) -> dict[str, Array]:
        arrays = watch.arrays + [(name, get().numpy()) for name, get in watch.generators]
        if watch.reads_values:
            arrays.append((VALUES, self._state.values(self._state.read())))
        return self._shadow.difference(arrays)

    def _watch(self, method: Method, reading: Reading) -> _Watch:
        reach = footprint(method.fused)
        written = AddressRanges(tensor for _, tensor in reach.written)
        tensors = {n: x for n, x in reading.live.items() if n not in self._generators}
        kept = AddressRanges(x for x in tensors.values() if isinstance(x, torch.Tensor))
        # An object's own `state_dict` may give copies, which don't show where its state is.
        has_copies = any(x.role == "custom" for x in self._survey.places)
        if not has_copies:
            self._leave_out([path for path, tensor in reach.written if not kept.overlap(tensor)])
        # A tensor may be a view of a NumPy array, so every such array is compared.
        watched = {
            name: x
            for name, x in tensors.items()
            if reach.written and (isinstance(x, np.ndarray) or written.overlap(x))
        }
        has_views = all(isinstance(x, np.ndarray) or x.is_cpu for x in watched.values())
        is_hidden = has_copies and (reach.written or reach.assigns)
        places = [(name, reading.places[name]) for name in self._generators if reach.draws]
        return _Watch(
            stamp(method.fused),
            reach.is_whole and has_views and not is_hidden,
            [(name, trees.on_host(x)) for name, x in watched.items() if has_views],
            [(name, x.get) for name, x in places if isinstance(x.owner, torch.Generator)],
            reach.assigns,
            reach.branches,
        )

    def _spoils(self, name: str, values: Array) -> bool:
        """Whether these values of an array are not finite, though all its present ones are."""
        old = self._shadow.arrays.get(name)
        return not np.isfinite(values).all() and (old is None or bool(np.isfinite(old).all()))

    def _require_finite(self, difference: Mapping[str, Array]) -> None:
        """Undo a request that has left a weight, or an optimiser's state, no longer finite."""
        trained = self._trained
        arrays = {k: x for k, x in difference.items() if k in trained or array_of(k) in trained}
        # One test of all the small arrays costs less than one of each.
        small = [x for x in arrays.values() if x.nbytes <= _SMALL_BYTES]
        large = [x for x in arrays.values() if x.nbytes > _SMALL_BYTES]
        together = [np.concatenate(small, axis=None)] if small else []
        if all(np.isfinite(x).all() for x in together + large):
            return
        for key, values in arrays.items():
            if self._spoils(name := array_of(key), values):
                self._undo()
                raise DivergenceError(
                    f"Training diverged: {name} is no longer finite. Nothing was changed. Lower "
                    "the learning rate, scale the data, or go back to a snapshot."
                )


def _require_format(saved: Checkpoint) -> None:
    if saved.options.get("format") != _FORMAT:
        raise MisfitError("It is of a newer format, which needs a newer hotloop.")


def _same_memory(before: Reading, now: Reading) -> bool:
    """Whether the model's arrays are the objects that they were."""
    names = [name for name, x in now.places.items() if x.role not in ("generator", "custom")]
    return all(before.live.get(name) is now.live[name] for name in names)


def _habits(reading: Reading) -> Habits:
    """Tensors that declare nothing are made like the model's first floating-point tensor."""
    tensors = (x for x in reading.live.values() if isinstance(x, torch.Tensor))
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    dtype = np.dtype(np.float64 if like.dtype is torch.float64 else np.float32)
    return Habits(dtype, None if like.is_cpu else like.device, ())
