"""The value that the binding stage passes on."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.aliases import AliasPairs
from hotloop._fuse.binding.counters import Counters
from hotloop._fuse.binding.outputs import Output
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.capture.draws import Source
from hotloop._fuse.capture.hints import Hints
from hotloop._fuse.capture.result import Branch, NumberInput, Symbolic
from hotloop._fuse.graph import Graph
from hotloop._fuse.host.arithmetic import Arithmetic, Formula
from hotloop._fuse.host.guards import Modes
from hotloop._fuse.host.script import Script
from hotloop._fuse.host.snapshots import Location, NewKeys
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.source import Place


class Argument(NamedTuple):
    """A tensor argument, and what the step leaves in it."""

    port: str
    new_values: Output | None  # if the step writes it in place
    takes_grad: bool  # if the step calls requires_grad_() on it
    grad: Output | None


@dataclasses.dataclass(frozen=True)
class Interface:
    """What each port of the program is connected to, and what a call leaves in Python."""

    structure: Hashable  # equal for graphs that share a program
    port_names: tuple[str, ...]  # in the order in which `structure` numbers them
    storages: Mapping[str, torch.Tensor]  # the caller's memory that stays put, by port
    written: frozenset[str]  # the ports among those that the step changes
    changed: tuple[torch.Tensor, ...]  # the tensors whose version counters a step raises
    constants: Mapping[str, torch.Tensor]
    numbers: Mapping[str, NumberInput]
    arguments: Mapping[int, Argument]  # by leaf
    result_spec: tree.Spec
    results: tuple[Output, ...]
    slots: tuple[Slot, ...]
    counters: Counters
    aliases: AliasPairs
    generator: Source
    gpus: tuple[str, ...]
    float_dtype: torch.dtype  # in which `run` stacks Python's floats
    script: Script
    host_tensors: tuple[Formula, ...]  # from host calls; `arguments` numbers them after the leaves
    host_outputs: Mapping[int, Output]  # for host calls, by register
    branches: tuple[Branch, ...]
    new_keys: NewKeys


@dataclasses.dataclass(frozen=True)
class Preconditions:
    """What must hold for the program to do what the function does."""

    modes: Modes
    walk: StateWalk  # all other state, which must be unchanged
    constant_arguments: tuple[tuple[int, object], ...]  # numbers among the leaves, with their index
    symbolic: tuple[Symbolic, ...]
    arithmetic: Arithmetic
    equal_counts: tuple[tuple[torch.Tensor, ...], ...]
    host_objects: tuple[tuple[Location, type], ...]  # of which only the class matters


@dataclasses.dataclass(frozen=True)
class Report:
    """What is kept only to tell the user."""

    operations: Counter[str]
    optimiser_steps: tuple[str, ...]
    paths: Mapping[str, str]  # how the step reaches each port's tensor
    loses_history: bool
    held_branch: Place | None  # on a changing number that `run` holds fixed


@dataclasses.dataclass(frozen=True)
class BoundStep:
    graph: Graph
    interface: Interface
    preconditions: Preconditions
    report: Report
    hints: Hints  # with which it was recorded
