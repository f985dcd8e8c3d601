"""Finds a step's host calls from what a recording could not repeat.

A host call should be the widest call that holds the effect and none of the step's tensor work.
Where there is none, because the effect stands in the working code itself, the object that it acts
on becomes the host's own: a log, a generator, an array. Either way the step is then recorded again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from types import CodeType, FrameType, FunctionType

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.change_watch import ChangingCall, can_be_host_call
from hotloop._fuse.capture.hints import HostHints, by_identity
from hotloop._fuse.host.snapshots import (
    WHOLE,
    AttributeSnapshot,
    Change,
    ContentSnapshot,
    DictSnapshot,
    Identity,
    Location,
    TensorSnapshot,
)
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import EffectError, PackageError, RefusalError
from hotloop._fuse.source import function_of, is_installed, origin, package_of

_SUSPENDS = 0x20 | 0x80 | 0x200  # the flags of a generator's or a coroutine's code
_MODELS = (torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter)
_SMALL_ARRAY_BYTES = 1024
_USED_ARRAY_BYTES = 4 << 20  # the most that is worth comparing, for an array that the step uses
_MUTABLE = (dict, list, set, deque, np.ndarray)
_WORK = frozenset({"backward", "zero_grad"})


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What one attempt has shown."""

    walk: StateWalk
    # The code that has been running during tensor work, or during a host call that has been made,
    # and the top-level packages that it belongs to.
    working: Set[CodeType]
    packages: Set[str]
    # The user's calls, the outermost first, within which every backward pass ran. If the attempt
    # ended before any did, those within which it ended.
    callers: Sequence[FrameType]


def marked_functions(marked: Iterable[object]) -> HostHints:
    """Return the hints for `fuse`'s `host=`. A function written in C is found by its effects."""
    functions = {}
    for each in marked:
        while isinstance(each, functools.partial):
            each = each.func
        for found in (each, getattr(each, "__func__", None), type(each).__call__):
            if type(found) is FunctionType and origin(found.__code__.co_filename) != "own":
                functions[id(found)] = found
    return HostHints(functions)


def for_effect(error: RefusalError, hints: HostHints, seen: Evidence) -> HostHints | None:
    """Return wider hints for an effect that stopped the step, if there are any."""
    if not isinstance(error, EffectError) or error.lost_items or error.is_set_up:
        return None
    frames = [x for x in error.frames if can_be_host_call(x)][:-1]  # the last is the step itself
    free = list(itertools.takewhile(lambda x: x.f_code not in seen.working, frames))
    foreign = list(itertools.takewhile(lambda x: _is_foreign(x, seen), free))
    is_function = isinstance(error.culprit, types.BuiltinFunctionType)
    own = [x for x in free[len(foreign) :] if not _may_work(x)]
    for frame in reversed(foreign):
        if _WORK.isdisjoint(frame.f_code.co_names) and (found := _with_function(hints, frame)):
            return found
    if isinstance(error, PackageError):
        return None
    inline = with_objects(hints, seen.walk, [] if error.culprit is None else [error.culprit])
    wider = next(filter(None, (_with_function(hints, x) for x in own)), None)
    return (inline or wider) if is_function else (wider or inline)


def for_changes(
    faults: Sequence[Change], calls: Sequence[ChangingCall], hints: HostHints, seen: Evidence
) -> HostHints | None:
    """Return wider hints for changes that a program can't repeat, given who made them."""
    wanted, wider = {x.location.identity: x for x in faults}, hints
    hosted: set[ChangingCall] = set()
    inline = [] if calls else list(faults)
    for call in calls:  # a caller comes before its callees
        code, changed = call.frame.f_code, call.changed
        is_free = (
            call.parent is not None
            and (code not in seen.working or (call.is_sink and not _keeps_history(call)))
            and not (call.was_stopped and _may_work(call.frame))
        )
        if call.parent in hosted:
            hosted.add(call)
        elif is_free and wanted.keys() & changed and _can_divert(hints, call.frame):
            wider = _with_function(wider, call.frame) or wider
            wider = for_surprise(code, list(changed.values()), wider, seen.walk)
            hosted.add(call)
        else:
            inline += [wanted[x] for x in wanted.keys() & call.own]
    owners = [x.snapshot.owner for x in inline if is_container(x)]
    owners += [x.old for x in inline if type(x.old) is np.ndarray]  # such as a running mean
    wider = with_objects(wider, seen.walk, owners) or wider
    return None if wider is hints else wider


def _keeps_history(call: ChangingCall) -> bool:
    """Whether it stores a tensor that a gradient may pass through, which a host call can't."""
    leaves = tree.flat([x.new for x in call.changed.values()], lambda x: True).leaves
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in leaves)


def for_surprise(
    key: Hashable, changes: Sequence[Change], hints: HostHints, walk: StateWalk
) -> HostHints:
    """Return the hints under which the calls listed under `key` are expected to make `changes`."""
    places = (x for x in changes if x.key is not WHOLE)
    found = by_identity(x.location for x in places if not isinstance(x.snapshot, TensorSnapshot))
    known = {**hints.changes.get(key, {}), **found}
    hints = dataclasses.replace(hints, changes={**hints.changes, key: known})
    wholes = (x.snapshot for x in changes if x.key is WHOLE)
    owners = [x.owner for x in wholes if not getattr(x, "generator", False)]
    return with_objects(hints, walk, owners) or hints


def without_shared(hints: HostHints, walk: StateWalk) -> HostHints | None:
    """A step that reaches a host's object past its proxy would miss the host's changes to it.

    So its other locations get proxies too, and if that isn't enough, it is guarded after all.
    """
    values = {key: x.get() for key, x in hints.objects.items()}
    reached = {
        key: x for key, x in values.items() if isinstance(x, _MUTABLE) and id(x) in walk.seen
    }
    if not reached:
        return None
    objects = {key: x for key, x in hints.objects.items() if key not in reached}
    guarded = dataclasses.replace(hints, objects=objects, shared=hints.shared.union(reached))
    return with_objects(hints, walk, [*reached.values()]) or guarded


def with_large_arrays(hints: HostHints, walk: StateWalk) -> HostHints | None:
    """Leave large arrays to the host, which saves comparing them on each call.

    Most are a buffer's, and are reached only since a batch has attributes of the same names.
    """
    owners = (x.owner for x in walk.snapshots if isinstance(x, ContentSnapshot))
    large = [x for x in owners if isinstance(x, np.ndarray) and x.nbytes > _SMALL_ARRAY_BYTES]
    used = {id(x.get()) for x in hints.compared.values()}
    wider = with_objects(hints, walk, [x for x in large if id(x) not in used])
    if wider is None:
        return None
    new = (key for key in wider.objects if key not in hints.objects)
    spared = (x for x in new if getattr(wider.objects[x].get(), "nbytes", 0) <= _USED_ARRAY_BYTES)
    return dataclasses.replace(wider, spared=hints.spared.union(spared))


def with_compared(hints: HostHints, used: Set[Identity]) -> HostHints:
    """Guard arrays that the step does use: each use would be a host call, which may be too late."""
    return dataclasses.replace(
        hints,
        objects={key: x for key, x in hints.objects.items() if key not in used},
        spared=hints.spared - used,
        compared={**hints.compared, **{key: hints.objects[key] for key in used}},
    )


def is_container(change: Change) -> bool:
    snapshot = change.snapshot
    return change.key is WHOLE or (isinstance(snapshot, DictSnapshot) and snapshot.holder is None)


def _is_foreign(frame: FrameType, seen: Evidence) -> bool:
    file = frame.f_code.co_filename
    return origin(file) != "user" or (is_installed(file) and package_of(frame) not in seen.packages)


def _may_work(frame: FrameType) -> bool:
    """Guess whether a call that hasn't returned would go on to tensor work: it names a model."""
    names, values = frame.f_code.co_names, list(frame.f_locals.values())
    if not _WORK.isdisjoint(names) or any(isinstance(x, torch.Tensor) for x in values):
        return True
    scopes = [frame.f_globals, *(vars(x) for x in values if _has_attributes(x))]
    named = (scope.get(name) for scope in scopes for name in names)
    return any(issubclass(type(x), _MODELS) for x in (*values, *named))


def _has_attributes(value: object) -> bool:
    return bool(type(value).__dictoffset__) and not issubclass(type(value), type)


def _can_divert(hints: HostHints, frame: FrameType) -> bool:
    function, code = function_of(frame), frame.f_code
    if function is None or code.co_flags & _SUSPENDS or code.co_name in ("__init__", "__new__"):
        return False
    # If its twin has been diverted and it still ran, the step makes the function anew each time.
    return not any(_is_twin(x, function) for x in hints.functions.values())


def _with_function(hints: HostHints, frame: FrameType) -> HostHints | None:
    if not _can_divert(hints, frame) or (function := function_of(frame)) is None:
        return None
    functions = {**hints.functions, id(function): function}
    return dataclasses.replace(hints, functions=functions, found=hints.found | {id(function)})


def _is_twin(a: FunctionType, b: FunctionType) -> bool:
    return a.__code__ is b.__code__ and a.__qualname__ == b.__qualname__


def with_objects(hints: HostHints, walk: StateWalk, culprits: list[object]) -> HostHints | None:
    """Return hints that leave these objects to the host, or `None` if that adds nothing."""
    owned = {id(x) for x in culprits if not _holds_model(x)}
    for each in culprits:  # a file's `write` stands for the file
        owner = (
            getattr(each, "__self__", None) if isinstance(each, types.BuiltinMethodType) else None
        )
        if owner is not None and not isinstance(owner, types.ModuleType):
            owned.add(id(owner))
    contents = [x for x in walk.snapshots if isinstance(x, ContentSnapshot)]
    if id(np.ndarray) in owned:  # a real generator can't take an array's proxy as its weights
        kinds = (np.random.Generator, np.random.RandomState)
        owned |= {id(x.owner) for x in contents if isinstance(x.owner, kinds)}
    if id(np.ndarray) in owned or any(x.generator and id(x.owner) in owned for x in contents):
        # A real array can neither be indexed by a proxy for a draw, nor store one.
        owned |= {id(x.owner) for x in contents if isinstance(x.owner, np.ndarray)}
    owned.discard(id(np.ndarray))
    found = by_identity(x for x, value in _places(walk) if _ids(value) & owned)
    found = {key: x for key, x in found.items() if key not in hints.shared}
    if found.keys() <= hints.objects.keys():
        return None
    return dataclasses.replace(hints, objects={**hints.objects, **found})


def _ids(value: object) -> set[int]:
    """Return the id of a value, and of the object whose method it is."""
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    if is_method or type(value).__name__ == "cython_function_or_method":
        return {id(value), id(getattr(value, "__self__", value))}
    return {id(value)}


def _holds_model(value: object) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(issubclass(type(x), _MODELS) for x in itertools.islice(items, 100))


def _places(walk: StateWalk) -> Iterator[tuple[Location, object]]:
    """Yield each variable, attribute and item in which a proxy could stand, with its value."""
    for snapshot in walk.snapshots:
        if isinstance(snapshot, AttributeSnapshot) and not snapshot.name.startswith("__"):
            yield Location(snapshot, snapshot.name), snapshot.saved
        elif isinstance(snapshot, DictSnapshot) and ".param_groups[" not in snapshot.path:
            is_torchs = issubclass(type(snapshot.holder), _MODELS)
            for key, value in snapshot.saved.items():
                is_internal = is_torchs and str(key).startswith(("_", "state", "param_groups"))
                if snapshot.watches(key) and not is_internal:
                    yield Location(snapshot, key), value
