"""Takes nested arguments, results and attributes apart, and puts them together again.

As with JAX's and torch's pytrees, a value becomes a list of leaves, which are its tensors and
numbers, and a hashable spec, which holds everything else.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.distributions import Distribution, Transform
from torch.utils._pytree import SUPPORTED_NODES

from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.refusal import RefusalError

LEAF: Final = "*"
MAX_DEPTH = 32
NUMBERS = frozenset({int, float, np.float64, np.int64})
# Immutable values, which are compared by equality. Those that are not leaves go into the spec.
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device, torch.Size),
    *(torch.layout, torch.memory_format),
)
_PLAIN_ATOMS = frozenset({type(None), bool, str, torch.Size})
_RECORDS, _NO_RECORDS = (Distribution, SimpleNamespace), (type, tuple, list, dict)
_BUILT_IN = frozenset({tuple, list, dict, int, float, *_PLAIN_ATOMS})


class Proxy:
    """Base of the stand-ins for numbers and for the host's values, while a step is recorded."""

    __slots__ = ()


class Opaque:
    """An object that is not taken apart, and is compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


class Context:
    """What a container that is registered with torch's pytrees needs to be built again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0  # a context may be a list or a dict

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Context) and bool(other.value == self.value)
        except (RuntimeError, ValueError):  # it holds arrays, whose comparison is no bool
            return False


Leaf: TypeAlias = torch.Tensor | float | Proxy
Keys: TypeAlias = tuple[Hashable, ...] | Context | None
# A leaf, an opaque object, an atom with its type, or a container with its keys and children.
Spec: TypeAlias = (
    Literal["*"] | Opaque | tuple[type, object] | tuple[type, Keys, "tuple[Spec, ...]"]
)
# Chooses the registered containers, such as TensorDicts, to take apart. The others stay opaque.
Opens: TypeAlias = Callable[[object], bool]


class Flat(NamedTuple):
    """A value that has been taken apart."""

    spec: Spec
    leaves: list[Leaf]

    def build(self) -> Any:
        return build(self.spec, iter(self.leaves))

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Flat:
        """Return the same value, with `change` applied to each tensor."""
        leaves = [change(x) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return Flat(self.spec, leaves)


def same(a: object, b: object) -> bool:
    """Whether no step could tell two values apart. `repr` separates -0.0 from 0.0."""
    if a is b:
        return True
    if type(a) is MethodType and type(b) is MethodType:  # each lookup of a method makes a new one
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return type(a) is type(b) and issubclass(type(a), ATOMS) and a == b and repr(a) == repr(b)


def flat(value: object, opens: Opens | None = None) -> Flat:
    """Take a result or an attribute apart."""
    leaves: list[Leaf] = []
    return Flat(flatten(value, leaves, None, opens), leaves)


def of_call(
    args: tuple[object, ...], kwargs: dict[str, object], opens: Opens | None = None
) -> tuple[Flat, list[object]]:
    """Take a call's arguments apart. Also return the containers, of which a step gets copies.

    It runs on every call, so plain tensors get a short way.
    """
    leaves: list[Any] = []
    containers: list[object] = []
    with torch_function_off():
        if not kwargs and all([type(x) is torch.Tensor and not x.requires_grad for x in args]):  # noqa: C419
            leaves += args
            return Flat(_of_tensors(len(args)), leaves), containers
        return Flat(flatten((args, kwargs), leaves, containers, opens), leaves), containers


@functools.cache
def _of_tensors(count: int) -> Spec:
    return flatten(((0,) * count, {}), [])


def flatten(
    value: Any,
    leaves: list[Leaf],
    containers: list[object] | None = None,
    opens: Opens | None = None,
    depth: int = 0,
    is_leaf: Callable[[object], bool] | None = None,
) -> Spec:
    """Append the tensors and numbers in `value` to `leaves`, and return its spec.

    For a call's arguments, give a list to gain their `containers`. Among those, a tensor that takes
    gradients is the caller's state and not a batch, so it stays opaque. `is_leaf` chooses further
    values to be leaves.
    """
    kind = type(value)
    # This runs on every call, and an `isinstance` that fails is slow. So common types skip those.
    is_built_in = kind in _BUILT_IN
    if not is_built_in and isinstance(value, torch.Tensor):
        if (
            containers is not None
            and is_leaf is None
            and (value.requires_grad or kind is torch.nn.Parameter)
        ):
            return Opaque(value)
        leaves.append(value)
        return LEAF
    is_number = kind in NUMBERS or (not is_built_in and issubclass(kind, Proxy))
    if is_number or (is_leaf is not None and is_leaf(value)):
        leaves.append(value)
        return LEAF
    keys: Keys = None
    if kind in _PLAIN_ATOMS:
        return kind, value
    if kind is tuple or kind is list or (isinstance(value, tuple) and _is_named(kind)):
        children = value
    elif kind is dict or kind is OrderedDict:
        keys, children = tuple(value), value.values()
    elif kind is defaultdict:
        keys, children = (value.default_factory, *value), value.values()
    elif isinstance(value, ATOMS):
        return kind, value
    elif opens is not None and kind in SUPPORTED_NODES and opens(value):
        children, context = SUPPORTED_NODES[kind].flatten_fn(value)
        keys = Context(context)
    elif (fields := _fields(value)) is not None:
        keys, children = tuple(fields), fields.values()
    else:
        return Opaque(value)
    if depth == MAX_DEPTH:
        raise RefusalError(
            f"has a {kind.__name__} that holds itself or is nested over {MAX_DEPTH} deep",
            "Pass and return plain tuples, lists, dicts or dataclasses of tensors.",
        )
    if containers is not None:
        containers.append(value)
    specs: list[Spec] = []
    for child in children:
        if type(child) is torch.Tensor and (containers is None or not child.requires_grad):
            leaves.append(child)
            specs.append(LEAF)
        else:
            specs.append(flatten(child, leaves, containers, opens, depth + 1, is_leaf))
    return kind, keys, tuple(specs)


def has_children(value: object) -> bool:
    """Whether `flatten` can take it apart."""
    kind = type(value)
    if kind in (tuple, list, dict, OrderedDict, defaultdict):
        return True
    if kind is torch.Tensor:
        return False
    if issubclass(kind, tuple):
        return _is_named(kind)
    return kind is not deque and (kind in SUPPORTED_NODES or _fields(value) is not None)


def _is_named(kind: type) -> bool:
    return hasattr(kind, "_fields") or hasattr(kind, "n_fields")


def _fields(value: Any) -> dict[str, object] | None:
    """Return the attributes of an object that only carries data, and `None` for any other."""
    own = getattr(value, "__dict__", None)
    if isinstance(value, _NO_RECORDS):
        return None
    if hasattr(type(value), "__dataclass_fields__"):
        if isinstance(value, torch.nn.Module):
            return None
        names = value.__dataclass_fields__
        return own if own is not None else {name: getattr(value, name) for name in names}
    if type(own) is not dict:
        return None
    if isinstance(value, Transform):  # it remembers its inverse weakly, and can make it again
        return {key: None if type(x) is weakref.ref else x for key, x in own.items()}
    if isinstance(value, _RECORDS):
        return own
    maker: object = type(value).__new__
    plain = maker is object.__new__
    return own if plain and own and all(map(torch.is_tensor, own.values())) else None


def build(spec: Spec, leaves: Iterator[object]) -> Any:
    """The inverse of `flatten`. It runs none of the user's constructors."""
    if isinstance(spec, str):
        return next(leaves)
    if not isinstance(spec, tuple):
        return spec.value
    if len(spec) == 2:
        return spec[1]
    kind: Any
    kind, keys, specs = spec
    children = [next(leaves) if child is LEAF else build(child, leaves) for child in specs]
    if kind is tuple:
        return tuple(children)
    if keys is None:
        return tuple.__new__(kind, children) if hasattr(kind, "_fields") else kind(children)
    if isinstance(keys, Context):
        return SUPPORTED_NODES[kind].unflatten_fn(children, keys.value)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, children, strict=True))
    if kind is defaultdict:
        factory: Any = keys[0]
        return kind(factory, zip(keys[1:], children, strict=True))
    made = kind.__new__(kind)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(made, str(key), child)
    return made


def replace(spec: Spec, change: Callable[[Spec], Spec | None]) -> Spec:
    """Return `spec` with each node that `change` has a substitute for replaced, in leaf order."""
    if (changed := change(spec)) is not None:
        return changed
    if isinstance(spec, tuple) and len(spec) == 3:
        return spec[0], spec[1], tuple(replace(child, change) for child in spec[2])
    return spec


def count_leaves(spec: Spec) -> int:
    if isinstance(spec, tuple) and len(spec) == 3:
        return sum(map(count_leaves, spec[2]))
    return int(spec == LEAF)


def objects(spec: Spec) -> Iterator[object]:
    """Yield the opaque objects in `spec`, and the classes of its containers."""
    if isinstance(spec, Opaque):
        yield spec.value
    elif isinstance(spec, tuple) and len(spec) == 3:
        yield spec[0]
        for child in spec[2]:
            yield from objects(child)


def atoms(spec: Spec) -> Iterator[object]:
    """Yield the atoms in `spec`, and its containers' keys."""
    if isinstance(spec, tuple) and len(spec) == 2:
        yield spec[1]
    elif isinstance(spec, tuple):
        yield from spec[1] if type(spec[1]) is tuple else ()
        for child in spec[2]:
            yield from atoms(child)
