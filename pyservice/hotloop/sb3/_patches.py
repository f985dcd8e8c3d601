"""Find patches and hooks in the code that a method call would run, without running it.

The search starts at a method of a live object. It looks the method up as Python would, in the
object and then in its classes, and asks whether what it finds is the library's own. It then reads
the names that the method's bytecode uses, and repeats the lookup for each: attributes on the same
object, and globals in the function's module. Any table of hooks that it meets must be empty.

Every lookup goes through a `Snapshot`, so a later patch of anything that was reached is noticed.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from hotloop.sb3._origin import STOCK, defining_module, is_original, is_within, layers, unwrapped
from hotloop.sb3._snapshot import Snapshot

# The search reads the functions of these packages.
_READ = (*STOCK, "torch.nn", "torch.optim", "torch.distributions", "hotloop.sb3")
# Of these modules it checks the members that such functions name, and goes no further.
_CHECKED = ("torch", "torch.autograd", "numpy")
# The engine has its own random generator, so it does not matter where torch's noise comes from.
_IGNORED = ("_standard_normal",)
# Module constants that are compiled into the engine.
_CONSTANTS = {"LOG_STD_MIN": -20, "LOG_STD_MAX": 2}


class _Names(NamedTuple):
    """The names that a function's bytecode loads."""

    globals: tuple[tuple[str, ...], ...]
    """Each global with the attributes that follow it, such as `("F", "mse_loss")`."""
    attributes: tuple[str, ...]
    """The attributes of everything else."""
    calls_super: bool


@functools.cache
def _names(code: CodeType) -> _Names:
    paths: list[list[str]] = []
    attributes: list[str] = []
    in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            in_path = True
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            (paths[-1] if in_path else attributes).append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_path = False
    found = list(map(tuple, paths))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += _names(inner).globals
            attributes += _names(inner).attributes
    unique = tuple(dict.fromkeys(found)), tuple(dict.fromkeys(attributes))
    return _Names(*unique, calls_super="super" in code.co_names)


class PatchSearch:
    """Collects, in `found`, a phrase for each patch or hook that the given methods would meet."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.found: list[str] = []
        self._snapshot = snapshot
        self._visited: set[FunctionType] = set()
        self._class_tables: dict[type, Mapping[str, Any]] = {}

    def methods(self, label: str, target: object, *names: str) -> None:
        """Search from the methods `names` of `target`, which messages call `label`."""
        kind = self._snapshot.attribute(target, "__class__")
        own = vars(target)
        self._snapshot.size(own)  # a patch on the object adds an entry
        pending, done = list(names), set()
        while pending:
            if (name := pending.pop()) in done:
                continue
            done.add(name)
            if name in own:
                self._instance_attribute(label, target, name)
            pending += self._class_attribute(kind.__mro__, name)

    def class_methods(self, classes: tuple[type, ...], *names: str, follow: bool = True) -> None:
        """Search from methods as `classes`, a method resolution order or its tail, define them.

        With `follow`, the search includes the other methods of `classes` that these name.
        """
        pending, done = list(names), set()
        while pending:
            if (name := pending.pop()) not in done:
                done.add(name)
                used = self._class_attribute(classes, name)
                pending += used if follow else ()

    def function(self, module: ModuleType, name: str) -> None:
        """Search from a function of a module."""
        self._global(vars(module), (name,))

    def hooks(self, label: str, name: str, table: Mapping[int, object]) -> None:
        """Report a table of hooks, such as a module's `_forward_hooks`, unless it is empty."""
        if self._snapshot.size(table):
            kind = name.strip("_").removesuffix("s").replace("_", " ")
            self._report(f"a {kind} on {label}" if label else f"a {kind}")

    def _report(self, phrase: str) -> None:
        if phrase not in self.found:
            self.found.append(phrase)

    def _instance_attribute(self, label: str, target: object, name: str) -> None:
        own = vars(target)
        if name.endswith("_hooks") and isinstance(own[name], dict):
            self.hooks(label, name, self._snapshot.entry(own, name))
        elif callable(method := getattr(type(target), name, None)):
            value = self._snapshot.entry(own, name)
            # An undone patch leaves the bound method here, and torch's schedulers a wrapper of it.
            bound_to = [x.__self__ for x in layers(value) if type(x) is MethodType]
            if unwrapped(value) is not unwrapped(method) or any(x is not target for x in bound_to):
                self._report(f"a replaced {label}.{name}")

    def _class_attribute(self, classes: tuple[type, ...], name: str) -> list[str]:
        """Check the definitions of `name` that would run. Return the attributes that they use."""
        used: list[str] = []
        for owner in classes:
            if name not in (table := self._class_table(owner)):
                continue
            value = self._snapshot.entry(table, name)
            if not is_original(value, name, owner):
                self._report(f"a replaced {owner.__name__}.{name}")
                break
            names = self._read(value)
            used += [attribute for one in names for attribute in one.attributes]
            if not any(one.calls_super for one in names):
                break
        return used

    def _class_table(self, owner: type) -> Mapping[str, Any]:
        if owner not in self._class_tables:  # `vars` makes a new proxy each time
            self._class_tables[owner] = vars(owner)
            self._snapshot.size(self._class_tables[owner])
        return self._class_tables[owner]

    def _read(self, value: object) -> list[_Names]:
        """Check the globals and tensor methods that a function and its wrappers use."""
        found = []
        for function in layers(value):
            if type(function) is FunctionType and is_within(defining_module(function), _READ):
                names = _names(self._snapshot.attribute(function, "__code__"))
                found.append(names)
                if function not in self._visited:
                    self._visited.add(function)
                    for path in names.globals:
                        self._global(function.__globals__, path)
                    for name in names.attributes:
                        if name in self._class_table(torch.Tensor):
                            self._class_attribute((torch.Tensor,), name)
        return found

    def _global(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        name, module = path[0], namespace["__name__"]
        if name not in namespace or name in _IGNORED:
            return
        value = self._snapshot.entry(namespace, name)
        if isinstance(value, ModuleType):
            if path[1:] and (value.__name__ in _CHECKED or is_within(value.__name__, _READ)):
                self._global(vars(value), path[1:])
        elif name.endswith("_hooks") and isinstance(value, dict):
            self.hooks("", name, value)
        elif name in _CONSTANTS:
            if not isinstance(value, int | float) or value != _CONSTANTS[name]:
                self._report(f"{module}.{name} = {value!r} in place of {_CONSTANTS[name]}")
        elif not is_original(value, name):
            self._report(f"a replaced {module}.{name}")
        else:
            self._read(value)
