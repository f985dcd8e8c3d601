"""Turns the operands of a host call into formulas, which give their values on each step."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch

from hotloop._fuse.capture import callees
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.handovers import Handovers
from hotloop._fuse.capture.hints import HostHints
from hotloop._fuse.host.arithmetic import Formula, constant
from hotloop._fuse.host.native_calls import is_numeric
from hotloop._fuse.host.numbers import Item
from hotloop._fuse.host.script import Read, register
from hotloop._fuse.host.templates import Templates
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import Place


class Operands:
    """`indices` numbers the script's registers."""

    def __init__(self, recorder: Recorder, hints: HostHints, indices: Iterator[int]) -> None:
        self._recorder, self._hints, self._indices = recorder, hints, indices
        self.templates = Templates(recorder.walk, self._note_stranger, hints.long_markers)
        self.outputs: dict[int, torch.Tensor | Item] = {}  # of the program, by register
        self.strangers: dict[Hashable, object] = {}
        self.site: Hashable = None  # of the call whose operands are being worked out
        self._tensors_handed: list[tuple[torch.Tensor, Formula]] = []  # to the latest call
        self._real: dict[int, tuple[HostValue, object]] = {}

    def note_proxy(self, proxy: HostValue, value: object) -> None:
        self._real[id(proxy)] = proxy, value

    def real(self, value: object) -> Any:
        """Return the host's own object for which `value` is a proxy, or else `value`."""
        return self._real.get(id(value), (None, value))[1]

    @property
    def has_used_objects(self) -> bool:
        return not self.templates.used.isdisjoint(self._real)

    def of_call(self, site: Hashable, function: Any, args: Any, kwargs: Any) -> Formula:
        self.site = site
        callee = function._formula if type(function) is HostValue else constant(function)
        self.templates.latest.clear()
        self._tensors_handed.clear()
        parts = list(map(self.formula, args))
        return packed(callee, parts, {key: self.formula(x) for key, x in kwargs.items()})

    def formula(self, value: object) -> Formula:
        return self.templates.formula(value, self._computed)

    def _computed(self, value: torch.Tensor | Item) -> Formula:
        """A tensor is copied out of the program, unless the step hasn't made or changed it."""
        memory = self._recorder.memory
        if isinstance(value, torch.Tensor):
            block = memory.block(value) if value.layout == torch.strided else None
            is_guarded = id(value) in self._recorder.walk.seen and not value.requires_grad
            if is_guarded and block and block.kind == "outside" and not block.written:
                return constant(value)
            self.outputs[index := next(self._indices)] = value.detach().clone()
            formula = register(index, is_late=True)
            self._tensors_handed += [(value, formula)] * (block is not None)
            return formula
        self.outputs[index := next(self._indices)] = value
        return register(index, is_late=True)

    def _note_stranger(self, value: object) -> None:
        """An object that no guard reaches is a constant, if the last attempt had the same one."""
        key: Any = (
            self.site,
            type(value),
            sum(type(x) is type(value) for x in self.strangers.values()),
        )
        self.strangers[key] = value
        if self._hints.strangers.get(key, value) is not value:
            raise RefusalError(
                f"passes a new {type(value).__name__} to a host call",
                "Pass tensors, numbers and text, or make the object inside a function that "
                "hotloop.host marks.",
            )

    def note_handed(
        self, function: object, is_whole: bool, place: Place, handovers: Handovers
    ) -> tuple[Read, ...]:
        """Note the step's own mutable objects among a call's arguments. Return their readers."""
        if self.only_reads(function):
            return ()
        made = [self.templates.made[x] for x in self.templates.latest]
        for value, _, _ in made:
            handovers.keep(value, place)
        if not (is_whole or self.is_foreign(function)):
            # A container's own method changes nothing else, but it keeps the very tensor.
            for tensor, _ in self._tensors_handed:
                if self._recorder.memory.block(tensor).kind == "made":
                    handovers.keep(tensor, place)
            return ()
        return (*(x.read for _, _, x in made), *(x.read for _, x in self._tensors_handed))

    def only_reads(self, function: object) -> bool:
        return callees.only_reads(self.real(function))

    def is_foreign(self, function: object) -> bool:
        """Whether it is a host's function that does more than compute, or change its container."""
        if id(function) in self._real:
            return not is_numeric(self._real[id(function)][1])
        return type(function) is HostValue and function._kind is not BuiltinFunctionType

    def on_real_values(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Serve another thread, which has come across a proxy for a log or a buffer."""
        function, *args = map(self.real, (function, *args))
        return function(*args, **kwargs)


def packed(
    callee: Formula, args: list[Formula], kwargs: dict[str, Formula] | None = None
) -> Formula:
    function, reads = callee.read, [x.read for x in args]
    named = [(key, x.read) for key, x in (kwargs or {}).items()]
    sources = callee.sources.union(*(x.sources for x in (*args, *(kwargs or {}).values())))

    def operands(numbers: Sequence[Any]) -> object:
        return function(numbers), [x(numbers) for x in reads], {k: x(numbers) for k, x in named}

    return Formula(operands, sources)
