"""Watches the lists, dicts, arrays and tensors that a step makes and hands to a host call.

The step and the host each have their own, so a change by either would be lost on the other.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from hotloop._fuse import tree


def contents(value: object) -> list[object]:
    """Return a list that differs, by `is_unchanged`, once `value` itself has been changed."""
    if isinstance(value, np.ndarray):
        return [value.tobytes()]
    if isinstance(value, torch.Tensor):
        return [0 if value.is_inference() else value._version]
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    return [*value] if isinstance(value, list) else [*getattr(value, "__dict__", {}).values()]


def is_unchanged(value: object, before: list[object]) -> bool:
    now = contents(value)
    return len(now) == len(before) and all(map(tree.same, now, before))
