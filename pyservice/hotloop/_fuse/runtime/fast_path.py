"""Generates, for a variant that is called again, straight-line code that takes a single step.

It does what `Matcher` and `Invocation` do, for calls whose arguments are like those of an earlier
one. Anything else it turns away, having changed nothing, and that call takes the general way.
"""

from __future__ import annotations

import functools
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotloop._bridge import Failure, RawCall
from hotloop._fuse import tree
from hotloop._fuse.binding.aliases import Holder
from hotloop._fuse.binding.outputs import Output
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.arithmetic import HOST, expression
from hotloop._fuse.host.codegen import Function
from hotloop._fuse.host.guards import layout_check
from hotloop._fuse.host.snapshots import Identity, put_in_order
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.runners import NativeRunner
from hotloop._fuse.runtime.variant import Variant

# Takes the leaves, with the host's tensors after them, and the step's numbers. Returns the leaves
# of the result, or `None` if the tensors need a closer look. It fills the host's registers.
Take = Callable[[Sequence[Any], list[Any]], list[Any] | Failure | None]
Stored = dict[Identity, list[str]]  # for each slot, expressions for the leaves that it is given


class FastPath:
    """Serves the calls of `variant` whose leaves are like `leaves`, which must be `are_plain`."""

    def __init__(self, variant: Variant, leaves: Sequence[Any]) -> None:
        self.variant, self._count = variant, len(leaves)
        code = Function("leaves")
        code.require(f"len(leaves) == {len(leaves)}")
        _require_like(code, leaves, 0)
        variant.matcher.write(code, len(leaves))
        # Returns the step's numbers if the call fits, but for any slots that the program reads.
        self.match: Callable[[Sequence[Any]], list[Any] | None] = code.finish()
        self.take: Take | None = None
        self._is_simple = _is_simple(variant)
        if not variant.interface.host_tensors:
            self.prepare(leaves)

    def prepare(self, leaves: Sequence[Any]) -> None:
        """Make `take`, if the step is of that kind. `leaves` include the host's tensors."""
        if self._is_simple and are_plain(leaves):
            self.take = _write_take(self.variant, leaves, self._count)
        self._is_simple = False


def are_plain(leaves: Sequence[Any]) -> bool:
    """Whether they are numbers, and tensors whose memory a program can read as it is."""
    return all(
        type(x) is torch.Tensor
        and x.layout == torch.strided
        and x.dtype != torch.uint8
        and x.is_contiguous()
        and not x.is_neg()
        for x in leaves
        if type(x) not in tree.NUMBERS
    )


def _is_simple(variant: Variant) -> bool:
    """Whether a step reads no slot, changes no argument, and makes only dense tensors."""
    interface, ports = variant.interface, variant.program.ports
    outputs = [*interface.results, *interface.host_outputs.values()]
    made = [*outputs, *(x for slot in variant.other_stores for x in slot.outputs)]
    return (
        not (variant.matcher.binds_slots or any(x.carried for x in variant.other_stores))
        and all(len(x.ports) < 2 and x.dtype != torch.uint8 for x in made)
        and all(port in ports for x in made for port in x.ports)
        and not any(x.formula and HOST in x.formula.sources for x in outputs)
        and not any(any(x[1:]) for x in interface.arguments.values())
    )


def _require_like(code: Function, leaves: Sequence[Any], start: int) -> None:
    tensors = {i: x for i, x in enumerate(leaves) if i >= start and type(x) is torch.Tensor}
    if tensors:
        listed = ", ".join(f"leaves[{i}]" for i in tensors)
        code.require(f"{code(layout_check(list(tensors.values())))}({listed})")
    for index in sorted(set(range(start, len(leaves))) - tensors.keys()):
        code.require(f"type(leaves[{index}]) is {code(type(leaves[index]))}")


def _write_take(variant: Variant, leaves: Sequence[Any], matched: int) -> Take | None:
    """The first `matched` leaves have been checked already."""
    interface, code = variant.interface, Function("leaves, numbers")
    # With a call of its own, an address that stays the same needs binding only once.
    runner = variant.runner.twin() if isinstance(variant.runner, NativeRunner) else None
    bound_once: dict[str, torch.Tensor] = {}  # for XLA, which takes tensors and not addresses
    if runner is None:
        code.add(f"given = {code(bound_once)}.copy()")
    words = variant.program.words
    if variant.preconditions.modes[5]:  # torch function modes
        code.enter(f"with {code(torch_function_off)}():")

    unbound = words.keys() - variant.fixed.keys()

    def bind(port: str, address: str, tensor: str) -> None:
        unbound.discard(port)
        if runner is None:
            code.add(f"given[{code(port)}] = {tensor}")
        else:
            code.add(f"{code(runner.words)}[{words[port]}] = {address}")

    def bind_once(port: str, tensor: torch.Tensor) -> None:
        unbound.discard(port)
        bound_once[port] = tensor
        if runner is not None:
            code(tensor)  # keeps it alive
            runner.words[words[port]] = tensor.data_ptr()

    _require_like(code, leaves, matched)
    for index, argument in interface.arguments.items():
        code.add(f"address = leaves[{index}].data_ptr()")
        if edges := variant.written.edges_for(leaves[index].nbytes):
            code.require(f"not {code(bisect)}({code(edges)}, address) & 1")
        if argument.port in words:
            bind(argument.port, "address", f"leaves[{index}]")
    for buffer, read in variant.formulas:
        code.add(f"{code(buffer)}[()] = {expression(code, read)}")
    for port, tensor in variant.step_numbers.items():
        bind_once(port, tensor)

    # Inductor's allocator, which skips torch's dispatcher.
    empty: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

    def allocate(made: Output, name: str) -> str:
        """Bind an output, and return an expression for its value after the step."""
        if made.formula is not None:
            return expression(code, made.formula.read)
        layout = tuple(made.shape), made.strides, made.dtype
        new = empty if made.device.type == "cpu" else functools.partial(_empty_on, made.device)
        if made.number is not None:
            bind_once(made.ports[0], kept := new(*layout))
            return f"{code(kept.numpy() if kept.is_cpu else kept)}.item()"
        code.add(f"{name} = {code(new)}({', '.join(map(code, layout))})")
        bind(made.ports[0], f"{name}.data_ptr()", name)
        return name

    results = [allocate(x, f"result{i}") for i, x in enumerate(interface.results)]
    registers = {key: allocate(x, f"output{key}") for key, x in interface.host_outputs.items()}
    stored = {
        slot.location.identity: [allocate(x, f"stored{i}_{j}") for j, x in enumerate(slot.outputs)]
        for i, slot in enumerate(variant.other_stores)
    }
    if variant.gradients:
        bound = f"{code([None])}[0]"
        code.add(f"buffers, is_new = {code(variant.pool.take)}()")
        is_moved = f"(addresses := buffers.addresses) is not {bound}"
        code.enter(f"if {is_moved} or {runner is None}:")
        code.add(f"{bound} = None")
        for index, port in enumerate(variant.pool.ports):
            bind(port, f"addresses[{index}]", f"buffers.tensors[{index}]")
        code.add(f"{bound} = addresses")
        code.leave()
    if (rng := variant.program.ports.get("rng")) is not None:
        bind_once("rng", kept := torch.empty((1, *rng.shape), dtype=torch.int64, device="cpu"))
        code.add(f"seeds = {code(variant.seeds)}(1, {code(kept)})")
    _write_step(code, variant, runner, _writes(code, variant, stored))
    _write_copies(code, variant, stored)
    code.add(*(f"numbers[-1][{key}] = {value}" for key, value in registers.items()))
    code.add(f"return [{', '.join(results)}]")
    # Such a port would keep the address of an earlier call's tensor, which may be gone.
    return None if unbound else code.finish()


def _empty_on(device: torch.device, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _write_step(
    code: Function, variant: Variant, runner: RawCall | None, writes: list[str]
) -> None:
    """Run the program, and then do what `Invocation._write_back` does, `to_completion`."""
    seeds = ["seeds.keep_only(0)"] * ("rng" in variant.program.ports)
    if runner is None:
        once, done = f"{code(variant.runner.run)}(1, given)", f"{code(variant.runner)}.done"
    else:
        once, done = f"{code(runner.once)}()", f"{code(runner.words)}[{runner.DONE}]"
    if not writes and not seeds:
        code.add(f"failure = {once}")
    else:
        code.add(f"{done} = 0", "try:", f" failure = {once}")
        code.add(f" if {done}:", *(f"  {x}" for x in writes or ["pass"]))
        code.add("except BaseException:", f" if {done}:", *(f"  {x}" for x in writes or ["pass"]))
        code.add(*(f" else: {x}" for x in seeds), " raise")
    code.add("if failure is not None:", *(f" {x}" for x in seeds), " return failure")


def _write_copies(code: Function, variant: Variant, stored: Stored) -> None:
    """Do what `alias_checks.remember` does, with the tensors at hand."""

    def tensor(holder: Holder) -> str:
        if holder.slot is not None:
            return stored[holder.slot.location.identity][holder.at]
        return f"leaves[{holder.at}]" if holder.view is None else code(holder.view)

    for pair in variant.interface.aliases:
        with_holders = code(functools.partial(alias_checks.remember_pair, *pair))
        code.add(f"{with_holders}({', '.join(map(tensor, pair))})")


def _writes(code: Function, variant: Variant, stored: Stored) -> list[str]:
    interface, lines = variant.interface, []
    if interface.changed:
        lines.append(f"{code(torch._C._increment_version)}({code(interface.changed)})")
    for assignment in interface.counters.assignments:
        (snapshot, key), spec, formulas = assignment
        if spec == tree.LEAF:
            lines.append(f"{code(snapshot.put)}({code(key)}, {expression(code, formulas[0].read)})")
        else:
            lines.append(f"{code(assignment.apply)}(numbers)")
    if variant.gradients:
        lines.append(f"if is_new: {code(variant.pool.assign)}(buffers)")
    for slot in variant.other_stores:
        leaves = ", ".join(stored[slot.location.identity])
        value = f"{code(tree.build)}({code(slot.new_spec)}, iter([{leaves}]))"
        lines.append(f"{code(slot.location.put)}({value})")
    if interface.new_keys:
        lines.append(f"{code(put_in_order)}({code(interface.new_keys)})")
    return lines
