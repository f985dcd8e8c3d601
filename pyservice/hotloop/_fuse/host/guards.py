"""Checks, on every call, that the Python state a recording read is unchanged."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable
from itertools import chain, islice, repeat, starmap
from types import ModuleType
from typing import Any, TypeAlias

import torch

from hotloop._fuse.host import codegen
from hotloop._fuse.host.dict_versions import is_versioned, version_reader
from hotloop._fuse.host.dict_words import EntryWatch
from hotloop._fuse.host.snapshots import (
    HOOKS,
    MISSING,
    AttributeSnapshot,
    Change,
    ContentSnapshot,
    DictSnapshot,
    SequenceSnapshot,
)
from hotloop._fuse.host.tensor_words import tensor_fields
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.host.words import Words, version_word
from hotloop._fuse.tree import same

Modes: TypeAlias = tuple[bool, bool, bool, bool, torch.dtype, list[object], int]
_MODE_NAMES = (
    *("the grad mode", "the inference mode", "CPU autocast", "CUDA autocast"),
    *("the default dtype", "the default device or a torch function mode", "a dispatch mode"),
)
_MOST_PATIENCE = 512
_FEWEST_WATCHED = 4
_LONGEST_UNROLLED = 32  # of the containers whose items get a line each
_OWN_ATTRIBUTES = (
    *("__dict__", "__class__", "__code__", "__defaults__", "__kwdefaults__", "cell_contents"),
)
# Something was deleted, or another thread resized a dict.
_VANISHED = (LookupError, AttributeError, ValueError, RuntimeError)
_describe = operator.attrgetter("shape", "dtype", "requires_grad")
_address, _grad = torch.Tensor.data_ptr, operator.attrgetter("grad")


def modes() -> Modes:
    """Return the settings of torch that change what a step does, in `_MODE_NAMES`' order."""
    depth = torch._C._len_torch_function_stack()
    stack = map(torch._C._get_function_stack_at, range(depth)) if depth else ()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
        [getattr(mode, "device", mode) for mode in stack],
        torch._C._len_torch_dispatch_stack(),
    )


def require_modes(code: codegen.Function, expected: Modes) -> None:
    """Add a test that `modes` gives `expected` to a function. The usual ones get a quicker test."""
    grad, inference, *autocast, dtype, stack, depth = expected
    test = f"{code(modes)}() == {code(expected)}"
    if any(autocast) or stack or depth:
        code.require(test)
        return
    code.require(
        f"{code(torch.is_grad_enabled)}() is {grad}",
        f"{code(torch.is_inference_mode_enabled)}() is {inference}",
        f"not {code(torch._C._is_any_autocast_enabled)}() or {test}",
        f"{code(torch.get_default_dtype)}() is {code(dtype)}",
        f"not {code(torch._C._len_torch_function_stack)}()",
        f"not {code(torch._C._len_torch_dispatch_stack)}()",
    )


def changed_mode(before: Modes, after: Modes) -> str:
    """Name the first setting in which two unequal results of `modes` differ."""
    return next(name for name, a, b in zip(_MODE_NAMES, before, after, strict=True) if a != b)


def layout_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Return torch.compile's C++ test that its arguments match `tensors` in all but values."""
    checker: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = checker(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check
    return check


class Guards:
    """Checks a walk's snapshots in two tiers.

    The quick check compares identities, in a few passes that run in C. Only when it fails is each
    snapshot asked for its changes, which forgives an equal number, or a new attribute that the
    step doesn't read. A dict is checked by its version, until that changes for such a harmless
    reason, and from then on by its contents.

    Once the quick check has passed often, generated code goes before it. That compares words of
    memory wherever it can. If it passes, no change matters, and `same_have_grads` is true.
    """

    generated: Callable[[], object]

    def __init__(self, walk: StateWalk) -> None:
        self.snapshots = [
            x for x in walk.snapshots if not (isinstance(x, ContentSnapshot) and x.generator)
        ]
        self._contents = [
            snapshot for snapshot in self.snapshots if isinstance(snapshot, ContentSnapshot)
        ]
        tensors = walk.tensors.values()
        placed = [x for x in tensors if x.owner.layout == torch.strided and "data" not in x.skipped]
        self._placed = [snapshot.owner for snapshot in placed]
        self._addresses = list(map(_address, self._placed))
        self._others = [snapshot.owner for snapshot in set(tensors) - set(placed)]
        self._described = list(map(_describe, self._others))
        # A tensor must take gradients at some time for a hook on it to matter.
        learners = [x for x in tensors if x.requires_grad or type(x.owner) is not torch.Tensor]
        self._unhooked = [
            (operator.attrgetter(name), [x.owner for x in learners if name in x.unhooked])
            for name in HOOKS
        ]
        tables = (x.owner for x in self.snapshots if isinstance(x, DictSnapshot))
        self._versioned = [x for x in tables if is_versioned(x) and x]
        self._version = version_reader()
        self._versions = list(map(self._version, self._versioned))
        self.leaves = [x for x in tensors if x.leaf]
        self._parameters = [x.owner for x in self.leaves]
        self._without_grad = [x.grad is None for x in self.leaves]
        self._patience, self._entries = codegen.HOT, EntryWatch()
        self._refresh()

    def _refresh(self) -> None:
        """Build the quick check from the state as it is now, which is known to be equivalent."""
        # The quick check fails until the last line, so Ctrl-C can't leave it half built.
        self._expected: list[object] | None = None
        self._checks, self.generated = 0, bool
        pairs = zip(self._versioned, self._versions, strict=True)
        quiet = {id(x): (x, was) for x, was in pairs if self._version(x) == was}
        versioned, versions = [x for x, _ in quiet.values()], [was for _, was in quiet.values()]
        self._versioned, self._versions = versioned, versions
        items: list[tuple[Any, Hashable]] = []
        self._equal: list[tuple[Any, Hashable, object]] = []  # that keep being set to equal values
        attributes, empty, sized, named, views = [], [], [], [], []
        for snapshot in self.snapshots:
            owner = snapshot.owner
            if isinstance(snapshot, AttributeSnapshot):
                attributes.append((owner, snapshot.name))
            elif id(owner) in quiet:
                continue
            elif isinstance(
                snapshot, DictSnapshot | SequenceSnapshot
            ) and not snapshot.base.__len__(owner):
                empty.append(owner)
            elif isinstance(snapshot, SequenceSnapshot):
                sized.append(owner)
                views.append(owner)
            elif isinstance(snapshot, DictSnapshot):
                keys = [key for key in snapshot.base.keys(owner) if snapshot.watches(key)]
                saved = snapshot.saved
                equal = {x for x in keys if saved.get(x, MISSING) is not dict.get(owner, x)}
                self._equal += [(owner, key, dict.get(owner, key)) for key in equal]
                keys = [key for key in keys if key not in equal]
                if isinstance(snapshot.holder, ModuleType | type) or _is_globals(snapshot):
                    # There may be thousands of names, so absent ones are listed instead.
                    items += [(owner, key) for key in (*keys, *(snapshot.always - owner.keys()))]
                    sized.append(owner)
                    continue
                if type(owner) is dict and all(type(key) is str for key in owner):
                    named.append(owner)  # equality is enough for these keys, and quicker
                else:
                    sized.append(owner)
                    views.append(snapshot.base.keys(owner))
                if len(keys) == dict.__len__(owner):
                    views.append(dict.values(owner))
                else:
                    items += [(owner, key) for key in keys]
        self._dicts, self._keys = [x for x, _ in items], [x for _, x in items]
        self._owners, self._names = [x for x, _ in attributes], [x for _, x in attributes]
        self._empty, self._sized, self._named, self._views = empty, sized, named, views
        self._sizes, self._spelling = list(map(len, sized)), list(map(list, named))
        self._layouts_hold = layout_check(self._placed)
        with contextlib.suppress(ValueError):  # an empty cell
            self._expected = list(self._read())

    def _generate(self, expected: list[object]) -> Callable[[], object]:
        """Write a check that the state is as now. It holds good if `_unchanged` is true next."""
        code, words, values = codegen.Function(), Words(), iter(expected)
        tests = []  # for what no word tells
        if not all(map(words.add_version, self._versioned)):
            read = f"{code(self._version)}, {code(self._versioned)}"
            tests.append(f"[*map({read})] == {code(self._versions)}")
        tests += [f"not {code(x)}" for x in self._empty if not words.add_length(x)]
        sized = zip(self._sized, self._sizes, strict=True)
        tests += [f"len({code(x)}) == {size}" for x, size in sized if not words.add_length(x)]
        named = zip(self._named, self._spelling, strict=True)
        contents = [(x, f"[*{code(x)}] == {code(keys)}") for x, keys in named]
        for owner, key, value in zip(self._dicts, self._keys, values, strict=False):
            contents.append((owner, _item(code, owner, key, value)))
        for owner, name, value in zip(self._owners, self._names, values, strict=False):
            if not words.add_attribute(owner, name, value):
                tests.append(_attribute(code, owner, name, value))
        views, rest = [], list[object]()
        code.enter("try:")
        for number, view in enumerate(self._views):
            items = list(islice(values, len(view)))
            if len(items) <= _LONGEST_UNROLLED:
                names = [f"item{number}_{i}" for i in range(len(items))]
                code.add(f"[{', '.join(names)}] = {code(view)}")
                tests += [f"{x} is {code(item)}" for x, item in zip(names, items, strict=True)]
            else:
                views.append(view)
                rest += items
        if views:
            joined = f"{code(chain.from_iterable)}({code(views)})"
            tests.append(f"all(map({code(operator.is_)}, {joined}, {code(rest)}))")
        for owner, key, value in self._equal:
            now = f"{code(dict.get)}({code(owner)}, {code(key)}, {code(MISSING)})"
            tests.append(f"{code(same)}({now}, {code(value)})")
        tests += self._tensor_tests(code, words)
        tests += [f"{code(x.equal)}({code(x.read)}(), {code(x)}.saved)" for x in self._contents]
        words.require(code)
        code.require(*tests)
        if watched := self._entries.watch(self._by_name([owner for owner, _ in contents])):
            code.require(f"{code(self._entries.is_same)}()")
        _require_once_written(code, [x for x in contents if id(x[0]) not in watched])
        code.leave()
        code.add(f"except {code(_VANISHED)}: return None", "return True")
        return code.finish()

    def _by_name(self, owners: list[Any]) -> list[dict[Any, Any]]:
        """Those of the dicts whose order no step reads, if they are enough to pay for a gather."""
        tables = (x for x in self.snapshots if isinstance(x, DictSnapshot))
        ordered = {id(x.owner) for x in tables if x.names is None}
        found = {id(x): x for x in owners if id(x) not in ordered}
        return list(found.values()) if len(found) >= _FEWEST_WATCHED else []

    def _tensor_tests(self, code: codegen.Function, words: Words) -> list[str]:
        """Add the tensors to `words`, and return tests for those that can't be."""
        fields, tests = tensor_fields(), []
        watched = {id(x) for x in self._placed if fields and fields.add(words, x)}
        for tensor, is_without in zip(self._parameters, self._without_grad, strict=True):
            if is_without and fields and id(tensor) in watched:
                fields.add_lack_of_grad(words, tensor)
            else:
                tests.append(f"{code(tensor)}.grad {'is' if is_without else 'is not'} None")
        if rest := [x for x in self._placed if id(x) not in watched]:
            tests.append(f"{code(layout_check(rest))}(*{code(rest)})")
            addresses = list(map(_address, rest))
            tests.append(f"[*map({code(_address)}, {code(rest)})] == {code(addresses)}")
        if self._others:
            described = f"[*map({code(_describe)}, {code(self._others)})]"
            tests.append(f"{described} == {code(self._described)}")
        for read, tensors in self._unhooked:
            if rest := [x for x in tensors if id(x) not in watched]:
                tests.append(f"not any(map({code(read)}, {code(rest)}))")
        return tests

    def _read(self) -> chain[object]:
        return chain(
            map(dict.get, self._dicts, self._keys, repeat(MISSING)),
            map(getattr, self._owners, self._names, repeat(MISSING)),
            chain.from_iterable(self._views),
        )

    def _unchanged(self) -> bool:
        try:
            return (
                self._expected is not None
                and list(map(self._version, self._versioned)) == self._versions
                and list(map(len, self._sized)) == self._sizes
                and list(map(list, self._named)) == self._spelling
                and all(map(operator.is_, self._read(), self._expected))
                and not any(self._empty)
                and all([same(dict.get(x, key, MISSING), value) for x, key, value in self._equal])  # noqa: C419
                and self._layouts_hold(*self._placed)
                and list(map(_address, self._placed)) == self._addresses
                and list(map(_describe, self._others)) == self._described
                and not any(chain.from_iterable(starmap(map, self._unhooked)))
                and not any(chain.from_iterable(map(ContentSnapshot.changes, self._contents)))
            )
        except _VANISHED:
            return False

    def same_have_grads(self) -> bool:
        """Whether the `leaves` that have a gradient are those that had one."""
        return [
            *map(operator.is_, map(_grad, self._parameters), repeat(None))
        ] == self._without_grad

    def hold(self) -> bool:
        """The quick check. If it fails, `broken` may yet find that no change matters."""
        if not self._unchanged():
            return False
        self._entries.give_up_changed()
        self._checks += 1
        if self._checks >= self._patience and self._expected is not None:
            # Generating takes as long as many checks, and a harmless change may soon undo it.
            self._checks, self._patience = 0, min(2 * self._patience, _MOST_PATIENCE)
            with contextlib.suppress(*_VANISHED):
                generated = self._generate(self._expected)
                if self._unchanged() and generated():  # another thread may have changed something
                    self.generated = generated
        return True

    def broken(self) -> list[Change]:
        """Return what has changed since the recording."""
        if self.generated() or self.hold():
            return []
        changes = [change for snapshot in self.snapshots for change in snapshot.changes()]
        if not changes:
            self._refresh()
        return changes


def _require_once_written(code: codegen.Function, tests: list[tuple[Any, str]]) -> None:
    """Add tests of dicts' contents. A dict skips them if nothing has written to it since."""
    groups: dict[int, tuple[Any, list[str]]] = {}
    for owner, test in tests:
        groups.setdefault(id(owner), (owner, []))[1].append(test)
    for owner, own in groups.values():
        if len(own) < 3 or (version := version_word(owner)) is None:
            code.require(*own)
            continue
        passed = f"{code([None])}[0]"
        code.enter(f"if (version := {code(version)}[0]) != {passed}:")
        code.require(*own)
        code.add(f"{passed} = version")
        code.leave()


def _item(code: codegen.Function, owner: object, key: Hashable, value: object) -> str:
    """Return the quickest test that a dict has `value` under `key`."""
    if type(owner) is not dict:
        return f"{code(dict.get)}({code(owner)}, {code(key)}, {code(MISSING)}) is {code(value)}"
    if value is MISSING:
        return f"{code(key)} not in {code(owner)}"
    return f"{code(owner)}[{code(key)}] is {code(value)}"


def _attribute(code: codegen.Function, owner: object, name: str, value: object) -> str:
    """Return the quickest test that an attribute is `value`."""
    if name in _OWN_ATTRIBUTES and value is not MISSING:
        return f"{code(owner)}.{name} is {code(value)}"
    return f"getattr({code(owner)}, {code(name)}, {code(MISSING)}) is {code(value)}"


def _is_globals(table: DictSnapshot) -> bool:
    return table.holder is table.owner and table.names is not None
