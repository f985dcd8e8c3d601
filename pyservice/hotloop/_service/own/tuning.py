"""The settings of an operator's model: its optimisers' numbers, and its own floats and flags."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hotloop._service.messages import ApiError
from hotloop._service.models.kind import Fields, require_known
from hotloop._service.own.places import Place

_HUGE = 1e30  # as for the built-in SAC: it keeps a step finite in float32
_FRACTIONS = ("betas", "momentum", "dampening", "alpha", "rho")


class _Knob(NamedTuple):
    """One number: `holder[key]`, or that `item` of it."""

    holder: dict[str, Any]
    key: str
    item: int | None = None
    optimiser: Any = None

    def get(self) -> Any:
        value = self.holder[self.key]
        return value if self.item is None else value[self.item]

    def put(self, value: float) -> None:
        whole: Any = value
        if self.item is not None:
            whole = tuple(
                value if i == self.item else x for i, x in enumerate(self.holder[self.key])
            )
        if isinstance(self.holder[self.key], torch.Tensor):
            self.holder[self.key].fill_(value)
        else:
            self.holder[self.key] = whole


class Tuning:
    """Reads and changes the settings of `root`, whose state is in `places`."""

    def __init__(self, root: object, places: Iterable[Place]) -> None:
        places = list(places)
        self._optimisers = {x.path: x.owner for x in places if x.role == "optimiser"}
        self._schedulers = [x.owner for x in places if x.role == "scheduler"]
        # Whole numbers are left out, since they are the sizes and counters that steps rely on.
        stored = {x.path for x in places if x.role == "value"} - {"training"}
        own = getattr(root, "__dict__", {})
        self._attributes = {
            name: [_Knob(own, name)]
            for name, value in own.items()
            if name in stored and type(value) in (float, bool) and not name.startswith("_")
        }

    def _knobs(self) -> dict[str, list[_Knob]]:
        """Return what each name sets, the widest first. A load replaces an optimiser's groups."""
        found: dict[str, list[_Knob]] = {"lr": []}
        for path, optimiser in self._optimisers.items():
            groups = optimiser.param_groups
            for number, group in enumerate(groups):
                for key, knob in _numbers_of(group, optimiser):
                    names = ["lr"] * (key == "lr") + [f"{path}.{key}"]
                    for name in names + [f"{path}.{number}.{key}"] * (len(groups) > 1):
                        found.setdefault(name, []).append(knob)
        for name, knobs in self._attributes.items():
            found[name] = found.get(name, []) + knobs
        return {name: knobs for name, knobs in found.items() if knobs}

    def values(self) -> dict[str, float | bool]:
        """Return the settings. A name that sets several numbers shows the first."""
        held = {name: knobs[0].get() for name, knobs in self._knobs().items()}
        numbers = {n: x for n, x in held.items() if _is_number(x) and math.isfinite(x)}
        flags = {name: x for name, x in held.items() if type(x) is bool}
        return {name: float(x) for name, x in numbers.items()} | flags

    def change(self, settings: Fields) -> None:
        """Change all of some settings, or raise a 422 and change none."""
        knobs = self._knobs()
        require_known(settings, knobs, "a setting that can be changed")
        checked = {x: _checked(x, settings[x], knobs[x][0]) for x in knobs if x in settings}
        for name, value in checked.items():
            for knob in knobs[name]:
                if knob.key == "lr" and knob.optimiser is not None:
                    self._rescale_schedules(knob, value)
                knob.put(value)

    def _rescale_schedules(self, knob: _Knob, rate: float) -> None:
        """Make schedules go on from a new rate. Some work from their first, and would undo it."""
        if not (old := float(knob.get())) or "initial_lr" not in knob.holder:
            return
        for key in knob.holder.keys() & {"initial_lr", "max_lr", "min_lr"}:
            knob.holder[key] = knob.holder[key] * (rate / old)
        number = next(i for i, x in enumerate(knob.optimiser.param_groups) if x is knob.holder)
        schedulers = {id(x): x for top in self._schedulers for x in _with_parts(top)}
        for scheduler in schedulers.values():
            for name in ("base_lrs", "max_lrs") if scheduler.optimizer is knob.optimiser else ():
                if rates := getattr(scheduler, name, None):
                    rates[number] = rates[number] * (rate / old)


def _with_parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(y for x in getattr(scheduler, "_schedulers", ()) for y in _with_parts(x))]


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers_of(group: dict[str, Any], optimiser: Any) -> Iterable[tuple[str, _Knob]]:
    for key in optimiser.defaults:
        if _is_number(value := group.get(key)):
            yield key, _Knob(group, key, None, optimiser)
        elif isinstance(value, tuple) and all(type(x) is float for x in value):
            yield from ((f"{key}.{i}", _Knob(group, key, i, optimiser)) for i in range(len(value)))


def _checked(name: str, value: Any, knob: _Knob) -> Any:
    if type(knob.get()) is bool:
        if type(value) is bool:
            return value
        rule = "true or false"
    else:
        low, high = (-_HUGE, _HUGE) if knob.optimiser is None else (0, _HUGE)
        is_fraction = knob.optimiser is not None and knob.key in _FRACTIONS
        if type(value) in (int, float) and low <= value < (1 if is_fraction else high):
            return float(value)
        rule = f"a number from {low:g}, and below {1 if is_fraction else high:g}"
    raise ApiError(422, "invalid", f"{name} is {value!r:.80}, but it must be {rule}.", name)
