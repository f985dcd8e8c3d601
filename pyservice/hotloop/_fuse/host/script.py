"""The host's part of a step: the calls that really run, before and after its program.

A host call is one that a program can't repeat, such as sampling with NumPy or writing a log. Those
whose results the program needs run before it, and all later ones after it, so their order is kept.
Each leaves its result in a *register*. The registers are a dict at the end of the step's numbers
(see `arithmetic`), so that a formula can read either.

A recording makes no host call. It assumes what each returns, and the step then checks that. If the
assumption was wrong, the step starts again with another variant. So that no call runs twice, the
`Tape` keeps the results of those that have run, and hands them back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from hotloop._fuse import tree
from hotloop._fuse.host.arithmetic import HOST, LATE, Formula, Line
from hotloop._fuse.host.forms import Recogniser
from hotloop._fuse.host.rewinding import Bookmark
from hotloop._fuse.host.snapshots import Change, Identity, Location
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place

MOST_TRIES = 256  # of variants, for one step

# All that a recording assumes of a result: its structure and its leaves' types and shapes, or else
# the class of the exception that it raises.
Form: TypeAlias = tuple[tree.Spec, list[object]] | type[BaseException]
Read: TypeAlias = Callable[[Sequence[Any]], Any]
# The register that lists the containers among the arguments, and with a call's index, its result's.
CONTAINERS = "containers"


def register(key: Hashable, is_late: bool = False) -> Formula:
    """Read a register. A *late* one is filled only once the program has run."""
    return Formula(lambda numbers: numbers[-1][key], frozenset([HOST, LATE][: 1 + is_late]))


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """With a `form`, its register gets the result's leaves, and otherwise the result itself."""

    index: int  # of its register, which also gives its place among the step's calls
    operands: Read  # gives the function, its positional arguments and its named ones
    name: str
    place: Place
    site: Hashable  # equal in every recording of the same call
    key: Hashable  # under which the hints list what it changes
    form: Form | None = None
    # Whether it calls a host function that may have effects, and doesn't just use a host's value.
    is_whole: bool = False
    # Whether it runs Python of the user's, which could read or change anything.
    is_opaque: bool = False
    # Whether the step might test its result with `is None`, which a proxy can't follow.
    may_be_tested: bool = False
    # Whether it may use the step's parameters: it was marked, and runs where they are up to date.
    may_use_state: bool = False
    # What the step had assigned by the time of the call, where that isn't so when it really runs.
    visible: tuple[tuple[Location, Read], ...] = ()
    handed: tuple[Read, ...] = ()  # what the step made and gives it, which it must leave as it is
    changes: frozenset[Identity] = frozenset()  # that the recording expects it to make


class Check(NamedTuple):
    """A line of arithmetic on numbers that a host call returned."""

    key: int
    line: Line


@dataclasses.dataclass(frozen=True)
class Script:
    before: tuple[Call | Check, ...] = ()
    after: tuple[Call, ...] = ()
    # The locations whose values at the step's start the calls in `after` are shown.
    saved: tuple[Location, ...] = ()
    # For a name, a storage or an optimiser's setting: the last call after which it may be read.
    last_read: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    samples: tuple[Outcome, ...] = ()  # what the recording assumed of each call in `before`

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    @property
    def calls(self) -> list[Call]:
        return [x for x in (*self.before, *self.after) if isinstance(x, Call)]


class Outcome:
    """What a host call returned or raised, and what it changed of the state that the step reads."""

    __slots__ = ("_copies", "_parts", "changes", "containers", "error", "result", "site")

    def __init__(self, site: Hashable, result: object, error: Exception | None = None) -> None:
        self.site, self.result, self.error = site, result, error
        self.changes: Sequence[Change] = ()
        self.containers: list[object] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._parts: tuple[Form, list[Any]] | None = None

    def parts(self) -> tuple[Form, list[Any]]:
        """Return the result's form and leaves: all but containers, classes, bools and `None`."""
        if self._parts is None:
            leaves: list[Any] = []
            spec = tree.flatten(self.result, leaves, self.containers, _always, 0, _is_leaf)
            form = type(self.error) if self.error else (spec, list(map(_describe, leaves)))
            self._parts = form, leaves
        return self._parts

    def has_form(self, form: Form | None, recogniser: Recogniser) -> bool:
        """Whether `parts` gives `form`. The `recogniser` must serve no other form."""
        if self._parts is None and self.error is None and type(form) is tuple:
            if (found := recogniser.parts(self.result)) is not None:
                self._parts, self.containers = (form, found[0]), found[1]
                return True
            if self.parts()[0] == form:
                recogniser.learn(form[0], self.parts()[1])
        return self.parts()[0] == form

    def keep_values(self) -> None:
        """Copy the result's tensors, since a later call may refill the memory that they are in."""
        leaves = self.parts()[1]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[index] = leaf.clone()
                self._copies.append((leaf, leaves[index]))

    def write_back(self) -> None:
        """Pass on what the step has written to those copies."""
        for original, copy in self._copies:
            if copy._version:
                original.copy_(copy)


def _always(value: object) -> bool:
    return True


def _is_leaf(value: object) -> bool:
    is_fixed = value is None or issubclass(type(value), bool | type)
    return not (is_fixed or tree.has_children(value))


def _describe(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.shape, leaf.dtype, leaf.device, leaf.layout, leaf.requires_grad
    return type(leaf)


class Tape:
    """What is known so far of the step that is being taken."""

    __slots__ = ("bookmarks", "branches", "calls", "is_live", "reason", "rejected")

    def __init__(self, is_live: bool = True) -> None:
        self.is_live = is_live  # whether host calls may be made for it
        self.calls: list[Outcome] = []
        self.bookmarks: list[Bookmark] = []  # under `verify`, from before each batch of calls
        self.branches: tuple[bool, ...] = ()  # how its first tests of tensors come out
        self.rejected: list[object] = []  # the variants that have turned out not to fit
        self.reason = ""  # why the last of them didn't

    def reject(self, variant: object, reason: str) -> None:
        self.rejected.append(variant)
        self.reason = reason

    def allows(self, variant: object, outcomes: tuple[bool, ...]) -> bool:
        """Whether a variant whose branches have these `outcomes` may still fit."""
        return variant not in self.rejected and outcomes[: len(self.branches)] == self.branches

    def undo(self) -> None:
        """Make Python's state look as at the step's start, for another variant or recording."""
        for outcome in reversed(self.calls):
            for change in outcome.changes:
                change.location.put(change.old)

    def redo(self) -> None:
        for outcome in self.calls:
            for change in outcome.changes:
                change.location.put(change.new)

    def abandon(self, error: BaseException) -> None:
        """Let the calls that were made stand, since `error` ends the step.

        If it comes from a host call's exception, which the step didn't catch, that one is raised.
        """
        self.redo()
        for outcome in self.calls:
            if outcome.error is not None and error.__cause__ is outcome.error:
                raise outcome.error from outcome.error.__cause__
        if isinstance(error, RefusalError) and self.calls:
            error.lost_items, error.allows_fallback = True, False

    def fits_none(self) -> RefusalError:
        """The refusal of a step that has tried `MOST_TRIES` variants."""
        return RefusalError(
            f"fits none of {MOST_TRIES} recordings in one step: {self.reason}",
            "Mark the function that holds those calls with hotloop.host.",
        )
