"""One compiled recording of a function. There is a variant for each set of preconditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from hotloop import _backend
from hotloop._fuse import tree
from hotloop._fuse.binding import BoundStep
from hotloop._fuse.binding.outputs import describe
from hotloop._fuse.binding.slots import Slot
from hotloop._fuse.host.replay import Replay
from hotloop._fuse.runtime.addresses import AddressRanges
from hotloop._fuse.runtime.gradients import FreshGradient, GradientPool
from hotloop._fuse.runtime.matching import Matcher
from hotloop._fuse.runtime.runners import NativeRunner
from hotloop._fuse.runtime.seeds import Seeds
from hotloop._fuse.runtime.xla_runners import Runner, XlaStep


class Variant:
    """It keeps the step's program, but not its graph."""

    def __init__(self, step: BoundStep, backend: _backend.Backend, threads: int | None) -> None:
        self.interface = interface = step.interface
        self.preconditions, self.report, self.hints = step.preconditions, step.report, step.hints
        self.program, self.backend = step.graph.compile(threads, backend.build), backend
        self._on_xla = None
        if not backend.on_host:
            self._on_xla = XlaStep(backend, step.graph, self.program, interface.storages)
        self.states = {name for name, port in self.program.ports.items() if port.role == "state"}
        self.static = AddressRanges(interface.storages.values())
        self.written = AddressRanges(interface.storages[port] for port in interface.written)
        self.may_use_copies = True  # until `alias_checks` finds that it doesn't
        self.matcher = Matcher(step.preconditions, interface.slots, self.static)

        buffers = {
            port: torch.zeros((), dtype=x.dtype, device="cpu")
            for port, x in interface.numbers.items()
            if port in self.program.ports
        }
        self.formulas = []
        for port, buffer in buffers.items():
            formula = interface.numbers[port].formula
            if formula.sources:
                self.formulas.append((buffer.numpy(), formula.read))
            else:
                buffer.numpy()[()] = formula.read([])
        # The ports that are bound to the same memory on every call, and the numbers that are not.
        self.step_numbers = buffers if step.hints.numbers_per_step else {}
        self.fixed = {**interface.storages, **interface.constants}
        self.fixed |= {} if self.step_numbers else buffers
        self.runner = self.new_runner(self.fixed)

        self.gradients: list[FreshGradient] = []
        self.other_stores: list[Slot] = []
        for slot in (x for x in interface.slots if x.is_stored):
            if (gradient := _fresh_gradient(slot)) is not None:
                self.gradients.append(gradient)
            else:
                self.other_stores.append(slot)
        self.pool = GradientPool(self.gradients, bool(self.program.checks))
        stores = [x.location for x in interface.counters.assignments]
        stores += [x.location for x in interface.slots if x.is_stored]
        self.stores = {id(x.snapshot.owner): x for x in stores}  # by the dict or object stored in
        self.writes_arguments = any(x.new_values for x in interface.arguments.values())
        # Whether a step leaves its preconditions true, so that `run` can take many at once.
        self.is_steady = interface.counters.is_steady and all(x.is_steady for x in interface.slots)
        self.outcomes = tuple(x.outcome for x in interface.branches)
        # Whether a step may turn out to need another variant after it has begun.
        self.is_tentative = bool(interface.script or interface.branches)
        # Whether its host calls only keep logs, so that `run` may make them after many steps.
        script = interface.script
        self.only_logs = not (
            script.before or self.outcomes or any(x.is_opaque for x in script.after)
        )
        self.replay = Replay(
            interface.script,
            self.matcher.guards,
            [x.location for x in step.preconditions.symbolic],
            {x.identity for x in stores},
            self.written.overlap,
            self.static.overlap,
        )

    def new_runner(self, fixed: Mapping[str, torch.Tensor]) -> Runner:
        if self._on_xla is None:
            return NativeRunner(self.program, fixed)
        return self._on_xla.runner(fixed)

    def seeds(self, steps: int, into: torch.Tensor | None = None) -> Seeds | None:
        """Draw the seeds of `steps` steps, if the program needs any, perhaps `into` a tensor."""
        if (port := self.program.ports.get("rng")) is None:
            return None
        return Seeds(self.interface.generator or torch.default_generator, port, steps, into)

    def changes(self, value: object) -> bool:
        """Whether a step may store in this dict or object, or write to this tensor."""
        if any(x.is_opaque for x in self.interface.script.calls):
            return True
        is_written = isinstance(value, torch.Tensor) and self.written.overlap(value)
        return is_written or id(value) in self.stores

    def set_numbers(self, numbers: Sequence[tree.Leaf]) -> None:
        """Fill the ports that depend on a call's numbers."""
        for buffer, read in self.formulas:
            buffer[()] = read(numbers)


def _fresh_gradient(slot: Slot) -> FreshGradient | None:
    if slot.key != "grad" or slot.carried:
        return None
    parameter = slot.location.snapshot.owner
    like = parameter.detach()
    fits = [x.describe() for x in slot.outputs] == [describe(like)]
    if fits and like.is_contiguous() and type(like) is torch.Tensor:
        return FreshGradient(parameter, slot.outputs[0].ports[0], like)
    return None
