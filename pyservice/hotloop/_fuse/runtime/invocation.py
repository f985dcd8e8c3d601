"""One call of a variant: binds its tensors, runs it, and leaves what eager torch would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from hotloop._bridge import Failure
from hotloop._errors import InputError
from hotloop._fuse import tree
from hotloop._fuse.binding.outputs import Output
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.capture.memory import held_as
from hotloop._fuse.host.arithmetic import Formula
from hotloop._fuse.host.numbers import dtype_for
from hotloop._fuse.host.snapshots import put_in_order
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.source import here
from hotloop._lock import to_completion

_CPU = torch.device("cpu")


class Invocation:
    """Making one changes nothing. It fills `tensors` with the ports that the variant leaves open.

    `steps` is `None` for a single step, whose arguments and results have no axis of steps. `rows`
    has each step's numbers, if they differ.
    """

    def __init__(
        self,
        variant: Variant,
        leaves: list[Any],
        match: Match,
        steps: int | None,
        rows: list[list[Any]] | None = None,
    ) -> None:
        self._variant, self._leaves, self._steps = variant, leaves, steps
        self._numbers, self.rows = match.numbers, rows or [match.numbers]
        self.tensors = dict(variant.step_numbers)
        self._written_in_slots: list[torch.Tensor] = []
        lead = () if steps is None else (steps,)
        variant.set_numbers(match.numbers)
        for port in variant.step_numbers if steps and steps > 1 else ():
            self.tensors[port] = self._column(*variant.interface.numbers[port])
        for slot, held in match.held:
            self._bind_slot(slot, held)
        self._bind_arguments(lead)
        for made in variant.interface.results:
            self._allocate(made, lead)
        for made in variant.interface.host_outputs.values():
            self._allocate(made, lead)
        self.tensors.update(zip(variant.pool.ports, variant.pool.spare().tensors, strict=True))
        for slot in variant.other_stores:
            for index, made in enumerate(slot.outputs):
                if index not in slot.carried:
                    self._allocate(made, ())

    def _column(self, formula: Formula, dtype: torch.dtype) -> torch.Tensor:
        """Return a number's value on each step."""
        values = [formula.read(x) for x in (self.rows if formula.sources else self.rows[:1])]
        return torch.tensor(values, dtype=dtype, device=_CPU).expand(self._steps or 1).contiguous()

    def _bind_slot(self, slot: Slot, held: list[Any]) -> None:
        for index, port in slot.ports.items():
            leaf = held[index]
            if not isinstance(leaf, torch.Tensor):
                leaf = torch.tensor(leaf, dtype=dtype_for(type(leaf)), device=_CPU)
            elif index in slot.carried:
                leaf = leaf.clone()
            elif port in self._variant.states:
                self._written_in_slots.append(leaf)
            self.tensors[port] = leaf

    def _bind_arguments(self, lead: tuple[int, ...]) -> None:
        variant = self._variant
        for index, (port, new_values, _, grad) in variant.interface.arguments.items():
            leaf = self._leaves[index]
            is_aliased = variant.written.overlap(leaf)
            if variant.writes_arguments or self._written_in_slots:
                is_aliased |= self._is_aliased(index, new_values is not None)
            if is_aliased:
                raise InputError(
                    "A tensor argument shares its memory with another tensor of the step, and the "
                    f"step changes one of them ({here()}). Pass a clone()."
                )
            leaf = leaf.int() if leaf.dtype == torch.uint8 else leaf
            self.tensors[port] = (leaf.clone() if leaf.is_neg() else leaf).contiguous()
            if new_values is not None:
                self._allocate(new_values, lead)
            if grad is not None:
                self._allocate(grad, ())

    def _is_aliased(self, index: int, is_written: bool) -> bool:
        """Whether an argument shares memory with another tensor, and one of the two is written."""
        variant, leaf, others = self._variant, self._leaves[index], self._written_in_slots
        if is_written:
            repeats = any(n > 1 and not s for n, s in zip(leaf.shape, leaf.stride(), strict=True))
            if repeats or variant.static.overlap(leaf):
                return True
            others = [self._leaves[i] for i in variant.interface.arguments if i != index]
            others += [self.tensors[x] for s in variant.matcher.slots for x in s.ports.values()]
        address = leaf.untyped_storage().data_ptr()
        return bool(address) and any(x.untyped_storage().data_ptr() == address for x in others)

    def _allocate(self, made: Output, lead: tuple[int, ...]) -> None:
        ports, shape, strides, dtype, device = made[:5]
        dtype = held_as(dtype)
        if len(ports) == 2:
            ids, rows = (*lead, made.rows), (*lead, made.rows, *shape[1:])
            self.tensors[ports[0]] = torch.empty(ids, dtype=torch.int64, device=device)
            self.tensors[ports[1]] = torch.empty(rows, dtype=dtype, device=device)
        elif ports and lead:
            self.tensors[ports[0]] = torch.empty((*lead, *shape), dtype=dtype, device=device)
        elif ports:
            self.tensors[ports[0]] = torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def run(self) -> Failure | None:
        """Take the steps. However that ends, Python is left as after those that were done."""
        variant, steps = self._variant, self._steps or 1
        runner = variant.runner
        runner.reset()
        if (seeds := variant.seeds(steps)) is not None:
            self.tensors["rng"] = seeds.values
        try:
            return runner.run(steps, self.tensors)
        finally:
            to_completion(self._write_back, runner.done, runner.complete)
            if seeds is not None and runner.done < steps:
                seeds.keep_only(runner.done)

    def _write_back(self, done: int, complete: bool) -> None:
        """`complete` says that the last step done put out its gradients and stored tensors."""
        if not done:
            return
        variant, interface = self._variant, self._variant.interface
        torch.autograd.graph.increment_version([*interface.changed, *self._written_in_slots])
        for assignment in interface.counters.assignments:
            assignment.apply(self.rows[min(done, len(self.rows)) - 1])
        for parameter, port, _ in variant.gradients:
            parameter.grad = self.tensors[port] if complete else None
        for slot in variant.other_stores:
            self._store(slot, complete)
        put_in_order(interface.new_keys)
        for index, (_, new_values, takes_grad, grad) in interface.arguments.items():
            leaf = self._leaves[index]
            if new_values is not None:
                part = ... if self._steps is None else slice(done)
                leaf.detach()[part] = self.tensors[new_values.ports[0]][part]
            if takes_grad and self._steps is None:
                leaf.requires_grad = True
                leaf.grad = None if grad is None else self.make(grad)

    def _store(self, slot: Slot, complete: bool) -> None:
        if complete or len(slot.carried) == len(slot.outputs):
            slot.location.put(self.stored(slot))
        elif slot.key == "grad":  # an earlier call's would pass for this one's
            slot.location.put(None)
        elif slot.carried:
            held = tree.flat(slot.location.get()).leaves
            for index in slot.carried:
                held[index] = self._stored_leaf(slot, index)
            slot.location.put(tree.build(slot.spec, iter(held)))

    def stored(self, slot: Slot) -> object:
        """Return what the step leaves in a slot that it stores to."""
        assert slot.new_spec is not None
        leaves = (self._stored_leaf(slot, i) for i in range(len(slot.outputs)))
        return tree.build(slot.new_spec, leaves)

    def _stored_leaf(self, slot: Slot, index: int) -> Any:
        made = slot.outputs[index]
        if index in slot.carried:
            made = made._replace(ports=(slot.ports[index],))
        return self.make(made)

    def make(self, made: Output) -> Any:
        """Return the tensor or number that `made` describes, for a single step."""
        if made.formula is not None:
            return made.formula.read(self._numbers)
        tensor = self.tensors[made.ports[0]]
        if len(made.ports) == 2:
            return _sparse(tensor, self.tensors[made.ports[1]], made.shape)
        return tensor.to(made.dtype) if made.number is None else tensor.item()

    def each_step(self, made: Output, steps: int) -> Sequence[object]:
        """Return an output's tensor or number on each of the first `steps` steps."""
        stacked = self.tensors[made.ports[0]][:steps]
        return stacked.to(made.dtype).unbind() if made.number is None else stacked.tolist()

    def result(self) -> tree.Flat:
        """Return the function's result. Over several steps, its numbers become tensors too."""
        interface, steps = self._variant.interface, self._steps
        if steps is None:
            return tree.Flat(interface.result_spec, list(map(self.make, interface.results)))
        return tree.Flat(interface.result_spec, [self._stacked(x) for x in interface.results])

    def _stacked(self, made: Output) -> torch.Tensor:
        if made.number is not None:
            dtype = dtype_for(made.number)
            dtype = self._variant.interface.float_dtype if dtype.is_floating_point else dtype
            if made.formula is not None:
                return self._column(made.formula, dtype)
            return self.tensors[made.ports[0]].to(_CPU, dtype)
        if len(made.ports) == 2:
            pairs = zip(*(self.tensors[port] for port in made.ports), strict=True)
            return torch.stack([_sparse(ids, rows, made.shape) for ids, rows in pairs])
        return self.tensors[made.ports[0]].to(made.dtype)


def _sparse(ids: torch.Tensor, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if ids.numel() and ids.min() < 0:  # the program marks the rows that it merged into others
        ids, rows = ids[ids >= 0], rows[ids >= 0]
    return torch.sparse_coo_tensor(ids[None], rows, shape, check_invariants=False)
