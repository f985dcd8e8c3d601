"""Follows the random draws of a step that is being recorded."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from hotloop._fuse.capture.aten import Operation
from hotloop._fuse.capture.draws import (
    USE_GIVEN_DRAWS,
    PrivateDraws,
    Source,
    default_generator,
    given_draw,
)
from hotloop._fuse.graph import Graph, Value, ops
from hotloop._fuse.host.walk import StateWalk
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import origin, stack

_CHECKPOINT = "torch.utils.checkpoint"


class StepDraws:
    """If they `are_inputs`, the program gets a port for each, which `verify` can fill."""

    def __init__(self, graph: Graph, walk: StateWalk, are_inputs: bool) -> None:
        self._graph, self._walk, self.are_inputs = graph, walk, are_inputs
        self.private = PrivateDraws()
        self.generators: set[torch.Generator | None] = set()
        self._defaults: dict[torch.Generator, None] = {}  # of the devices drawn on, in order
        self.inputs: dict[str, torch.Tensor] = {}
        self._uses_given_draws: Value | None = None

    def source(self) -> Source:
        """Return what seeds the program's draws."""
        if (given := next(iter(self.generators), None)) is not None:
            return given
        if self._defaults.keys() <= {torch.default_generator}:
            return None
        return tuple(self._defaults)

    def use_generator(self, operation: Operation) -> None:
        generator = operation.named().get("generator")
        if generator is None:
            self._defaults[default_generator(operation)] = None
        else:  # each dispatch wraps it anew
            known = (x for x, _ in self._walk.seen.values() if isinstance(x, torch.Generator))
            generator = next((x for x in known if x._cdata == generator._cdata), None)  # type: ignore[attr-defined]
            if generator is None:
                raise RefusalError("draws from a new generator", "Make it outside the function.")
        self.generators.add(generator)
        if len(self.generators) > 1:
            raise RefusalError(
                "draws from more than one generator",
                "Give every draw the same generator=, or none.",
            )

    def replaceable(self, result: Value | tuple[Value, ...]) -> Any:
        """Let `verify` replace each result of a random operation with an input of its own."""
        if not isinstance(result, Value):
            return tuple(map(self.replaceable, result))
        if self._uses_given_draws is None:
            self._uses_given_draws = self._draw_input(USE_GIVEN_DRAWS, (), torch.bool)
        port = given_draw(len(self.inputs) - 1)
        given = self._draw_input(port, tuple(result.shape), result.dtype)
        return ops.where(self._uses_given_draws, given, result)

    def _draw_input(self, port: str, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
        self.inputs[port] = torch.zeros(shape, dtype=dtype, device="cpu")
        return self._graph.input(port, "hyper", shape, dtype)

    @contextlib.contextmanager
    def repeatable(self) -> Iterator[None]:
        """Let `torch.utils.checkpoint` save and restore the generator, to repeat a dropout.

        A program's draws depend on their number within the step, so that number is the state.
        """
        get, put, thread = torch.get_rng_state, torch.set_rng_state, threading.get_ident()

        def get_state() -> Any:
            is_ours = threading.get_ident() == thread and _is_checkpoint(sys._getframe(1))
            return self._graph.draws if is_ours else get()

        def set_state(new_state: Any) -> None:
            if threading.get_ident() != thread or type(new_state) is not int:
                put(new_state)
            elif new_state != self._graph.draws:
                self._rewind(new_state)

        try:
            vars(torch).update(get_rng_state=get_state, set_rng_state=set_state)
            yield
        finally:
            vars(torch).update(get_rng_state=get, set_rng_state=put)

    def _rewind(self, count: int) -> None:
        if self.are_inputs:
            raise RefusalError(
                "draws random numbers and uses checkpoint(), which verify=True can't follow",
                "Verify it with the checkpointed function called directly.",
            )
        if self.generators <= {None, torch.default_generator}:  # torch restores no other
            self._graph.draws = count


def _is_checkpoint(frame: FrameType) -> bool:
    frames = (x for x in stack(frame) if origin(x.f_code.co_filename) != "own")
    modules = (x.f_globals.get("__name__") for x in frames)
    return next(x for x in modules if x not in ("torch.random", "contextlib")) == _CHECKPOINT
