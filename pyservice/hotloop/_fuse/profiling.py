"""Timing a fused step's operations, without taking the step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from hotloop import _profile
from hotloop._arrays import Array
from hotloop._bridge import Port
from hotloop._fuse import tree
from hotloop._fuse.guards import modes
from hotloop._fuse.library import Library
from hotloop._fuse.optimisers import NewState
from hotloop._fuse.replay import Replay
from hotloop._memory import require_memory


def profile(library: Library, form: tree.Form, leaves: list[Any], steps: int) -> _profile.Profile:
    new_state = NewState()
    try:
        recording, matched = library.find(form, leaves, modes(), False, new_state)
        _profile.require_native(recording.backend.partition(" ")[0])
        with torch._C.DisableTorchFunction():
            replay = Replay(recording, leaves, matched, None)
            replay.rewind(0)
            tensors, ports = recording.fixed | replay.tensors, recording.program.ports
            arrays = {name: _array(tensors[name], port, steps) for name, port in ports.items()}
        if "rng" in arrays:  # so that each step samples another batch
            arrays["rng"] += np.arange(arrays["rng"].size).reshape(arrays["rng"].shape)
        return _profile.profile(recording.program.bind(arrays), steps)
    finally:
        new_state.remove()


def _array(tensor: torch.Tensor, port: Port, steps: int) -> Array:
    """A tensor's memory, repeated for each step if the port takes it so."""
    array = tensor.detach().as_strided((math.prod(port.shape),), (1,)).numpy().reshape(port.shape)
    if port.role not in ("data", "output"):
        return array
    require_memory(steps * array.nbytes, f"The batches of {steps:,} steps", "Profile fewer.")
    return np.repeat(array[None], steps, axis=0)
