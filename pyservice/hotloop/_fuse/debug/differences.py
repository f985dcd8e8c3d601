"""Measures how two outcomes of a step differ, and decides whether rounding explains it."""

from __future__ import annotations

import dataclasses
import math
from typing import TypeAlias

import torch

from hotloop._fuse import tree

Outcome: TypeAlias = dict[str, tree.Flat]  # all that a step leaves, by the name that an error uses

# The share of a tensor's largest value, and of its largest change, that needs no explaining.
TOLERANCES = {torch.float32: (1e-4, 1e-2), torch.float64: (1e-9, 1e-6)}
# A twin is one sample of rounding's effect, so a difference may be a few times its own.
MARGIN = 4


@dataclasses.dataclass(frozen=True)
class Difference:
    """Leaf number `index` of `name` differs by `distance`, a Euclidean norm, from eager's."""

    name: str
    index: int
    distance: float  # infinite if their forms differ, or their entries that are not finite
    size: float = 0.0  # the norm of eager's
    allowed: float = 0.0

    @property
    def is_rounding(self) -> bool:
        return self.distance <= self.allowed

    def allowing(self, twin: Outcome, undisturbed: Outcome) -> Difference:
        """Return this difference, with room for as much as rounding moved the `twin`."""
        theirs, moved = undisturbed[self.name], twin[self.name]
        if math.isinf(self.distance) or moved.spec != theirs.spec:
            return self
        shift = _distance(_dense(moved.leaves[self.index]), _dense(theirs.leaves[self.index]))
        if math.isinf(shift):
            return self
        return dataclasses.replace(self, allowed=max(self.allowed, MARGIN * shift))

    def __str__(self) -> str:
        if math.isinf(self.distance):
            return "they differ in form, or in which entries are finite"
        return (
            f"they differ by {self.distance:.3g} in a value of norm {self.size:.3g}, and rounding "
            f"explains up to {self.allowed:.3g}"
        )


def compare(ours: Outcome, eager: Outcome, start: Outcome) -> list[Difference]:
    """Return the differences that exceed the tolerances. `start` has the state before the step."""
    found = []
    for name, (spec, leaves) in eager.items():
        if ours[name].spec != spec:
            found.append(Difference(name, 0, math.inf))
            continue
        for index, pair in enumerate(zip(ours[name].leaves, leaves, strict=True)):
            a, b = map(_dense, pair)
            before = _dense(start[name].leaves[index]) if name in start else None
            if not _is_close(a, b, before):
                size = float(b.double().nan_to_num(0, 0, 0).norm())
                found.append(Difference(name, index, _distance(a, b), size))
    return found


def _dense(leaf: tree.Leaf) -> torch.Tensor:
    return torch.as_tensor(leaf).detach().to_dense()


def _largest(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def _is_close(ours: torch.Tensor, theirs: torch.Tensor, before: torch.Tensor | None) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not ours.is_floating_point() or not ours.numel():
        return torch.equal(ours, theirs)
    of_value, of_change = TOLERANCES[ours.dtype]
    allowed = of_value * (10 * _largest(theirs) + 0.1)
    if before is not None and before.shape == theirs.shape:
        allowed = of_value * (_largest(theirs) + 0.1) / 10 + of_change * _largest(theirs - before)
    return torch.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    same = (a == b) | (a.isnan() & b.isnan())
    distance = float(torch.where(same, 0, a.double() - b.double()).norm())
    return math.inf if math.isnan(distance) else distance
