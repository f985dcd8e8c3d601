"""Times a fused step's operations, without taking the step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from hotloop import _profile
from hotloop._arrays import Array
from hotloop._bridge import Port
from hotloop._fuse import tree
from hotloop._fuse.cache import Lookup, VariantCache
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.guards import modes
from hotloop._fuse.host.script import Check, Tape
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.seeds import Seeds
from hotloop._fuse.runtime.variant import Variant
from hotloop._lock import to_completion
from hotloop._memory import require_memory


def profile(cache: VariantCache, arguments: tree.Flat, steps: int) -> _profile.Profile:
    pending = PendingState()
    try:
        (variant, _), match = cache.find(Lookup(arguments, False, modes(), pending, Tape(False)))
        leaves = [*arguments.leaves, *_from_host(variant, match.numbers)]
        _profile.require_native(variant.backend.name)
        ports = variant.program.ports
        with torch_function_off():
            tensors = variant.fixed | Invocation(variant, leaves, match, None).tensors
            arrays = {x: _array(tensors[x], port, steps) for x, port in ports.items() if x != "rng"}
            if "rng" in ports:  # from a generator of its own, so that the caller's is left alone
                arrays["rng"] = Seeds(torch.Generator(), ports["rng"], steps).values.numpy()
        return _profile.profile(variant.program.bind(arrays), steps)
    finally:
        to_completion(pending.remove)


def _from_host(variant: Variant, numbers: list[Any]) -> list[torch.Tensor]:
    """Fill the registers with what the recording assumed, in place of making the host calls."""
    script = variant.interface.script
    samples, registers = iter(script.samples), dict[int, object]()
    numbers.append(registers)
    for step in script.before:
        if isinstance(step, Check):
            registers[step.key] = step.line.recorded
        else:
            registers[step.index] = next(samples).parts()[1]
    return [x.read(numbers).clone() for x in variant.interface.host_tensors]


def _array(tensor: torch.Tensor, port: Port, steps: int) -> Array:
    """Return a tensor's memory, repeated for each step if the port takes it so."""
    array = tensor.detach().as_strided((math.prod(port.shape),), (1,)).numpy().reshape(port.shape)
    if port.role not in ("data", "output"):
        return array
    require_memory(steps * array.nbytes, f"The batches of {steps:,} steps", "Profile fewer.")
    return np.repeat(array[None], steps, axis=0)
