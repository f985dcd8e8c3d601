"""The public object that `hotloop.fuse` returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hotloop import _settings
from hotloop._errors import InputError, InputTypeError, SetupError
from hotloop._fuse import tree
from hotloop._fuse.cache import Options, VariantCache
from hotloop._fuse.debug.explain import explain
from hotloop._fuse.debug.profiling import profile
from hotloop._fuse.driver import Driver
from hotloop._fuse.executor import MISSED
from hotloop._fuse.loops.search import HasLoop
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

    __slots__ = ("__dict__", "__weakref__", "_bound", "_driver", "_lock", "_options")
    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str,
        verify: bool,
        threads: int | None,
        fallback: bool = False,
        host: Iterable[Callable[..., object]] = (),
    ) -> None:
        if not callable(function):
            raise InputTypeError(f"fuse takes a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._options = Options(
            _settings.choice("backend", backend, ("auto", "native", "xla")),
            _settings.flag("verify", verify),
            _settings.check_threads(threads),
            _settings.flag("fallback", fallback),
            _functions(host),
        )
        self._driver = Driver(function, self._options)
        self._lock = ModelLock()
        self._bound: dict[int, Fused] = {}

    @property
    def _cache(self) -> VariantCache:
        return (self._driver.body or self._driver).cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step, with the function's own arguments, and return its result."""
        driver = self._driver
        if driver.is_eager():
            return self.__wrapped__(*args, **kwargs)
        with self._lock.held():
            if not kwargs and (result := driver.shortcut(args)) is not MISSED:
                return result
            try:
                return driver.call(args, kwargs)
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def run(self, *args: Any, steps: int | None = None, **kwargs: Any) -> Any:
        """Take many steps in one call, which is the fastest way.

        Args:
            *args: The function's arguments. Each tensor, also in a container or a TensorDict, has
                a first axis with one entry per step. `hotloop.each` gives each step a Python value.
                Anything else is the same for every step.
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
                return self._driver.run(args, kwargs, steps)
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def epoch(self, loader: Iterable[Any], progress: bool = False) -> Any:
        """Take a step for each batch of a `DataLoader`, or of any other iterable.

        Args:
            loader: Gives the batches. One that is a tuple or a list is spread over the function's
                arguments. A `DataLoader` over a `TensorDataset` takes many steps at a time.
            progress: Show a progress bar.

        Returns:
            The steps' results, stacked as by `run`.

        Example:
            >>> losses = update.epoch(DataLoader(TensorDataset(xs, ys), 64, shuffle=True))
        """
        if not isinstance(loader, Iterable):
            raise InputTypeError(
                f"epoch takes an iterable of batches, not {type(loader).__name__}."
            )
        with (
            self._lock.held(),
            _progress_bar(loader, _settings.flag("progress", progress)) as count,
        ):
            try:
                return self._driver.epoch(loader, count)
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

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
                if self._driver.outline is not None:
                    raise HasLoop(self._driver.outline.rewritten)
                arguments, _ = tree.of_call(args, kwargs)
                return profile(self._cache, arguments, check_steps(steps))
            except HasLoop as found:
                raise InputError(
                    f"{found.rewritten.summary} To profile that part, fuse it by itself."
                ) from None
            except RefusalError as refusal:
                raise refusal.public(self._cache.name) from refusal.__cause__

    def explain(self) -> str:
        """Describe what was recorded, what is guarded, and why the step was recorded again.

        Example:
            >>> print(update.explain())
        """
        with self._lock.held():
            if (outline := self._driver.outline) is None:
                return explain(self._cache)
            return f"{outline.rewritten.summary}\n{explain(self._cache)}"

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
        return Fused(*copy.deepcopy((self.__wrapped__, *self._options), memo))

    def __reduce__(self) -> Any:
        function = self.__wrapped__
        name = getattr(function, "__qualname__", "")
        if getattr(function, "__globals__", {}).get(name) is self:
            return name
        return Fused, (function, *self._options)

    def __repr__(self) -> str:
        return f"<fused {self._cache.name}>"


def _functions(host: object) -> tuple[Callable[..., object], ...]:
    if not isinstance(host, list | tuple | set) or not all(map(callable, host)):
        raise InputTypeError(f"host takes a list of functions, not {host!r:.80}.")
    return tuple(host)


@contextlib.contextmanager
def _progress_bar(loader: Iterable[object], is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts steps."""
    if not is_shown:
        yield lambda steps: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise SetupError("progress=True needs tqdm. Run pip install tqdm.") from None
    with tqdm(total=operator.length_hint(loader) or None, unit="step") as bar:
        yield bar.update
