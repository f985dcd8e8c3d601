"""What earlier recordings of a step have shown, and the next one must know from its start."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

from hotloop._fuse.host.script import Outcome
from hotloop._fuse.host.snapshots import Identity, Location

Locations: TypeAlias = Mapping[Identity, Location]
# The keys of an optimiser's parameter group that are always inputs of the program.
SETTINGS = ("lr", "betas", "eps", "alpha", "weight_decay", "momentum", "dampening", "lr_decay")


def by_identity(locations: Iterable[Location]) -> dict[Identity, Location]:
    return {location.identity: location for location in locations}


@dataclasses.dataclass(frozen=True)
class HostHints:
    """What of a step is left to the host."""

    # The functions whose calls really run, by their id, and the ids of those that nobody marked.
    functions: Mapping[int, FunctionType] = dataclasses.field(default_factory=dict)
    found: frozenset[int] = frozenset()
    # The locations of the objects that only the host works on, which get a `HostValue`.
    objects: Locations = dataclasses.field(default_factory=dict)
    shared: frozenset[Identity] = frozenset()  # that can't, since the step has other ways to them
    # Arrays that are the host's only to save comparing them, and those that the step then used.
    spared: frozenset[Identity] = frozenset()
    compared: Locations = dataclasses.field(default_factory=dict)
    # For a function's code, or a call's site: the locations that it changes.
    changes: Mapping[Hashable, Locations] = dataclasses.field(default_factory=dict)
    # The arguments of host calls that no guard reaches, such as a library's own objects.
    strangers: Mapping[Hashable, object] = dataclasses.field(default_factory=dict)
    # The sites of marked calls that follow an update, and whose results the program needs.
    samplers: frozenset[Hashable] = frozenset()
    # Whether the step changes lists or dicts after it has handed them to the host.
    shares_containers: bool = False
    # The calls that make an array which a host call may change. `None` if none are looked for.
    array_sites: frozenset[Hashable] | None = None
    # Whether text made of a changing number may be left for a host call to fill in.
    takes_text: bool = True
    # Whether large arrays are the host's even if the step makes no host call.
    takes_arrays: bool = False
    long_markers: bool = False  # for the recording that checks such text
    guesses: bool = True  # whether a recording may use `samples`
    # A result from each site, which a recording takes for the next. Every recording adds to it.
    samples: dict[Hashable, Outcome] = dataclasses.field(default_factory=dict, compare=False)


@dataclasses.dataclass(frozen=True)
class Hints:
    """A first recording has none: it takes every number as a constant, and guards it by value."""

    # Numbers that change between calls, and get a `Symbol`: leaves of the arguments, and others.
    arguments: frozenset[int] = frozenset()
    numbers: Locations = dataclasses.field(default_factory=dict)
    # Those among them that change within a `run`: by `hotloop.each`, and by the step itself.
    columns: frozenset[int] = frozenset()
    counters: frozenset[Identity] = frozenset()
    # Whether the program depends on those, so that it takes its numbers anew on each step.
    numbers_per_step: bool = False
    # Tensors that the caller replaces between calls, which are bound anew at each.
    tensors: Locations = dataclasses.field(default_factory=dict)
    # Numbers that the step itself sets from a tensor, and that get an `Item`.
    items: Locations = dataclasses.field(default_factory=dict)
    # Globals in which a builtin such as `float` must be replaced, by their id and that name.
    conversions: Mapping[tuple[int, str], dict[str, Any]] = dataclasses.field(default_factory=dict)
    # Numbers whose symbol has failed, so that they stay constants, and those whose has worked.
    constant: frozenset[Hashable] = frozenset()
    proven: frozenset[Hashable] = frozenset()
    unrolls: bool = False  # whether the step makes very many updates, and has no loop to keep
    seeks_loop: bool = True  # whether to stop after a first update, to look for a loop around it
    host: HostHints = dataclasses.field(default_factory=HostHints)

    @property
    def has_symbols(self) -> bool:
        return bool(self.arguments or self.numbers)

    @property
    def user_symbols(self) -> frozenset[Hashable]:
        """The numbers with a symbol that the user's code may see: all but an optimiser's."""
        others = (x for x, location in self.numbers.items() if location.key not in SETTINGS)
        return frozenset([*self.arguments, *others])

    def with_host(self, **changes: Any) -> Hints:
        return dataclasses.replace(self, host=dataclasses.replace(self.host, **changes))

    def same_proxies(self, other: Hints) -> bool:
        mine, theirs = (
            (x.arguments, list(x.numbers), list(x.items), x.conversions.keys(), x.numbers_per_step)
            for x in (self, other)
        )
        return mine == theirs and self.host is other.host

    def with_fewer_symbols(self) -> Hints:
        """Turn the symbols most likely to have broken the step back into constants.

        Those not yet proven go first, and an optimiser's settings last.
        """
        suspects = (self.user_symbols - self.proven) or self.user_symbols or set(self.numbers)
        return dataclasses.replace(
            self,
            constant=self.constant | suspects,
            arguments=self.arguments - suspects,
            conversions={},  # the next attempt asks again for those that it needs
            numbers={x: location for x, location in self.numbers.items() if x not in suspects},
        )


class RetryError(Exception):
    """An attempt has shown something new, so the step must be recorded again with `hints`."""

    def __init__(self, hints: Hints) -> None:
        super().__init__()
        self.hints = hints
