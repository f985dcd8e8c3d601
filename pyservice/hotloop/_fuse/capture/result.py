"""The value that the capture stage passes on."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.hints import Hints
from hotloop._fuse.capture.memory import Memory
from hotloop._fuse.graph import Graph
from hotloop._fuse.host.arithmetic import Arithmetic, Formula
from hotloop._fuse.host.guards import Modes
from hotloop._fuse.host.snapshots import Change, Location
from hotloop._fuse.host.tracer import HostTrace
from hotloop._fuse.source import Place


class NumberInput(NamedTuple):
    """An input of the program that Python works out for each call."""

    formula: Formula
    dtype: torch.dtype


class Symbolic(NamedTuple):
    """A location whose numbers were replaced by symbols, and the structure and types it had."""

    location: Location
    spec: tree.Spec
    kinds: list[type]


@dataclasses.dataclass(frozen=True)
class NumberTrace:
    """How the step depends on Python's numbers."""

    inputs: Mapping[str, NumberInput]  # by port
    arithmetic: Arithmetic
    symbolic: tuple[Symbolic, ...]
    # The locations that were given an `Item`, each as a change from that to itself.
    items: tuple[Change, ...]


@dataclasses.dataclass(frozen=True)
class OptimiserTrace:
    """The steps of torch's optimisers."""

    steps: tuple[str, ...]  # described for `explain`
    unknown: tuple[str, ...]  # classes that were recorded as their tensor operations
    # Groups of step counts that were equal, so that the program reads only one of each group.
    equal_counts: tuple[tuple[torch.Tensor, ...], ...]


@dataclasses.dataclass(frozen=True)
class Capture:
    """One run of a step. The step's effects are described here, and have been undone."""

    definition: Place
    hints: Hints
    modes: Modes
    arguments: tree.Flat  # as the caller gave them
    inputs: list[tree.Leaf]  # what the step got in place of those leaves
    result: tree.Flat
    graph: Graph  # all of the step's operations; `binding` adds the outputs
    memory: Memory
    host: HostTrace
    numbers: NumberTrace
    optimisers: OptimiserTrace
    operations: Counter[str]
    draw_inputs: Mapping[str, torch.Tensor]  # zeros for the ports that only `verify` fills
    generator: torch.Generator | None  # that it draws from, unless that is torch's default
    # Whether it returns a tensor with a gradient history, and runs no backward pass.
    loses_history: bool
