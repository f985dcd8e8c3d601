"""Visits each kind of Python object: takes its snapshot, and queues the objects that it holds."""

from __future__ import annotations

import contextvars
import functools
import gc
import operator
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sized
from typing import Any

import torch

from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host import native_state
from hotloop._fuse.host.bytecode import COMPARING
from hotloop._fuse.host.installed import (
    attributes_of,
    function_key,
    is_installed_class,
    is_own_module,
)
from hotloop._fuse.host.snapshots import (
    HOOKS,
    AttributeSnapshot,
    ContentSnapshot,
    DictSnapshot,
    Identity,
    SequenceSnapshot,
    Snapshot,
    TensorSnapshot,
)
from hotloop._fuse.host.unnamed_reads import UnnamedReads
from hotloop._fuse.refusal import EffectError, RefusalError
from hotloop._fuse.source import is_library, origin
from hotloop._fuse.tree import ATOMS, Proxy

MAX_ITEMS = 200_000
_OWN = ("hotloop._fuse", "hotloop._julia_loss")
_HOLDERS = ("Fused", "Variables")  # those of `fuse`'s own classes that hold the user's state
_HEAP, _IMMUTABLE = 1 << 9, 1 << 8
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
# C functions that read attributes by a name that is data, or all of them.
_LOOKUPS = ("getattr", "hasattr", "vars", "dir", "__getattribute__")


def _is_python_class(kind: type) -> bool:
    native = type(kind).__name__.startswith(("pybind11", "nb_type"))
    return kind.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP and not native


class Visitor:
    """The traversal behind `StateWalk`, which tells it where to start and which names are known."""

    def __init__(self, skipped: Collection[Identity], hosted: Collection[int]) -> None:
        self._hosted = hosted
        self._largest: Sized = ()
        self.snapshots: list[Snapshot] = []
        self.tensors: dict[int, TensorSnapshot] = {}
        self.seen: dict[int, tuple[object, str]] = {}  # each object by its id, with its path
        self.codes: set[types.CodeType] = set()  # of the functions whose closures it has found
        self.generators: dict[types.FrameType, str] = {}
        self.names: set[str] = set()  # those in code that is not torch's
        self.all_names: set[str] = set()  # with torch's, whose code reads only torch's objects
        # Installed packages are large and lead to each other, so fewer names count in them.
        self._dotted: set[str] = set()
        self._unnamed = UnnamedReads(self._learn, self._open)
        self.escaping = self._unnamed.escaping
        self._skipped: dict[int, set[Hashable]] = defaultdict(set)
        for owner, key in skipped:
            self._skipped[owner].add(key)
        self._tables: dict[int, DictSnapshot] = {}
        self._waiting: dict[tuple[int, str], list[Callable[[], object]]] = defaultdict(list)
        self._queue: deque[tuple[object, str]] = deque()
        self._entered: set[Hashable] = set()
        self._idle: dict[Hashable, list[tuple[types.FunctionType, str]]] = defaultdict(list)
        self._everything = False
        self._size = self._most_items = 0

    def _learn(self, names: Iterable[str], by_torch: bool = False) -> None:
        for known in (self.all_names,) if by_torch else (self.all_names, self.names):
            self._learn_in(known, names)

    def _learn_in(self, known: set[str], names: Iterable[str]) -> None:
        known.update(names)
        for name in names:
            for resume in self._waiting.pop((id(known), name), ()):
                resume()

    def _learn_globals(self, mapping: dict[str, Any], names: Iterable[str]) -> None:
        table = self._tables.get(id(mapping)) or self._table(mapping, "", set(), mapping)
        for name in set(names) - table.always:
            table.always.add(name)
            self._follow(table, name)

    def _open(self, value: object) -> None:
        table = self._tables.get(id(attributes_of(value)))
        if table is not None and table.names is not None:
            self._widen(table)

    def _open_all(self) -> None:
        self._everything = True
        self._unnamed.take_strings_as_names()  # modules are too large to take whole
        for table in self._tables.values():
            if table.names is not None and _can_open(table):
                self._widen(table)

    def _widen(self, table: DictSnapshot) -> None:
        table.names = None
        for key in table.saved:
            self._follow(table, key)
        if table.holder is not None:
            self._unnamed.add_escaping(table.saved)

    def _drain(self) -> None:
        with (
            torch_function_off(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
        ):
            while self._queue:
                value, path = self._queue.popleft()
                if id(value) not in self.seen and not issubclass(type(value), Proxy):
                    self._visit_new(value, path)
                if issubclass(type(value), types.SimpleNamespace):
                    self._unnamed.add_namespace(value, path)

    def _visit_new(self, value: Any, path: str) -> None:
        kind = type(value)
        if not issubclass(kind, ATOMS):
            self.seen[id(value)] = value, path
            self._visit(value, kind, path)
        elif kind is str:
            self._unnamed.add_string(value)
        elif _is_python_class(kind) and type(mapping := attributes_of(value)) is dict:
            # A subclass of float or str, or an enum's member, may have attributes.
            self.seen[id(value)] = value, path
            self._table(mapping, path, self.names, value)

    def _count(self, container: Sized, items: int, path: str) -> None:
        self._size += items
        if items > self._most_items:
            self._largest, self._most_items = container, items
        if self._size > MAX_ITEMS:
            raise EffectError(
                f"reaches over {MAX_ITEMS:,} Python objects, the last of them in `{path}`",
                "Keep data in tensors, or pass the part that the step needs as an argument.",
                self._largest,
            )

    def _when(self, names: set[str], name: str, resume: Callable[[], object]) -> None:
        """Call `resume` as soon as `name` is among `names`."""
        if name in names or self._everything:
            resume()
        else:
            self._waiting[id(names), name].append(resume)

    def _table(
        self, mapping: dict[Any, Any], path: str, names: set[str] | None, holder: object
    ) -> DictSnapshot:
        """Snapshot a dict, and follow the keys in `names` now or when learnt. `None` means all."""
        table = self._tables.get(id(mapping))
        if table is None:
            self._count(mapping, dict.__len__(mapping), path)
            table = self._tables[id(mapping)] = DictSnapshot(mapping, path, names, holder)
            table.skipped = self._skipped.get(id(mapping), table.skipped)
            self.snapshots.append(table)
        if names is None or (self._everything and _can_open(table)):
            self._widen(table)
        elif table.names is not None:
            table.names = names
            for key in table.saved:
                if key in names:
                    self._follow(table, key)
                elif names is self.names or names is self.all_names or names is self._dotted:
                    self._waiting[id(names), key].append(
                        functools.partial(self._follow, table, key)
                    )
        return table

    def _follow(self, table: DictSnapshot, key: Hashable) -> None:
        if key in table.saved and key not in table.skipped:
            self._queue.append((table.saved[key], table.path_of(key)))
            if type(key) is not str:
                self._queue.append((key, table.path_of(key)))

    def _attribute(self, owner: object, name: str, path: str, follow: bool = True) -> None:
        if name not in self._skipped.get(id(owner), ()):
            self.snapshots.append(snapshot := AttributeSnapshot(owner, name, path))
            if follow:
                self._queue.append((snapshot.saved, path))

    def _visit(self, value: Any, kind: type, path: str) -> None:
        if str(kind.__module__).startswith(_OWN) and kind.__name__ not in _HOLDERS:
            return
        if kind.__module__ == "torch._ops":  # operators, which fill caches as they are recorded
            return
        if issubclass(kind, types.ModuleType):
            is_random = vars(value).get("__name__") in ("random", "numpy.random")
            names = self.names if is_random or is_own_module(value) else self._dotted
            self._table(vars(value), path, names, value)
            return
        if issubclass(kind, type):
            self._visit_class(value)
            return
        if kind in weakref.ProxyTypes:
            self._queue.extend((inner, path) for inner in native_state.contents(value))
            return
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(value, path)
        elif value is sys.modules:  # every installed package is in it
            self._table(value, path, {k for k, x in dict(value).items() if is_own_module(x)}, value)
        elif issubclass(kind, dict):
            self._table(value, path, None, None)
        elif base := next((x for x in (list, deque, set) if issubclass(kind, x)), None):
            self._count(value, len(value), path)
            self.snapshots.append(items := SequenceSnapshot(value, path, base))
            self._queue.extend((x, f"{path}[{i}]") for i, x in enumerate(items.saved))
        elif issubclass(kind, tuple | frozenset):
            self._count(value, len(value), path)
            self._queue.extend((x, f"{path}[{i}]") for i, x in enumerate(value))
        elif kind is types.FunctionType:
            self._visit_function(value, path)
            return
        elif kind in _BOUND or kind.__name__ == "builtin_method":
            self._visit_method(value, path)
        elif kind in _DESCRIPTORS:
            self._note_native(value.__name__)
        elif kind is types.CellType:
            self._attribute(value, "cell_contents", path)
        else:
            self._visit_other(value, kind, path)
        self._visit_attributes(value, kind, path)

    def _visit_method(self, method: Any, path: str) -> None:
        owner, function = method.__self__, getattr(method, "__func__", None)
        if not isinstance(owner, types.ModuleType):
            path_of_owner = path.rpartition(".")[0] or "self"
            self._queue.append((owner, path_of_owner))
            if issubclass(type(owner), types.SimpleNamespace):
                self._unnamed.add_escaping([path_of_owner.rpartition(".")[2]])
        self._queue.append((function, path))
        if function is None:
            self._note_native(method.__name__)

    def _note_native(self, name: str) -> None:
        """A C function that is kept under another name escapes the tracer's patches."""
        if name in _LOOKUPS:
            self._open_all()
        elif name in COMPARING:
            self._unnamed.expect_comparisons()

    def _visit_attributes(self, value: object, kind: type, path: str) -> None:
        of_torch = any(str(base.__module__).startswith("torch") for base in kind.__mro__)
        is_tensor = issubclass(kind, torch.Tensor)
        names = self.all_names if of_torch and not is_tensor else self.names
        mapping: Any = attributes_of(value)
        if type(mapping) is dict or id(mapping) == id(value):
            self._table(mapping, path, names, value)
            if not is_tensor and kind not in (types.FunctionType, OrderedDict):
                self._attribute(value, "__dict__", f"{path}.__dict__", follow=False)
        if not _is_python_class(kind) or kind in (torch.Tensor, torch.nn.Parameter):
            return
        self._attribute(value, "__class__", f"type({path})")
        for base in filter(_is_python_class, kind.__mro__):
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if (
                    type(member) is types.MemberDescriptorType
                    and getattr(kind, name, None) is member
                ):
                    resume = functools.partial(self._attribute, value, name, f"{path}.{name}")
                    self._when(names, name, resume)

    def _visit_class(self, kind: type) -> None:
        self._queue.extend((base, "") for base in (*kind.__mro__[1:], type(kind)))
        if kind in (operator.attrgetter, operator.methodcaller):
            self._open_all()
        if not _is_python_class(kind):
            return
        mapping = gc.get_referents(vars(kind))[0]  # the dict behind the read-only proxy
        if is_library(kind.__module__):
            table = self._table(mapping, kind.__name__, set(), kind)
            table.names = self.all_names
            if kind.__module__.startswith("hotloop"):
                table.names = set()
            return
        table = self._table(mapping, kind.__name__, self.all_names, kind)
        for key, member in table.saved.items():  # operators call these without naming them
            if key.startswith("__") and isinstance(member, _METHODS):
                table.always.add(key)
                if key != "__init__":
                    self._follow(table, key)

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        """A function's code, defaults and closure matter only if it runs, and most never do."""
        self.codes.add(code := function.__code__)
        if origin(code.co_filename) == "own" or id(function) in self._hosted:
            return
        key = function_key(code, map(_contents, function.__closure__ or ()))
        if key is code:  # the user's own may have attributes that are read though it never runs
            self._visit_attributes(function, types.FunctionType, path)
        if key in self._entered:
            self._visit_insides(function, path)
        else:
            self._idle[key].append((function, path))

    def _enter(self, key: Hashable) -> None:
        self._entered.add(key)
        for function, path in self._idle.pop(key, ()):
            self._visit_insides(function, path)

    def _visit_insides(self, function: types.FunctionType, path: str) -> None:
        if origin(function.__code__.co_filename) == "user":
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._attribute(function, name, f"{path}.{name}", follow=name != "__code__")
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        self._queue.extend(cells)
        if vars(function) and id(vars(function)) not in self._tables:
            self._visit_attributes(function, types.FunctionType, path)

    def _visit_tensor(self, tensor: torch.Tensor, path: str) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            refusal = RefusalError(
                f"reaches `{path}`, a lazy parameter that has no shape yet",
                "Call the module once before the first fused step.",
            )
            refusal.is_set_up = True
            raise refusal
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return  # vmap's own, which a module holds only for the length of a call
        snapshot = self.tensors[id(tensor)] = TensorSnapshot(tensor, path)
        snapshot.skipped = self._skipped.get(id(tensor), snapshot.skipped)
        self.snapshots.append(snapshot)
        for name in HOOKS:
            if name not in snapshot.unhooked:
                self._attribute(tensor, name, f"{path}.{name}")

    def _visit_other(self, value: Any, kind: type, path: str) -> None:
        if (content := native_state.snapshot(value, path)) is not None:
            self.snapshots.append(content)
        self._queue.extend((inner, path) for inner in native_state.contents(value))
        if kind is types.GeneratorType:
            self.generators[value.gi_frame] = path
        elif issubclass(kind, weakref.ref):
            self._queue.append((weakref.ref.__call__(value), path))
        elif kind is contextvars.ContextVar:
            read = functools.partial(value.get, None)
            self.snapshots.append(ContentSnapshot(value, path, read, value.set, operator.is_))
            self._queue.append((read(), path))
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._queue.append((value.__reduce__()[1], path))  # the names that it holds
            self._open_all()
        elif kind.__name__ == "Fused" and is_library(kind.__module__):
            self._queue.append((value.__wrapped__, path))
        if content is not None or kind.__name__ == "cython_function_or_method":
            return
        for base in kind.__mro__:
            if not _is_python_class(base) and not is_library(base.__module__):
                for name in (x for x in vars(base) if not x.startswith("__")):
                    refuse = functools.partial(_refuse_hidden, value, path, name, base)
                    self._when(self.names, name, refuse)


def _refuse_hidden(value: object, path: str, name: str, kind: type) -> None:
    raise EffectError(
        f"uses `{path}.{name}`, whose state is hidden in the extension type {kind.__name__}",
        "Read it outside the fused function, and pass the value as an argument.",
        value,
    )


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _can_open(table: DictSnapshot) -> bool:
    """Whether `open_all` takes a table whole: an instance's attributes, or a user's class's."""
    if isinstance(table.holder, type):
        return not is_installed_class(table.holder)
    return table.holder is not table.owner and not isinstance(table.holder, types.ModuleType)
