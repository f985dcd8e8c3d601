"""Follows the Python that a step runs, through the interpreter's profiling hook.

As each piece of code starts, the walk is told the names that it can read. Builtins such as
`getattr`, which take a name as data, are patched meanwhile so that the walk hears of those too.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import os
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, NoReturn

import torch

from hotloop._fuse.host import bytecode
from hotloop._fuse.host.conversions import REDUCTIONS
from hotloop._fuse.host.native_calls import ITERATOR, require_repeatable
from hotloop._fuse.host.native_state import CACHE
from hotloop._fuse.host.snapshots import Change, ContentSnapshot, NewKeys
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import EffectError, RefusalError
from hotloop._fuse.source import (
    Origin,
    Place,
    here,
    is_library,
    origin,
    package_of,
    stack,
    step_frames,
    users_frames,
)

_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_ORIGINALS = {name: getattr(builtins, name) for name in (*_BY_NAME, "vars", "dir", "next")}


@dataclasses.dataclass(frozen=True)
class HostTrace:
    """What one recording found out about the step's Python."""

    walk: StateWalk
    changes: tuple[Change, ...]
    user_codes: frozenset[CodeType]
    # Whether it imported a module, whose state the walk then hasn't seen from the start.
    imported: bool
    # The globals of the code that names a builtin which can't take every proxy, by their id and
    # that name.
    builtin_callers: Mapping[tuple[int, str], dict[str, Any]]
    identity_test: Place | None  # a line whose `is` may tell a bool from its proxy
    last_read: Mapping[Hashable, int]  # see `Script`
    new_keys: NewKeys

    @property
    def lost_items(self) -> bool:
        """Whether it advanced an iterator, which is the one change that can't be undone."""
        contents = (x.snapshot for x in self.changes if isinstance(x.snapshot, ContentSnapshot))
        return any(x.write is None and type(x.owner) is not CACHE for x in contents)


class PythonTracer:
    """Follows only the thread that enters `tracing`.

    `poll` is called wherever the user's code could get a `KeyboardInterrupt` without `fuse`.
    """

    def __init__(self, walk: StateWalk, poll: Callable[[], None]) -> None:
        self.walk, self._poll = walk, poll
        # The code that has been running during the step's tensor work, and its packages.
        self.working: set[CodeType] = set()
        self.packages: set[str] = set()
        self.model_uses = 0
        # The user's frames that were running at every backward pass, the outermost first.
        self.training: list[FrameType] | None = None
        self.refusal: RefusalError | None = None  # the first is kept, since the step may catch it
        self._user_codes: set[CodeType] = set()
        self._imported = False
        self._builtin_callers: dict[tuple[int, str], dict[str, Any]] = {}
        self.observer: Callable[[FrameType, str], None] | None = None  # of each call and return
        self.native: tuple[FrameType, object] | None = None  # the C function that is running
        self.last_read: dict[Hashable, int] = {}
        self.host_call = -1  # the index of the latest
        self._identity_test: Place | None = None
        self._seen: set[tuple[CodeType, int]] = set()
        self._thread: int | None = None
        self._muted: FrameType | None = None  # nothing is followed until this frame returns
        self._patches = {name: self._patch_lookup(_ORIGINALS[name]) for name in _BY_NAME}
        self._patches |= {name: self._patch_listing(_ORIGINALS[name]) for name in ("vars", "dir")}
        self._patches["next"] = self._next

    def finish(self, changes: tuple[Change, ...], new_keys: NewKeys) -> HostTrace:
        return HostTrace(
            self.walk,
            changes,
            frozenset(self._user_codes),
            self._imported,
            self._builtin_callers,
            self._identity_test,
            self.last_read,
            new_keys,
        )

    def note_host_call(self, index: int, frames: list[FrameType]) -> None:
        self.host_call = index
        for frame in frames:
            self.last_read |= dict.fromkeys(bytecode.names_ahead(frame), index)

    def note_work(self, on_model: bool = True) -> None:
        """Note that the functions that are now running work on the model, or on its results."""
        self.model_uses += on_model
        for frame in step_frames(sys._getframe(1)):
            if frame.f_code not in self.working:
                self.working.add(frame.f_code)
                self.packages.add(package_of(frame))

    def note_backward(self) -> None:
        self.model_uses += 1
        frames = users_frames(step_frames(sys._getframe(1)))
        codes = {x.f_code for x in frames}
        self.training = [x for x in self.training or frames if x.f_code in codes]

    def refuse(self, error: RefusalError) -> NoReturn:
        self.refusal = self.refusal or error
        error.is_set_up |= any(map(_builds_module, step_frames(sys._getframe(1))))
        raise error

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        try:
            vars(builtins).update(self._patches)
            self.resume()
            yield
        finally:
            self.pause()
            builtins.__dict__.update(_ORIGINALS)
            if hasattr(previous, "enable"):  # cProfile's is no Python function
                previous.enable()
            else:
                sys.setprofile(previous)

    def pause(self) -> bool:
        """Stop following the thread, and return whether it was being followed."""
        sys.setprofile(None)
        was, self._thread = self._thread is not None, None
        return was

    def resume(self) -> None:
        self._thread = threading.get_ident()
        sys.setprofile(self._event)

    def _untraced(self, function: Callable[..., None], *arguments: object) -> None:
        """Do the tracer's own work, which itself uses the builtins that are patched."""
        thread, self._thread = self._thread, None
        try:
            function(*arguments)
        except RefusalError as error:
            self.refuse(error)
        finally:
            self._thread = thread

    def is_active(self) -> bool:
        return self._thread == threading.get_ident() and self._muted is None

    def _patch_lookup(self, function: Callable[..., object]) -> Callable[..., object]:
        def patched(value: object, name: str, /, *rest: object) -> object:
            if self.is_active() and name not in self.walk.escaping:
                source = origin(sys._getframe(1).f_code.co_filename)
                if source == "torch":
                    self._untraced(self.walk.learn, [name], True)
                elif source != "own":
                    self._untraced(self.walk.learn_escaping, [name])
            if name == "__dict__" and self.is_active():
                self._untraced(self.walk.open, value)
            return function(value, name, *rest)

        return patched

    def _patch_listing(self, function: Callable[..., object]) -> Callable[..., object]:
        def patched(*values: object) -> object:
            if not values:
                variables = sys._getframe(1).f_locals
                return variables if function is _ORIGINALS["vars"] else sorted(variables)
            if self.is_active():
                self._untraced(self.walk.open, values[0])
            return function(*values)

        return patched

    def _next(self, iterator: object, /, *default: object) -> object:
        if id(iterator) in self.walk.seen and self.is_active():
            path = self.walk.seen[id(iterator)][1]
            self.refuse(
                EffectError(f"takes an item from the iterator `{path}`", ITERATOR, iterator)
            )
        return _ORIGINALS["next"](iterator, *default)

    def _event(self, frame: FrameType, event: str, argument: object) -> None:
        if self._muted is not None:
            if frame is self._muted and event == "return":
                self._muted = None
                if frame.f_code.co_name == "import_module" and isinstance(argument, ModuleType):
                    self._untraced(self.walk.add, argument, argument.__name__)
                builtins.__dict__.update(self._patches)
        elif self._thread is not None and (source := origin(frame.f_code.co_filename)) != "own":
            if source == "user" and event in ("call", "c_return"):
                self._poll()
            if self.observer is not None and event in ("call", "return"):
                self._untraced(self.observer, frame, event)
            if event == "call":
                self._untraced(self._enter, frame, source)
            elif event == "c_call":
                self.native = frame, argument
                self._untraced(self._enter_native, frame, source, argument)
            elif event != "return":
                self.native = None

    def _enter(self, frame: FrameType, source: Origin) -> None:
        code, walk = frame.f_code, self.walk
        if source == "library" and self._enter_library(frame):
            return
        walk.enter(frame)
        if frame in walk.generators:
            what = f"takes an item from the generator `{walk.generators[frame]}`"
            refusal = RefusalError(what, ITERATOR, here(frame.f_back))
            refusal.lost_items = True  # raising here ends the generator
            raise refusal
        if self.host_call >= 0:
            keys = bytecode.reads(code).strings if source == "user" else ()
            names = (*code.co_names, *code.co_freevars, *keys)
            self.last_read |= dict.fromkeys(names, self.host_call)
        if source == "torch" and code.co_name == "train":  # it sets flags that the program reads
            self.note_work()
        if source != "torch":
            for name in bytecode.reads(code).opened:
                walk.open(frame.f_locals.get(name))
        if (code, id(frame.f_globals)) in self._seen:
            return
        self._seen.add((code, id(frame.f_globals)))
        if source == "torch":
            # Module.__getattr__, for one, looks in __dict__ by constant strings.
            strings = (x for x in code.co_consts if type(x) is str and x.isidentifier())
            walk.learn([*code.co_names, *strings], by_torch=True)
            return
        reads = bytecode.reads(code)
        walk.learn(reads.attributes | {code.co_name})
        walk.learn_dotted(reads.dotted | (reads.attributes & {"random", "environ"}))
        walk.learn_uses(reads.escaping, reads.strings, reads.compares_or_prints)
        # The methods that a dataclass is given have no file, so their module tells whose they are.
        generated = code.co_filename == "<string>" and is_library(frame.f_globals.get("__name__"))
        if source == "user" and not generated:
            self._enter_user(frame, reads)

    def _enter_library(self, frame: FrameType) -> bool:
        """Return whether the frame, with all that it calls, is left untraced."""
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        # What the first two do happens only once in eager code too. And torch's own environment
        # variables are not the step's state, though a CUDA build's optimisers read one each step.
        if (
            "importlib" in module
            or module in ("warnings", "_py_warnings")
            or (module == "os" and _is_for_torch(frame))
        ):
            self._imported |= name == "_find_and_load"
            self._muted = frame
            builtins.__dict__.update(_ORIGINALS)
            return True
        if module == "logging" and name == "_log":
            raise EffectError("logs a message", "Log it in a function that hotloop.host marks.")
        if module == "os" and id(os.environ) not in self.walk.seen:
            self.walk.add(os.environ, "os.environ")
        return False

    def _enter_user(self, frame: FrameType, reads: bytecode.Reads) -> None:
        code, walk = frame.f_code, self.walk
        self._user_codes.add(code)
        walk.codes.update(x for x in code.co_consts if isinstance(x, CodeType))
        walk.learn_globals(frame.f_globals, reads.globals)
        for name in reads.globals.intersection(("type", "len", "iter", *REDUCTIONS)):
            self._builtin_callers[id(frame.f_globals), name] = frame.f_globals
        if reads.identity_test is not None:
            self._identity_test = Place(code.co_filename, reads.identity_test)
        if reads.reads_unnamed_attributes:
            walk.open_all()
        for name in reads.imports:
            for full in _candidates(name, frame.f_globals.get("__package__") or ""):
                if full in sys.modules:
                    walk.add(sys.modules[full], full)
        if code not in walk.codes and set(code.co_freevars) - {"__class__"}:
            raise RefusalError(
                f"calls {code.co_name}(), whose closure can't be watched for changes",
                "Register hooks with Tensor.register_hook or on a module.",
            )

    def _enter_native(
        self, frame: FrameType, source: Origin, function: BuiltinFunctionType
    ) -> None:
        name, owner = function.__name__, function.__self__
        # A generator that has a snapshot can be put back, and its change shows who draws from it.
        if not (isinstance(owner, random.Random) and id(owner) in self.walk.seen):
            require_repeatable(frame, source, function)
        if source != "torch" and name in ("__reduce_ex__", "__reduce__", "__getstate__"):
            self.walk.open(owner)
        elif name in ("format", "format_map") and isinstance(owner, str):
            self.walk.learn_uses((), [owner], source != "torch")  # it may be built at run time


def is_patch(change: Change) -> bool:
    """Whether it is just the end of a builtin's patch, which a walk through `builtins` has seen."""
    return change.snapshot.owner is builtins.__dict__ and change.key in _ORIGINALS


def _candidates(name: str, package: str) -> list[str]:
    """The modules that `import name` may mean in `package`. Its level isn't known, so all count."""
    parents = [package.rsplit(".", up)[0] for up in range(package.count(".") + 1)]
    return [name, name.partition(".")[0], *(f"{x}.{name}".strip(".") for x in parents)]


def _builds_module(frame: FrameType) -> bool:
    is_constructor = frame.f_code.co_name == "__init__"
    return is_constructor and issubclass(type(frame.f_locals.get("self")), torch.nn.Module)


def _is_for_torch(frame: FrameType) -> bool:
    """Whether torch called this library's frame, directly or through others of a library."""
    sources = (origin(x.f_code.co_filename) for x in stack(frame))
    return next((x for x in sources if x != "library"), None) == "torch"
