"""The public object that `hotloop.fuse` returns."""

from __future__ import annotations

import copy
import functools
import os
import types
from collections.abc import Callable
from typing import Any

from hotloop import _settings
from hotloop._errors import InputTypeError
from hotloop._fuse import stacking, tree
from hotloop._fuse.cache import Options
from hotloop._fuse.debug.explain import explain
from hotloop._fuse.debug.profiling import profile
from hotloop._fuse.debug.verify import verified_step
from hotloop._fuse.executor import Executor
from hotloop._fuse.pipeline import is_recording
from hotloop._fuse.refusal import RefusalError
from hotloop._lock import ModelLock
from hotloop._profile import Profile, check_steps

_CACHE = "_hotloop_fused"


class _Methods(dict[Any, Any]):
    """An instance's fused methods. A copy of the instance starts without them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class Fused:
    """A training step that is recorded and compiled when it is first called. See `hotloop.fuse`."""

    __slots__ = ("__dict__", "__weakref__", "_bound", "_cache", "_executor", "_lock", "_options")
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], backend: str, verify: bool, threads: int | None
    ) -> None:
        if not callable(function):
            raise InputTypeError(f"fuse takes a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._options = Options(
            _settings.choice("backend", backend, ("auto", "native", "xla")),
            _settings.flag("verify", verify),
            _settings.check_threads(threads),
        )
        self._executor = Executor(function, self._options)
        self._cache = self._executor.cache
        self._lock = ModelLock()
        self._bound: dict[int, Fused] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step, with the function's own arguments, and return its result."""
        if is_recording() or _is_disabled():
            return self.__wrapped__(*args, **kwargs)
        with self._lock.held():
            try:
                spec, leaves = tree.of_call(args, kwargs)
                if self._options.verify:
                    return verified_step(self._executor, tree.Flat(spec, leaves))
                return self._executor.step(spec, leaves)
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def run(self, *args: Any, steps: int | None = None, **kwargs: Any) -> Any:
        """Take many steps in one call, which is the fastest way.

        Args:
            *args: The function's arguments. Each tensor, also in a container or a TensorDict, has
                a first axis with one entry per step. Anything else is the same for every step.
            steps: How many steps to take, for a function that has no tensor argument.
            **kwargs: Like `args`.

        Returns:
            The function's result, in which each tensor and number has a first axis of steps.

        Example:
            >>> losses = update.run(torch.randn(1000, 64, 32), torch.randn(1000, 64, 1))
            >>> losses.shape
            torch.Size([1000])
        """
        with self._lock.held():
            try:
                arguments, count = stacking.divide(args, kwargs, steps)
                if is_recording() or _is_disabled():
                    return stacking.step_by_step(self._eager_step, arguments, count)
                if self._options.verify:
                    step = functools.partial(verified_step, self._executor)
                    return stacking.step_by_step(step, arguments, count)
                return self._executor.run(arguments, count)
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def _eager_step(self, arguments: tree.Flat) -> object:
        args, kwargs = arguments.build()
        return self.__wrapped__(*args, **kwargs)

    def profile(self, *args: Any, steps: int = 200, **kwargs: Any) -> Profile:
        """Time each operation of the compiled step. The model is left as it was.

        Args:
            *args: The arguments of one step.
            steps: The most steps over which to average.
            **kwargs: Like `args`.

        Example:
            >>> print(update.profile(x, y))
        """
        with self._lock.held():
            try:
                arguments = tree.Flat(*tree.of_call(args, kwargs))
                return profile(self._cache, arguments, check_steps(steps))
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def explain(self) -> str:
        """Describe what was recorded, what is guarded, and why the step was recorded again.

        Example:
            >>> print(update.explain())
        """
        with self._lock.held():
            return explain(self._cache)

    @property
    def recordings(self) -> int:
        """How often the step has been recorded, not counting audits."""
        return self._cache.recordings

    @property
    def compilations(self) -> int:
        """How many different programs it has needed."""
        return len(self._cache.programs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or isinstance(self.__wrapped__, types.MethodType):
            return self
        method = types.MethodType(self.__wrapped__, instance)
        if is_recording():
            return method
        own = getattr(instance, "__dict__", None)
        if type(own) is not dict:
            cache, key = self._bound, id(instance)
        else:
            if type(own.get(_CACHE)) is not _Methods:
                own[_CACHE] = _Methods()
            cache, key = own[_CACHE], id(self)
        bound = cache.get(key)
        if bound is None or bound.__wrapped__ != method:  # a shallow copy shares the cache
            bound = cache[key] = Fused(method, *self._options)
        return bound

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        return Fused(copy.deepcopy(self.__wrapped__, memo), *self._options)

    def __reduce__(self) -> Any:
        function = self.__wrapped__
        name = getattr(function, "__qualname__", "")
        if getattr(function, "__globals__", {}).get(name) is self:
            return name
        return Fused, (function, *self._options)

    def __repr__(self) -> str:
        return f"<fused {self._cache.name}>"


def _is_disabled() -> bool:
    return os.environ.get("HOTLOOP_DISABLE", "0") not in ("0", "")
