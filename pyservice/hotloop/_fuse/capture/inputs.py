"""Gives a step, for the length of one recording, inputs that the recorder can follow."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.function_mode import symbolic_bounds
from hotloop._fuse.capture.hints import Hints
from hotloop._fuse.capture.result import Symbolic
from hotloop._fuse.host.arithmetic import input_at
from hotloop._fuse.host.conversions import replace, symbolic_math
from hotloop._fuse.host.effects import holds_numbers
from hotloop._fuse.host.numbers import Item, Symbol, dtype_for
from hotloop._fuse.host.snapshots import Change


class Inputs(NamedTuple):
    leaves: list[tree.Leaf]  # in place of the arguments'
    symbolic: list[Symbolic]
    items: list[Change]


def substitute(
    recorder: Recorder, leaves: list[tree.Leaf], hints: Hints, undo: contextlib.ExitStack
) -> Inputs:
    """Copy the tensor arguments, and put proxies where `hints` says, until `undo` is closed.

    A symbol's formula reads from one list: the call's leaves, followed by the numbers at each
    symbolic location in turn. `runtime.matching` builds the same list for every later call.
    """
    inputs = Inputs([], [], [])
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaf = recorder.memory.argument(leaf)
        elif index in hints.arguments:
            leaf = Symbol(recorder, input_at(index), leaf)
        inputs.leaves.append(leaf)
    count = len(leaves)
    for identity, location in {**hints.numbers, **hints.items}.items():
        if identity in hints.host.objects:
            continue
        value = location.get()
        spec, held = tree.flat(value)
        if identity in hints.items:
            made = tree.build(spec, (_item(recorder, x) for x in held))
            inputs.items.append(Change(*location, made, made))
        elif holds_numbers(value):
            inputs.symbolic.append(Symbolic(location, spec, list(map(type, held))))
            symbols = [Symbol(recorder, input_at(i), x) for i, x in enumerate(held, count)]
            made, count = tree.build(spec, iter(symbols)), count + len(held)
        else:
            continue
        undo.callback(location.put, value)
        location.put(made)
    for (_, name), scope in hints.conversions.items():
        replace(name, scope, recorder.calls, undo)
    if inputs.symbolic or hints.arguments or hints.host.samples:
        undo.enter_context(symbolic_bounds(recorder))
    undo.enter_context(symbolic_math())
    recorder.arithmetic.inputs = count
    return inputs


def _item(recorder: Recorder, leaf: tree.Leaf) -> tree.Leaf:
    if isinstance(leaf, torch.Tensor):
        return leaf
    made = Item(recorder, torch.tensor(leaf, dtype=dtype_for(type(leaf)), device="cpu"))
    made._kind = type(leaf)
    return made
