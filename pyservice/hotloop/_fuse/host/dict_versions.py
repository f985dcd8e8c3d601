"""Tells from a version number that a dict has not been written to, as `torch.compile` does."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch


def version_reader() -> Callable[[Any], int]:
    read: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
    return read


def is_versioned(mapping: object) -> bool:
    """Whether the version covers all of it. An `OrderedDict` keeps its order elsewhere."""
    return type(mapping) in (dict, defaultdict) and _sees_every_write()


@functools.cache
def _sees_every_write() -> bool:
    # From Python 3.13 on, an object's attributes can be written without going through its dict.
    if sys.version_info >= (3, 13):
        return False

    class Probe:
        value = 0

    probe, seen, read = Probe(), set(), version_reader()
    # The interpreter takes a shorter way once it has run a line often.
    for count in range(100):
        probe.value = count
        seen.add(read(vars(probe)))
    return len(seen) == 100
