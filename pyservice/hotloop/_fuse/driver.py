"""Goes through the steps of a call, and chooses how to take each: compiled, verified or eagerly."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hotloop._errors import InputError
from hotloop._fuse import schedule, stacking, tree
from hotloop._fuse.cache import Options
from hotloop._fuse.debug.verify import verified_step
from hotloop._fuse.epochs import InMemoryEpoch
from hotloop._fuse.executor import Executor
from hotloop._fuse.loops.outline import Outline
from hotloop._fuse.loops.rewriting import Rewritten
from hotloop._fuse.loops.search import HasLoop
from hotloop._fuse.pipeline import is_recording
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.runtime.lookahead import Columns
from hotloop._fuse.schedule import Stretch
from hotloop._fuse.source import warn

MAX_SET_UPS = 4
# os.environ takes a microsecond to find that a variable is unset, and the dict behind it doesn't.
_ENVIRON = os.environ
_VARIABLES, _DISABLE = _ENVIRON._data, _ENVIRON.encodekey("HOTLOOP_DISABLE")  # type: ignore[attr-defined]


class Driver:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function, self._options = function, options
        self._executor = Executor(function, options)
        self.cache, self.shortcut = self._executor.cache, self._executor.shortcut
        self._has_fallen_back, self._set_ups = False, 0
        self._state: list[object] | None = None  # the containers that the first call was given
        self._opens_containers = True
        self._holds_tensors: dict[type, bool] = {}
        # Once only the body of the step's loop is compiled: the step, and the driver of that body.
        self.outline: Outline | None = None
        self.body: Driver | None = None

    def is_eager(self) -> bool:
        may_be_set = _DISABLE in _VARIABLES or os.environ is not _ENVIRON
        disabled = may_be_set and os.environ.get("HOTLOOP_DISABLE", "0") not in ("0", "")
        return disabled or self._has_fallen_back or is_recording()

    def call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Take a single step."""
        if self.outline is not None:
            return self.outline(*args, **kwargs)
        arguments, containers = tree.of_call(args, kwargs, self._is_batch)
        if self._state is None:
            self._state = list(filter(stacking.is_container, tree.objects(arguments.spec)))
        try:
            if self._options.verify:
                return verified_step(self._executor, arguments, containers)
            return self._executor.step(arguments, containers)
        except HasLoop as found:
            self._keep_loop(found.rewritten)
        except RefusalError as refusal:
            if self._sets_up(refusal):
                return self._function(*args, **kwargs)
            if refusal.allows_fallback and arguments.spec != tree.of_call(args, kwargs)[0].spec:
                self._opens_containers = False  # the step may store in one, for instance
                return self.call(args, kwargs)
            if not self._falls_back(refusal):
                raise
        return (self.outline or self._function)(*args, **kwargs)

    def _keep_loop(self, rewritten: Rewritten) -> None:
        outline = Outline(self._function, rewritten)
        body = self.body = Driver(outline.body, self._options)
        body.cache.serve_loop(self.cache.name)
        body._state = []
        outline.take, outline.hand_to_host = body._iterate, body.cache.hand_to_host
        self.outline = outline

    def _iterate(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Take a step of a loop's body, for the loop's own code, which must get public errors."""
        try:
            return self._function(*args) if self._has_fallen_back else self.call(args, kwargs)
        except RefusalError as refusal:
            refusal.remedy += " What the function did before this part of it stands."
            raise refusal.public(self.cache.name) from refusal.__cause__
        except InputError as error:
            earlier = "stopped in a part that changed nothing; what it did before that stands"
            error.args = (str(error).replace("stopped, and changed nothing", earlier, 1),)
            raise

    def _is_batch(self, value: object) -> bool:
        """Whether to take a registered container, such as a TensorDict, apart.

        One that is passed on every call is state, which the step may change and read in other
        ways too. So those of the first call stay whole, and any that come later are batches.
        """
        is_new = self._state is not None and all(value is not x for x in self._state)
        if not (is_new and self._opens_containers and stacking.is_container(value)):
            return False
        if type(value) not in self._holds_tensors:
            self._holds_tensors[type(value)] = stacking.holds_its_tensors(value)
        return self._holds_tensors[type(value)]

    def _sets_up(self, refusal: RefusalError) -> bool:
        """Whether to take one step eagerly, since it builds a part of the model."""
        if not (refusal.is_set_up and refusal.allows_fallback and self._set_ups < MAX_SET_UPS):
            return False
        self._set_ups += 1
        self.cache.history.append(f"One step was taken eagerly, since it {refusal.what}.")
        return True

    def _falls_back(self, refusal: RefusalError) -> bool:
        if self._options.fallback and refusal.allows_fallback:
            self._has_fallen_back = True
            self.cache.history.append(f"It now runs eagerly: {refusal.public(self.cache.name)}")
            warn(f"Running eagerly from now on: {refusal.public(self.cache.name)}")
        elif self._options.fallback and refusal.lost_items:
            refusal.remedy += " It can't fall back, since recording it has used up some items."
        return self._has_fallen_back and refusal.allows_fallback

    def run(self, args: tuple[object, ...], kwargs: dict[str, object], steps: int | None) -> object:
        """Take a step for each index of the tensors' first axis, and stack the results."""
        parts: list[tree.Flat] = []
        done = 0
        for stretch in schedule.stretches(*stacking.divide(args, kwargs, steps)):
            for part, taken in self._parts(stretch, done):
                parts.append(part)
                done += taken
        return stacking.join(parts, done)

    def epoch(self, loader: Iterable[object], count: Callable[[int], object]) -> object:
        """Take a step for each batch, and tell `count` of them as they are taken."""
        parts: list[tree.Flat] = []
        done = 0
        in_memory = None if is_recording() else InMemoryEpoch.of(loader)
        for part, taken in self._stacked(in_memory) if in_memory else self._one_by_one(loader):
            parts.append(part)
            done += taken
            count(taken)
        if not parts:
            raise InputError("epoch() got no batches.")
        return stacking.join(parts, done)

    def _one_by_one(self, loader: Iterable[object]) -> Iterator[tuple[tree.Flat, int]]:
        for batch in loader:
            args = tuple(batch) if type(batch) in (tuple, list) else (batch,)  # type: ignore[arg-type]
            result = self._function(*args) if self.is_eager() else self.call(args, {})
            yield stacking.as_one_step(result), 1

    def _stacked(self, epoch: InMemoryEpoch) -> Iterator[tuple[tree.Flat, int]]:
        """Once a step may have changed the dataset, each batch is gathered just before its step."""
        done, may_change = 0, self.is_eager() or self._options.verify
        while stack := epoch.stack(done, may_change):
            stretch = Stretch(tree.of_call(stack, {})[0], len(stack[0]), Columns({}), ())
            for part, taken in self._parts(stretch, done, sources := epoch.sources()):
                yield part, taken
                done += taken
                latest = self.cache.latest
                is_opaque = self.is_eager() or self.outline is not None
                if is_opaque or latest is None or any(map(latest.changes, sources)):
                    may_change = True
                    break

    def _parts(
        self, stretch: Stretch, done: int, sources: Sequence[object] = ()
    ) -> Iterator[tuple[tree.Flat, int]]:
        """Yield stacked results, with their number of steps, until the stretch has been taken.

        It may need several variants. A first step, for one, makes gradients and optimiser state.
        """
        while True:
            try:
                part, taken = self._some_steps(stretch, done, sources)
            except HasLoop as found:
                self._keep_loop(found.rewritten)
                continue
            except RefusalError as refusal:
                if self._falls_back(refusal):
                    continue
                if done:
                    refusal.remedy += f" This showed at step {done}; the steps before it stand."
                raise
            yield part, taken
            if taken == stretch.steps:
                return
            stretch, done = stretch.after(taken), done + taken

    def _some_steps(
        self, stretch: Stretch, done: int, sources: Sequence[object]
    ) -> tuple[tree.Flat, int]:
        if function := self._function if self.is_eager() else self.outline:
            return _plain_step(function, stretch)
        if self._options.verify:
            return stacking.as_one_step(
                verified_step(self._executor, stretch.first(), stretch.containers)
            ), 1
        try:
            return self._executor.steps(stretch, done, sources)
        except RefusalError as refusal:
            if not self._sets_up(refusal):
                raise
        return _plain_step(self._function, stretch)


def _plain_step(function: Callable[..., object], stretch: Stretch) -> tuple[tree.Flat, int]:
    """Take a stretch's first step by calling a Python function."""
    args, kwargs = stretch.first().build()
    return stacking.as_one_step(function(*args, **kwargs)), 1
