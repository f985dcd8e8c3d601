"""Nested arguments, results and attributes, taken apart into a hashable form and its leaves."""

from __future__ import annotations

import enum
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution, Transform

from hotloop._fuse.numbers import NUMBERS, Number
from hotloop._fuse.source import RefusalError

Form = Any  # LEAF, a Same, (type, value) for an atom, or (type, keys, children)
LEAF = "*"
MAX_DEPTH = 32
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device, torch.Size),
    *(torch.layout, torch.memory_format),
)


class Same:
    """An object that is not taken apart, and is compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def same(a: object, b: object) -> bool:
    """Whether no step could tell two values apart. `repr` separates -0.0 from 0.0."""
    if a is b:
        return True
    return type(a) is type(b) and issubclass(type(a), ATOMS) and a == b and repr(a) == repr(b)


def flatten(value: Any, leaves: list[Any], arguments: bool = False, depth: int = 0) -> Form:
    """Append the tensors and numbers in `value` to `leaves`.

    Among `arguments`, a tensor that takes gradients is the caller's state and not a batch.
    """
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if arguments and (value.requires_grad or kind is torch.nn.Parameter):
            return Same(value)
        leaves.append(value)
        return LEAF
    if kind in NUMBERS or issubclass(kind, Number):
        leaves.append(value)
        return LEAF
    keys = None
    if kind is tuple or kind is list or (isinstance(value, tuple) and _is_named(kind)):
        children = value
    elif kind is dict or kind is OrderedDict:
        keys, children = tuple(value), value.values()
    elif isinstance(value, ATOMS):
        return kind, value
    elif (fields := _fields(value)) is not None:
        keys, children = tuple(fields), fields.values()
    else:
        return Same(value)
    if depth == MAX_DEPTH:
        raise RefusalError(
            f"has a {kind.__name__} that holds itself or is nested over {MAX_DEPTH} deep",
            "Pass and return plain tuples, lists, dicts or dataclasses of tensors.",
        )
    return kind, keys, tuple([flatten(child, leaves, arguments, depth + 1) for child in children])


def _is_named(kind: type) -> bool:
    return hasattr(kind, "_fields") or hasattr(kind, "n_fields")


def _fields(value: Any) -> dict[str, Any] | None:
    """The attributes of an object that only carries data."""
    own = getattr(value, "__dict__", None)
    if isinstance(value, type | tuple | list | dict):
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
    if isinstance(value, Distribution | SimpleNamespace):
        return own
    plain = type(value).__new__ is object.__new__
    return own if plain and own and all(map(torch.is_tensor, own.values())) else None


def build(form: Form, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`. No constructor of the user's runs."""
    if form is LEAF:
        return next(leaves)
    if type(form) is Same:
        return form.value
    if len(form) == 2:
        return form[1]
    kind, keys, forms = form
    children = [build(child, leaves) for child in forms]
    if keys is None:
        return tuple.__new__(kind, children) if hasattr(kind, "_fields") else kind(children)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, children, strict=True))
    made = kind.__new__(kind)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(made, key, child)
    return made


def objects(form: Form) -> Iterator[Any]:
    """What `form` holds whole, and the classes of what it takes apart."""
    if type(form) is Same:
        yield form.value
    elif form is not LEAF and len(form) == 3:
        yield form[0]
        for child in form[2]:
            yield from objects(child)
