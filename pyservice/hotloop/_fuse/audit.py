"""Catches a stale program: one whose function has come to do something that no guard noticed.

The guards cover the state that a step can be seen to reach, and no such search can be proved
complete. So now and then the step is recorded again, and the two recordings are compared.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding import BoundStep
from hotloop._fuse.binding.outputs import Output
from hotloop._fuse.binding.result import Interface
from hotloop._fuse.host.arithmetic import HOST, Formula
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.runtime.variant import Variant
from hotloop._fuse.source import Place

# An audit is due once a variant's calls have taken this many times as long as a recording does.
# So audits cost at most 1/75 of the time in fused calls, and ever less as the interval grows.
COST_RATIO = 75
GROWTH = 1.5


class AuditClock:
    """Counts down the seconds of calls until a variant's next audit."""

    __slots__ = ("_interval", "left")

    def __init__(self, cost: float, earlier: AuditClock | None = None) -> None:
        grown = 0.0 if earlier is None else GROWTH * earlier._interval
        self._interval: float = max(COST_RATIO * cost, grown)
        self.left = self._interval


def stale(difference: str, place: Place) -> RefusalError:
    return RefusalError(
        f"no longer does what was compiled: recorded again, {difference}",
        "It depends on state that fuse can't watch, so its recent steps may have been wrong. This "
        "call changed nothing, and the next records it anew. Pass that state as an argument.",
        place,
    )


def difference(old: Variant, new: BoundStep, numbers: Sequence[tree.Leaf]) -> str | None:
    """Say how a new recording differs from a variant, on a call with these `numbers`.

    Recordings of the same function may differ for two harmless reasons: the new one needed other
    proxies, or two step counts of an optimiser have become equal. Those are not compared.
    """
    if new.interface.script and not old.interface.script:
        return "it makes other host calls"
    counts = (old.preconditions.equal_counts, new.preconditions.equal_counts)
    groups = [[[x.data_ptr() for x in group] for group in each] for each in counts]
    if not old.hints.same_proxies(new.hints) or groups[0] != groups[1]:
        return None
    again = list(numbers[: old.preconditions.arithmetic.inputs])
    if new.preconditions.arithmetic.run(again) is not None:
        return None  # another thread has changed a number meanwhile
    pairs = zip(_facts(old.interface, numbers), _facts(new.interface, again), strict=True)
    return next((text for (text, a), (_, b) in pairs if a != b), None)


def _facts(step: Interface, numbers: Sequence[tree.Leaf]) -> Iterator[tuple[str, object]]:
    """Yield all that decides a call's outcome. Numbers go by `repr`, so that NaN equals itself."""

    def value(formula: Formula) -> str:
        return "the host's" if HOST in formula.sources else repr(formula.read(numbers))

    def outputs(made: Sequence[Output]) -> object:
        return [(x[:6], x.formula and value(x.formula)) for x in made]

    yield "it runs other operations", (step.structure, step.port_names)
    yield "it uses other tensors", {port: x.data_ptr() for port, x in step.storages.items()}
    yield "it uses another number", _values(step.constants)
    yield (
        "it uses another number",
        {k: value(x.formula) for k, x in step.numbers.items()},
    )
    yield "it uses its arguments differently", step.arguments
    yield "it returns something else", (step.result_spec, outputs(step.results))
    yield "it makes other host calls", [x.site for x in step.script.calls]
    yield "it draws from another generator", step.generator
    stores = {x.location.identity: (x.ports, x.new_spec, outputs(x.outputs)) for x in step.slots}
    yield "it stores something else", stores
    assigned = {
        location.identity: (spec, list(map(value, formulas)))
        for location, spec, formulas in step.counters.assignments
    }
    yield "it stores something else", assigned


def _values(constants: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    return {port: x.numpy().tobytes() for port, x in constants.items()}
