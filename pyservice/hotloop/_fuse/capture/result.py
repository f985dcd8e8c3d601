"""The value that the capture stage passes on."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.discovery import Evidence
from hotloop._fuse.capture.draws import Source
from hotloop._fuse.capture.hints import Hints, Locations
from hotloop._fuse.capture.memory import Memory
from hotloop._fuse.graph import Graph
from hotloop._fuse.host.arithmetic import Arithmetic, Formula
from hotloop._fuse.host.guards import Modes
from hotloop._fuse.host.script import Call, Check, Outcome
from hotloop._fuse.host.snapshots import Change, Location
from hotloop._fuse.host.templates import Templates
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


class DraftCall(NamedTuple):
    """A host call, with how far the step had come."""

    call: Call
    sources: frozenset[int]  # of its operands
    assigned: Sequence[Change] = ()
    writes: int = 0  # to tensors from before the step
    is_marked: bool = False  # by the user
    advances: bool = False  # whether it takes an item from an iterator
    changed: Locations = MappingProxyType({})
    is_used: bool = False  # whether the step may use its result
    uses_objects: bool = False  # whether the step has used any of the host's own objects by then


@dataclasses.dataclass(frozen=True)
class ScriptTrace:
    """The step's host calls, of which `binding` makes a `Script`."""

    before: tuple[DraftCall | Check, ...]
    after: tuple[DraftCall, ...]
    samples: tuple[Outcome, ...]
    outputs: Mapping[int, tree.Leaf]  # what the calls take from the program, by register
    tensors: tuple[tuple[Formula, torch.Tensor], ...]  # what the program takes from them
    templates: Templates
    writes: int


class Branch(NamedTuple):
    """A test of a tensor's value. The program assumes its outcome, and checks it."""

    outcome: bool
    message: str  # of that check
    place: Place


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
    generator: Source
    # Whether it returns a tensor with a gradient history, and runs no backward pass.
    loses_history: bool
    script: ScriptTrace
    branches: tuple[Branch, ...]
    evidence: Evidence
    is_partial: bool  # whether it stopped at a host call, whose result it needs
