"""Finishes a capture's graph with its states and outputs, and says how calls connect to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Set

import numpy as np
import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.aliases import find_aliases
from hotloop._fuse.binding.counters import find_counters, held_branch, require_guarded
from hotloop._fuse.binding.outputs import Output, is_dense, output, tensor_of
from hotloop._fuse.binding.result import Argument, BoundStep, Interface, Preconditions, Report
from hotloop._fuse.binding.script import finish_script, host_objects
from hotloop._fuse.binding.slot_binder import SlotBinder
from hotloop._fuse.capture import Capture
from hotloop._fuse.capture.hints import RetryError, by_identity
from hotloop._fuse.capture.memory import Block, Memory, storage_id
from hotloop._fuse.host import effects
from hotloop._fuse.host.numbers import Item
from hotloop._fuse.host.snapshots import Change, ContentSnapshot, TensorSnapshot
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError


def bind(capture: Capture) -> BoundStep:
    """Complete the capture's graph. It can't be bound a second time.

    Raises:
        RetryError: The step must be captured again, with other hints or now that a cache is full.
        RefusalError: A call could not leave what the function leaves.
    """
    memory, graph = capture.memory, capture.graph
    assignments, stores = effects.classify(capture.host)
    counters = find_counters(capture, assignments)
    script, handed = finish_script(capture, [*assignments, *stores])
    stored = tree.flat([x.new for x in stores]).leaves
    _mark_handed_on(memory, [*capture.result.leaves, *stored, *handed.values()])
    changes = _slot_changes(capture, stores)
    walk = _guarded_walk(capture, changes)
    require_guarded(assignments, walk)
    static = _static_storages(capture, walk)

    binder = SlotBinder(memory, changes, static)
    arguments = _arguments(capture)
    results = _results(capture)
    host_outputs = {key: _add_output(memory, x, f"host.{key}") for key, x in handed.items()}
    updated = _update_states(memory, binder.replaced)
    live = graph.reads(binder.stored_values()) | updated
    slots = binder.finish(live)
    _require_guarded(memory, live, static, binder.dynamic)
    _require_one_name(capture, live, walk)

    key = graph.key()
    ports = set(key.names)
    blocks = {
        storage: block
        for storage, block in memory.blocks.items()
        if block.kind == "outside" and block.port in ports and block not in binder.dynamic
    }
    reached = [
        (snapshot, blocks[storage_id(snapshot.owner)])
        for snapshot in walk.tensors.values()
        if is_dense(snapshot.owner) and storage_id(snapshot.owner) in blocks
    ]
    pinned_grads = [x.pinned[0] for x in slots if x.key == "grad" and x.pinned]
    constants = {name: torch.from_numpy(x) for name, x in graph.numbers().items()}
    news = (change.new for change in changes)
    interface = Interface(
        structure=key[:3],
        port_names=key.names,
        storages={str(block.port): block.tensor() for block in blocks.values()},
        written=frozenset(str(block.port) for block in blocks.values() if block.written),
        changed=(*(x.owner for x, block in reached if block.written), *pinned_grads),
        constants={**constants, **capture.draw_inputs},
        numbers=capture.numbers.inputs,
        arguments=arguments,
        result_spec=capture.result.spec,
        results=results,
        slots=slots,
        counters=counters,
        aliases=find_aliases(_inputs(capture), zip(slots, news, strict=True), static),
        generator=capture.generator,
        gpus=tuple(sorted({str(x.device) for x in memory.blocks.values()} - {"cpu"})),
        float_dtype=_float_dtype(capture, walk),
        script=script,
        host_tensors=tuple(formula for formula, _ in capture.script.tensors),
        host_outputs=host_outputs,
        branches=capture.branches,
        new_keys=capture.host.new_keys,
    )
    paths: dict[str, str] = {}
    for snapshot, block in reached:
        paths.setdefault(str(block.port), snapshot.path)
    paths |= {port: slot.path for slot in slots for port in slot.ports.values()}
    report = Report(
        capture.operations,
        capture.optimisers.steps,
        paths,
        capture.loses_history,
        held_branch(capture),
    )
    # Another way through the step may store nothing there, and must not guard what this one left.
    kept = by_identity(x.location for x in stores if not isinstance(x.snapshot, TensorSnapshot))
    hints = dataclasses.replace(
        capture.hints,
        proven=capture.hints.proven | capture.hints.user_symbols,
        tensors={**capture.hints.tensors, **kept},
    )
    capture.host.walk.finish()
    walk.finish()
    return BoundStep(graph, interface, _preconditions(capture, walk), report, hints)


def _mark_handed_on(memory: Memory, leaves: list[tree.Leaf]) -> None:
    """Returning or storing a tensor is a use of it, though no operation saw it."""
    for leaf in filter(is_dense, map(tensor_of, leaves)):
        memory.read(leaf)
        memory.used.add(id(leaf))


def _slot_changes(capture: Capture, stores: list[Change]) -> list[Change]:
    """List every slot: where the step stores, and where the caller or an earlier step may have.

    The second kind is given as a change from a value to itself.
    """
    walk, hints = capture.host.walk, capture.hints
    changes = [x for x in capture.numbers.items if id(x.snapshot.owner) in walk.owners]
    for location in hints.tensors.values():
        value = location.get()
        if _is_plain(value) and id(location.snapshot.owner) in walk.owners:
            changes.append(Change(*location, value, value))
    for snapshot in walk.tensors.values():
        grad = snapshot.grad
        if grad is not None and not grad.is_sparse and capture.memory.knows(grad):
            changes.append(Change(snapshot, "grad", grad, grad))
    for change in stores:
        # Where an item replaces a number, the next step reads that item, so it needs a proxy too.
        had_numbers = not all(map(torch.is_tensor, tree.flat(change.old).leaves))
        has_items = Item in map(type, tree.flat(change.new).leaves)
        if had_numbers and has_items and change.location.identity not in hints.items:
            items = {**hints.items, change.location.identity: change.location}
            raise RetryError(dataclasses.replace(hints, items=items))
    return list({x.location.identity: x for x in [*changes, *stores]}.values())


def _is_plain(value: object) -> bool:
    """Whether it is a tensor that takes no gradients, or a tuple of such."""
    if isinstance(value, tuple) and tree.has_children(value):
        return bool(value) and all(map(_is_plain, value))
    return type(value) is torch.Tensor and not value.requires_grad and is_dense(value)


def _guarded_walk(capture: Capture, slots: list[Change]) -> StateWalk:
    """Walk the restored state again, without the locations that have guards of their own."""
    walk = capture.host.walk
    return walk.again(
        [
            *host_objects(capture),
            *(change.location.identity for change in slots),
            *(symbolic.location.identity for symbolic in capture.numbers.symbolic),
            *((tensor, "grad") for tensor in walk.tensors),
        ]
    )


def _static_storages(capture: Capture, walk: StateWalk) -> set[int]:
    """Return the ids of the storages that the guards keep in place."""
    tensors = (x.owner for x in walk.tensors.values() if "data" not in x.skipped)
    static = set(map(storage_id, filter(is_dense, tensors)))
    blocks = capture.memory.blocks
    if any(blocks[x].kind != "outside" for x in static & blocks.keys()):
        raise RetryError(capture.hints)  # a cache has kept a tensor that the step made
    return static


def _add_output(memory: Memory, leaf: tree.Leaf, port: str, final: bool = False) -> Output:
    made, values = output(memory, leaf, port, False)
    for name, value in zip(made.ports, values, strict=True):
        memory.graph.output(name, value, final)
    return made


def _inputs(capture: Capture) -> list[tree.Leaf]:
    return [*capture.inputs, *(tensor for _, tensor in capture.script.tensors)]


def _arguments(capture: Capture) -> dict[int, Argument]:
    memory, arguments = capture.memory, {}
    for index, leaf in enumerate(_inputs(capture)):
        if not isinstance(leaf, torch.Tensor):
            continue
        block = memory.block(leaf)
        if block.kind != "argument" or leaf.shape != block.shape or not leaf.is_contiguous():
            raise RefusalError(
                "reshapes or replaces an argument in place",
                "Write `x = x.unsqueeze(0)` in place of `x.unsqueeze_(0)`, and so on.",
                capture.definition,
            )
        values = _add_output(memory, leaf, f"argument.{index}") if block.written else None
        takes_grad = leaf.requires_grad and leaf.is_leaf
        grad = leaf.grad if takes_grad else None
        made = None if grad is None else _add_output(memory, grad, f"grad.{index}", final=True)
        arguments[index] = Argument(str(block.port), values, takes_grad, made)
    return arguments


def _results(capture: Capture) -> tuple[Output, ...]:
    spec, leaves = capture.result
    results = tuple(_add_output(capture.memory, x, f"out.{i}") for i, x in enumerate(leaves))
    for value in effects.new_objects(capture.host, spec):
        raise RefusalError(
            f"returns a new {type(value).__name__}",
            "Return tensors and numbers, in tuples, lists, dicts or dataclasses.",
            capture.definition,
        )
    return results


def _update_states(memory: Memory, replaced: Set[Block]) -> set[str]:
    """Make each storage that the step wrote in place a state of the graph. Return their ports."""
    ports = set()
    for block in memory.blocks.values():
        if block.kind == "outside" and block.written and block not in replaced:
            value = memory.whole(block) if block.words is None else block.words
            memory.graph.update(str(block.port), value)
            ports.add(str(block.port))
    return ports


def _live_blocks(memory: Memory, live: Set[str]) -> dict[int, Block]:
    blocks = memory.blocks.items()
    return {key: x for key, x in blocks if x.kind == "outside" and x.port in live and x.nbytes}


def _require_guarded(memory: Memory, live: Set[str], static: Set[int], dynamic: Set[Block]) -> None:
    """The program keeps each tensor's address, so a guard must notice if one is replaced."""
    for key, block in _live_blocks(memory, live).items():
        if key not in static and block not in dynamic:
            raise RefusalError(
                "uses a tensor that can't be watched for replacement",
                "Keep it in an attribute or a variable, or pass it as an argument.",
                block.place,
            )


def _require_one_name(capture: Capture, live: Set[str], walk: StateWalk) -> None:
    """The graph takes storages to be separate, so none that is written may overlap another."""
    blocks = _live_blocks(capture.memory, live).values()
    ranges: list[tuple[int, int, Block | None]] = [
        (x.storage.data_ptr(), x.storage.data_ptr() + x.nbytes, x) for x in blocks
    ]
    arrays = [x.owner for x in walk.snapshots if isinstance(x, ContentSnapshot)]
    for array in (*arrays, *(x.get() for x in host_objects(capture).values())):
        if isinstance(array, np.ndarray) and array.size:
            ranges.append((*np.lib.array_utils.byte_bounds(array), None))
    ranges.sort(key=lambda x: x[0])
    # In this order, a range overlaps another if an earlier one reaches it, or it reaches the next.
    reach = 0
    for at, (start, end, block) in enumerate(ranges):
        overlaps = start < reach or (at + 1 < len(ranges) and ranges[at + 1][0] < end)
        if overlaps and block is not None and block.written:
            raise RefusalError(
                "changes memory that it also reaches through a NumPy array or another storage",
                "Use one tensor, and views of it, for that memory.",
                block.place,
            )
        reach = max(reach, end)


def _float_dtype(capture: Capture, walk: StateWalk) -> torch.dtype:
    leaves = [*(x.owner for x in walk.tensors.values()), *capture.arguments.leaves]
    wide = any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in leaves)
    return torch.float64 if wide else torch.get_default_dtype()


def _preconditions(capture: Capture, walk: StateWalk) -> Preconditions:
    return Preconditions(
        modes=capture.modes,
        walk=walk,
        constant_arguments=tuple(
            (index, leaf)
            for index, leaf in enumerate(capture.arguments.leaves)
            if not isinstance(leaf, torch.Tensor) and index not in capture.hints.arguments
        ),
        symbolic=capture.numbers.symbolic,
        arithmetic=capture.numbers.arithmetic,
        equal_counts=capture.optimisers.equal_counts,
        host_objects=tuple((x, type(x.get())) for x in host_objects(capture).values()),
    )
