"""Nested Python values as JSON, with their arrays kept apart by name. Nothing is pickled.

A number, a string or `None` is its own tree. Any other is a list that starts with a tag:

    ["tensor" or "array", name, dtype, shape]      ["list", "tuple" or "deque", trees]
    ["dict" or "counter", [[key, tree], ...]]      ["other"], which can't be stored
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hotloop._arrays import Array, dtype_name
from hotloop._service.codec.tensor_reader import MOST_AXES

Tree = Any
Live = torch.Tensor | Array
"""An array that belongs to the model."""

OTHER = ["other"]
PLAIN = (int, float, str, type(None))

_SEQUENCES = {"list": list, "tuple": tuple, "deque": collections.deque}
_NUMPY_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPES = {name: getattr(torch, name) for name in (*_NUMPY_TYPES, "bfloat16")}


def is_storable(value: object) -> bool:
    """Whether a value is a dense array or tensor of real numbers or bools."""
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim > MOST_AXES:
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.itemsize <= 8 and value.dtype.isnative
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and dtype_name(value) in _DTYPES


def on_host(live: Live) -> Array:
    """Return an array's values, in its own memory unless that is a GPU's."""
    if isinstance(live, np.ndarray):
        return live
    tensor = live.detach()
    # NumPy has no bfloat16, so its bits are kept.
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy(
        force=True
    )


def fill(live: Live, values: Array) -> None:
    """Write in place what `on_host` once returned."""
    if isinstance(live, np.ndarray):
        live[...] = values
    elif live.is_cpu:
        on_host(live)[...] = values
    else:
        live.detach().copy_(torch.from_numpy(values.copy()).view(live.dtype))


def encode(value: Any, path: str, arrays: dict[str, Live]) -> Tree:
    """Return a value's tree, and add its arrays to `arrays`, under names that start with `path`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if type(value) in PLAIN or type(value) is bool:
        return value
    if is_storable(value):
        name = path.replace("#", "_")  # which marks the names that are not the model's
        while name in arrays:
            name += "'"
        arrays[name] = value
        tag = "array" if isinstance(value, np.ndarray) else "tensor"
        return [tag, name, dtype_name(value), list(value.shape)]
    if isinstance(value, Mapping) and all(isinstance(key, PLAIN) for key in value):
        items = [[key, encode(x, join(path, key), arrays)] for key, x in value.items()]
        return ["counter" if isinstance(value, collections.Counter) else "dict", items]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [tag, [encode(x, join(path, i), arrays) for i, x in enumerate(value)]]
    return OTHER


def join(path: str, key: object) -> str:
    """Return the path of an attribute or an item, as a `state_dict` would name it."""
    return f"{path}.{key}" if path else str(key)


def decode(tree: Tree, arrays: Mapping[str, Array], present: Any) -> Any:
    """Return a new value for a tree. What can't be stored comes from the `present` value."""
    match tree:
        case ["array", name, *_]:
            return arrays[name].copy()
        case ["tensor", name, dtype, _]:
            tensor = torch.from_numpy(arrays[name].copy()).view(_DTYPES[dtype])
            return tensor.to(present.device) if isinstance(present, torch.Tensor) else tensor
        case [("dict" | "counter") as tag, items]:
            old = present if isinstance(present, Mapping) else {}
            made = {key: decode(x, arrays, old.get(key)) for key, x in items}
            return collections.Counter(made) if tag == "counter" else made
        case [tag, items]:
            old = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
            values = [decode(x, arrays, old.get(i)) for i, x in enumerate(items)]
            if tag == "deque":
                return collections.deque(values, getattr(present, "maxlen", None))
            return present._make(values) if hasattr(present, "_make") else _SEQUENCES[tag](values)
        case ["other"]:
            return present
    return tree


def references(tree: Tree) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the name, dtype and shape of each array in a tree. Raises `ValueError` if malformed."""
    match tree:
        case [("tensor" | "array"), str(name), str(dtype), [*shape]]:
            yield name, dtype, tuple(shape)
        case [("dict" | "counter"), [*items]]:
            for _, item in items:
                yield from references(item)
        case [("list" | "tuple" | "deque"), [*items]]:
            for item in items:
                yield from references(item)
        case _ if tree != OTHER and not isinstance(tree, PLAIN):
            raise ValueError("a value is of no known form")
