"""Watches the lists, dicts, arrays and tensors that a step makes and hands to a host call.

The step and the host each have their own, so a change by either would be lost on the other.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from hotloop._fuse import tree

Contents: TypeAlias = dict[Hashable, object]


def contents(value: Any) -> Contents:
    """Return a container's items or an object's attributes, or a token of an array's values."""
    if isinstance(value, np.ndarray):
        return {None: value.tobytes()}
    if isinstance(value, torch.Tensor):
        return {None: 0 if value.is_inference() else value._version}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    names = getattr(value, "__dataclass_fields__", ())
    return {**{x: getattr(value, x) for x in names}, **getattr(value, "__dict__", {})}


def is_unchanged(value: object, before: Contents) -> bool:
    now = contents(value)
    return list(now) == list(before) and all(map(tree.same, now.values(), before.values()))
