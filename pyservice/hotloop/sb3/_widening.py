"""Observations of types that `fuse` lacks, such as `MultiBinary`'s int8, in types that it has.

No value changes, and Stable-Baselines3's policies convert observations before they compute.
"""

from __future__ import annotations

from typing import Any

import torch

_WIDER = {torch.int8: torch.int32, torch.int16: torch.int32, torch.float16: torch.float32}
_NARROW = ("b", "h", "e")  # NumPy's codes for those


def widened(obs: Any) -> Any:
    if isinstance(obs, torch.Tensor):
        return obs.to(_WIDER[obs.dtype]) if obs.dtype in _WIDER else obs
    return {key: widened(x) for key, x in obs.items()} if type(obs) is dict else obs


def to_wide_tensor(array: Any, copy: bool = True) -> torch.Tensor:
    """A stand-in for a buffer's `to_torch`, which is also several times as fast."""
    is_wide = array.dtype.char not in _NARROW
    dtype = array.dtype if is_wide else "float32" if array.dtype.kind == "f" else "int32"
    return torch.from_numpy(array.astype(dtype))


def as_wide_tensor(array: Any) -> torch.Tensor:
    """The same, for an array that nobody else holds."""
    return to_wide_tensor(array) if array.dtype.char in _NARROW else torch.from_numpy(array)
