"""Takes a step twice, compiled and eagerly, and raises if they differ by more than rounding.

The reference is plain eager torch, with no mode or hook of ours, since a fault in those would
otherwise be on both sides. So the program adapts to it: it runs on copies of the state, and is
given the random numbers that eager torch is about to draw, which a rehearsal finds out.

The eager step is kept, with two exceptions. Turning `verify` on must not change a run's random
numbers. So a step that draws is undone once it has passed, and taken by the program with its own.
So is a step with host calls, since the eager one has made none of them (`replaying`).
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from hotloop._bridge import Failure
from hotloop._errors import HotloopError
from hotloop._fuse import tree
from hotloop._fuse.cache import Lookup, VariantCache
from hotloop._fuse.capture import kernels
from hotloop._fuse.capture.aten import Operation, tensors_in
from hotloop._fuse.capture.draws import USE_GIVEN_DRAWS, PrivateDraws, given_draw
from hotloop._fuse.capture.interrupts import Interrupts
from hotloop._fuse.capture.memory import storage_id
from hotloop._fuse.capture.optimisers import PendingState
from hotloop._fuse.debug.differences import Difference, Outcome, compare
from hotloop._fuse.debug.rehearsal import Checkpoint, rehearse
from hotloop._fuse.debug.replaying import replaying
from hotloop._fuse.debug.twin import Twin
from hotloop._fuse.executor import Executor
from hotloop._fuse.host.arithmetic import HOST
from hotloop._fuse.host.guards import modes
from hotloop._fuse.host.rewinding import Bookmark
from hotloop._fuse.host.script import MOST_TRIES, Tape
from hotloop._fuse.refusal import step_failed
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.tentative import took_other_branch
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.source import first_line, warn
from hotloop._lock import to_completion

# A sum of n terms in another order moves by about √n units in the last place.
TWIN_ULPS = (4, 16, 64)

States: TypeAlias = dict[str, torch.Tensor]


class _Draws(NamedTuple):
    values: list[torch.Tensor]
    source: PrivateDraws


class _CheckError(Exception):
    """The program's check has failed, before the eager step was taken."""

    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self.failure = failure


def verified_step(executor: Executor, arguments: tree.Flat, containers: Sequence[object]) -> object:
    tape = Tape()
    try:
        step = _passed(executor.cache, arguments, containers, tape)
    except BaseException as error:
        tape.abandon(error)
        raise
    if not (step.draws_numbers or step.has_host_calls):
        return step.result().build()
    Interrupts().hold(step.undo)
    if not step.has_host_calls:
        return executor.step(arguments, containers)
    tape.branches, tape.rejected = (), []  # the program's own draws may take it another way
    return executor.resume(arguments, containers, tape)


def _passed(
    cache: VariantCache, arguments: tree.Flat, containers: Sequence[object], tape: Tape
) -> _Verification:
    """Find the variant that fits the step, and compare it with an eager step."""
    for _ in range(MOST_TRIES):
        pending = PendingState()
        try:
            entry, match = cache.find(Lookup(arguments, False, modes(), pending, tape))
            variant = entry.variant
            alias_checks.require_unchanged(variant, containers)
            if (variant.interface.script or tape.calls) and not _fits(cache, variant, match, tape):
                continue
            # Eager torch makes its own optimiser state.
            made = [mapping[key] for mapping, key, _ in pending.items]
            step = _Verification(cache, variant, arguments, match, made, tape)
        finally:
            to_completion(pending.remove)
        try:
            step.take()
            return step
        except _CheckError as failed:
            if not took_other_branch(variant, failed.failure, tape):
                raise step_failed(cache.name, failed.failure.message) from None
    raise tape.fits_none()


def _fits(cache: VariantCache, variant: Variant, match: Match, tape: Tape) -> bool:
    """Make the host calls that come before the program. Return whether they go as recorded."""
    tape.bookmarks.append(Bookmark.at(variant.hints.host.objects.values()))
    try:
        reason = variant.replay.before(match.numbers, tape)
    finally:
        tape.undo()
        if variant.replay.surprises:
            cache.learn(variant)
    if reason is not None:
        tape.reject(variant, reason)
    return reason is None


class _Verification:
    _before: Checkpoint

    def __init__(
        self,
        cache: VariantCache,
        variant: Variant,
        arguments: tree.Flat,
        match: Match,
        new_state: list[object],
        tape: Tape,
    ) -> None:
        self._name, self._function = cache.name, cache.function
        self._variant, self._arguments, self._walk = variant, arguments, variant.preconditions.walk
        interface = variant.interface
        self.has_host_calls = bool(interface.script)
        if self.has_host_calls:
            self._function = replaying(cache.function, variant, tape)
        # What the host has yet to make of the program's values can't be compared.
        self._has_result = not any(
            x.formula and HOST in x.formula.sources for x in interface.results
        )
        self._given = {i: x for i, x in interface.arguments.items() if i < len(arguments.leaves)}
        leaves = [*arguments.leaves, *(x.read(match.numbers) for x in interface.host_tensors)]
        self._invocation = Invocation(variant, leaves, match, None)
        bound = variant.fixed | self._invocation.tensors
        self._states = {port: bound[port].detach() for port in sorted(variant.states)}
        self._written = [*self._states.values()]
        self._written += tensors_in([held[i] for slot, held in match.held for i in slot.written])
        taken = self._given.items()
        self._written += tensors_in([arguments.leaves[i] for i, x in taken if x.new_values])
        self._given_grads = list(
            tensors_in([arguments.leaves[i] for i, x in taken if x.takes_grad])
        )
        self.draws_numbers = USE_GIVEN_DRAWS in variant.interface.constants
        self._draws = _Draws([], PrivateDraws())
        # A carried value is compared where the step stores it.
        carried = {slot.ports[i] for slot in variant.interface.slots for i in slot.carried}
        new = set(map(storage_id, tensors_in(new_state)))
        self._compared = [
            port
            for port, x in self._states.items()
            if port not in carried and storage_id(x) not in new
        ]

    def take(self) -> None:
        """Take the eager step, and raise unless the program agrees with it."""
        # cuDNN rounds to TF32, and it and fused attention draw where no dispatch mode can see.
        with kernels.plain() if self._variant.interface.gpus else contextlib.nullcontext():
            self._take()

    def _take(self) -> None:
        given = self._arguments.with_tensors(lambda x: x.detach().clone())
        self._before = Checkpoint(self._walk, self._written)
        start = self._named({port: x.clone() for port, x in self._states.items()})
        if self.draws_numbers:
            rehearse(self._function, self._arguments, self._walk, self._keep_draws, lambda *_: None)
        ours = self._run_program(self._draws.values)
        args, kwargs = self._arguments.build()
        eager = self._outcome(self._arguments, self._function(*args, **kwargs))
        differences = compare(ours, eager, start)
        if differences and not self._draws.source.matches_generators():
            warn(f"A step of {self._name}() wasn't verified: another thread drew random numbers.")
        elif differences and (
            left := Interrupts().hold(lambda: self._unexplained(differences, given))
        ):
            end = "The eager step has been kept."
            if self.has_host_calls:
                Interrupts().hold(self.undo)
                end = "No step was taken, but its first host calls stand."
            raise self._error(
                f"gives another {left[0].name} when compiled than eagerly: {left[0]}. {end}"
            )

    def result(self) -> tree.Flat:
        return self._invocation.result() if self._has_result else tree.flat(None)

    def undo(self) -> None:
        self._before.restore()
        self._draws.source.rewind_generators()
        for tensor in self._given_grads:
            tensor.grad, tensor.requires_grad = None, False

    def _keep_draws(self, operation: Operation) -> object:
        result = self._draws.source.run(operation)
        if operation.is_random:
            self._draws.values.extend(x.detach().clone() for x in tensors_in(result))
        return result

    def _run_program(self, draws: list[torch.Tensor]) -> Outcome:
        variant, invocation = self._variant, self._invocation
        tensors, ports = invocation.tensors, variant.program.ports
        tensors |= {port: x.clone() for port, x in self._states.items()}
        tensors |= {given_draw(i): x.contiguous() for i, x in enumerate(draws)}
        tensors[USE_GIVEN_DRAWS] = torch.ones((), dtype=torch.bool, device="cpu")
        for name in (x for x in ports if x.startswith("draw.")):
            if name not in tensors or tensors[name].shape != variant.fixed[name].shape:
                raise self._error("draws other random numbers when compiled. No step was taken.")
        if "rng" in ports:  # its own draws go unused
            tensors["rng"] = torch.zeros((1, *ports["rng"].shape), dtype=torch.int64, device="cpu")
        fixed = {port: x for port, x in variant.fixed.items() if port not in self._states}
        if failure := variant.new_runner(fixed).run(1, tensors):
            raise _CheckError(failure)

        outcome = {"result": self.result(), **self._named(tensors)}
        for slot in (x for x in variant.interface.slots if x.is_stored):
            outcome[f"`{slot.path}`"] = tree.flat(invocation.stored(slot))
        for index, (_, values, _, grad) in self._given.items():
            if made := [x for x in (values, grad) if x is not None]:
                outcome[f"argument {index}"] = tree.flat(list(map(invocation.make, made)))
        return outcome

    def _named(self, states: States) -> Outcome:
        paths = self._variant.report.paths
        return {f"`{paths.get(x, x)}`": tree.flat(states[x]) for x in self._compared}

    def _outcome(self, arguments: tree.Flat, result: object) -> Outcome:
        """Copy what an eager step has just left."""
        interface = self._variant.interface
        opaque = set(map(id, tree.objects(interface.result_spec)))
        outcome = {
            "result": tree.flat(result if self._has_result else None, lambda x: id(x) not in opaque)
        }
        outcome |= self._named(self._states)
        for slot in (x for x in interface.slots if x.is_stored):
            outcome[f"`{slot.path}`"] = tree.flat(slot.location.get())
        for index, (_, values, _, grad) in self._given.items():
            leaf = arguments.leaves[index]
            assert isinstance(leaf, torch.Tensor)
            if left := [leaf] * (values is not None) + ([] if grad is None else [leaf.grad]):
                outcome[f"argument {index}"] = tree.flat(left)
        return {name: x.with_tensors(lambda t: t.detach().clone()) for name, x in outcome.items()}

    def _unexplained(self, differences: list[Difference], arguments: tree.Flat) -> list[Difference]:
        """Go back to before the step, and let twins show how much rounding can explain.

        A twin is measured against an undisturbed rehearsal, and not against the eager step. A
        fault of our own modes then can't pass for rounding.
        """

        def twin(ulps: int) -> Outcome:
            run = Twin(ulps, self._draws.values).run
            return rehearse(self._function, arguments, self._walk, run, self._outcome)

        after = Checkpoint(self._walk, self._written)
        try:
            self._before.restore()
            undisturbed = twin(0)
            for disturbed in map(twin, TWIN_ULPS):
                differences = [x.allowing(disturbed, undisturbed) for x in differences]
                if not (differences := [x for x in differences if not x.is_rounding]):
                    break
            return differences
        finally:
            after.restore()

    def _error(self, what: str) -> HotloopError:
        return HotloopError(
            f"{self._name}() ({first_line(self._function)}) {what} Unless the step depends on "
            "state that fuse can't watch, this is a fault in hotloop: please report it."
        )
