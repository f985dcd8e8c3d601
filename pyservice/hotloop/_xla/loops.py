"""Chooses whether a GPU runs a loop as one command buffer, which is a CUDA graph.

As a command buffer, the loop's condition is tested on the GPU, and the host launches nothing
between steps. XLA can do that but leaves it off, so it may fail or be slower. It is therefore
rehearsed before it is trusted with any state, and later timed against XLA's default.
"""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterable, Sequence

from hotloop._errors import HotloopError, InputError
from hotloop._lock import reentrant_lock
from hotloop._xla import modules
from hotloop._xla.device import Cell, Device, Executable, Type

SETTING = "HOTLOOP_LOOP_GRAPHS"
# XLA runs a command buffer's work directly at first, then records it, and then updates its record.
_REHEARSALS = 3
# The rival is compiled once the loop has run for this many times as long as compiling it took.
_PATIENCE = 10
_SAMPLES = 5  # timed executions of each, at one number of steps
_MOST_TRIALS = 200


def setting() -> str:
    chosen = os.environ.get(SETTING) or "auto"
    if chosen not in ("auto", "on", "off"):
        raise InputError(f"{SETTING} is {chosen!r}, but it must be 'auto', 'on' or 'off'.")
    return chosen


def compile_loop(device: Device, module: str | bytes, results: Sequence[Type]) -> Executable:
    """Compile a module whose `@main` is a program's loop."""
    if setting() == "off" or not device.records_loops:
        return device.compile(module, results)
    if setting() == "on":
        return device.compile(module, results, recorded=True)
    return Loop(device, module, results)


class Loop(Executable):
    """A loop with up to two executables, of which it keeps one that works, and the faster."""

    def __init__(self, device: Device, module: str | bytes, results: Sequence[Type]) -> None:
        self._device, self._module, self._results = device, module, results
        self._lock = reentrant_lock()
        self._forms: dict[bool, Executable] = {}
        self._times: dict[tuple[bool, int], list[float]] = {}
        self._is_rehearsed = self._is_settled = False
        self._trials, began = 0, time.perf_counter()
        try:
            self._use(recorded=True)
        except HotloopError as error:
            self._fall_back(error)
        self._seconds_left = _PATIENCE * (time.perf_counter() - began)

    def _use(self, *, recorded: bool) -> None:
        if recorded not in self._forms:
            made = self._device.compile(self._module, self._results, recorded=recorded)
            self._forms[recorded] = made
        self.recorded, self._current = recorded, self._forms[recorded]
        self.loaded = self._current.loaded

    def _fall_back(self, error: HotloopError) -> None:
        self._use(recorded=False)  # which raises if command buffers were not the cause
        self._is_rehearsed = self._is_settled = True
        warnings.warn(
            f"A loop can't run as a CUDA graph on {self._device.name}, so it runs as XLA does by "
            f"default. {SETTING}=off skips the attempt. {error}",
            RuntimeWarning,
            stacklevel=2,
        )

    def run(self, arguments: Iterable[Cell], results: Iterable[Cell]) -> None:
        if not self._is_rehearsed:
            with self._lock:
                arguments = list(arguments)
                try:
                    self._rehearse(arguments, results := list(results))
                except HotloopError as error:
                    self._fall_back(error)
        self._current.run(arguments, results)

    def _rehearse(self, arguments: list[Cell], results: list[Cell]) -> None:
        """Run on copies of what is donated, since a failed execution loses those buffers."""
        copies = {cell: Cell() for cell in results}
        pairs = zip(results, self._results, strict=True)
        donated = {cell: kind for cell, kind in pairs if cell in arguments}
        if donated:
            kinds = list(donated.values())
            copier = self._device.compile(modules.copies(kinds), kinds)
            copier.run(donated, [copies[cell] for cell in donated])
        for _ in range(_REHEARSALS):
            self._current.run([copies.get(x, x) for x in arguments], copies.values())
            self._device.wait(copies[results[0]].buffer)
        self._is_rehearsed = True

    def note_time(self, steps: int, seconds: float) -> None:
        """Once the loop has run for long, let the two take turns until one is seen to be faster."""
        self._seconds_left -= seconds
        if self._is_settled or self._seconds_left > 0:
            return
        with self._lock:
            self._times.setdefault((self.recorded, steps), []).append(seconds)
            self._trials += 1
            both = {x: self._times.get((x, steps), []) for x in (True, False)}
            is_clear = min(map(len, both.values())) >= _SAMPLES
            self._is_settled = is_clear or self._trials >= _MOST_TRIALS
            if is_clear:
                self._use(recorded=min(both[True]) <= min(both[False]))
            elif self._is_settled:  # no number of steps came up often enough
                self._use(recorded=self._best_pace(True) <= self._best_pace(False))
            else:
                self._use(recorded=not self.recorded)

    def _best_pace(self, recorded: bool) -> float:
        return min(min(x) / steps for (form, steps), x in self._times.items() if form is recorded)
