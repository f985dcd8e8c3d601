"""What a fused function's compiled steps can change, so that nothing else need be searched."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from hotloop._fuse.fused import Fused


class Footprint(NamedTuple):
    """It holds for every step that the function takes while its `stamp` stays the same."""

    written: list[tuple[str, torch.Tensor]]  # memory that is changed in place, and its names
    assigns: bool  # whether a step sets Python numbers
    draws: bool  # whether it moves a generator
    branches: bool  # whether the values in a tensor may bring on a new recording
    is_whole: bool  # unless a step also runs Python, or replaces tensors


def stamp(fused: Fused) -> Hashable:
    """Return a value that changes whenever the function takes a step in a new way."""
    driver = fused._driver
    return driver.cache.recordings, driver._set_ups, driver.outline, driver.is_eager()


def footprint(fused: Fused) -> Footprint:
    """Return what the variants that the function now keeps can change, apart from gradients."""
    driver = fused._driver
    variants = [x.variant for bucket in fused._cache._buckets.values() for x in bucket.entries]
    interfaces = [x.interface for x in variants]
    runs_python = driver.is_eager() or driver.outline is not None or fused._options.verify
    is_opaque = any(x.script or any(slot.key != "grad" for slot in x.slots) for x in interfaces)
    return Footprint(
        [
            (x.report.paths.get(port, "a tensor"), x.interface.storages[port])
            for x in variants
            for port in x.interface.written
        ],
        any(x.counters.assignments for x in interfaces),
        any("rng" in x.program.ports for x in variants),
        any(x.branches for x in interfaces),
        bool(variants) and not (runs_python or is_opaque),
    )
