"""Runs random operations without touching the caller's generator.

A recording must leave the generator as it was. Saving and restoring its state won't do, since
another thread that draws meanwhile would be rewound too, and get the same numbers twice. So the
operations draw from a copy. They give the very numbers that eager torch would draw next.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

from hotloop._fuse.capture.aten import Operation
from hotloop._fuse.dispatching import DispatchMode
from hotloop._fuse.graph import Unsupported

Source: TypeAlias = torch.Generator | tuple[torch.Generator, ...] | None
"""A step's own generator, those of the devices that it draws on, or `None` for just the CPU's."""

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
USE_GIVEN_DRAWS = "draw.given"  # the port of a bool that turns the `given_draw` ports on


def given_draw(index: int) -> str:
    """Name the port from which, under `verify`, the program can take its draw number `index`."""
    return f"draw.{index}"


def copy_of(generator: torch.Generator) -> torch.Generator:
    copy = torch.Generator(generator.device)
    copy.set_state(generator.get_state())
    return copy


class PrivateDraws(DispatchMode):
    """Call `run` for one operation. As a mode, it redirects all that are dispatched."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, torch.Generator] = {}
        self._originals: list[tuple[torch.Generator, torch.Tensor]] = []  # with their states

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.run(Operation(op, args, kwargs or {}))

    def run(self, operation: Operation) -> Any:
        if not operation.is_random:
            return operation.run()
        op, args, kwargs = operation
        names = [x.name for x in op._schema.arguments]
        if "generator" in names:
            at, copy = names.index("generator"), self._copy_for(operation)
            if at < len(args):
                return op(*args[:at], copy, *args[at + 1 :], **kwargs)
            return op(*args, **kwargs | {"generator": copy})
        if op is torch.ops.aten.native_dropout.default:
            return self._dropout(operation)
        if not op.has_kernel_for_dispatch_key(_COMPOSITE):
            raise Unsupported(f"{operation.name} draws random numbers that can't be recorded.")
        with self:  # such a kernel fills its result by an operation that does take a generator
            return op._op_dk(_COMPOSITE, *args, **kwargs)

    def matches_generators(self) -> bool:
        """Whether the real generators are now where the copies ended."""
        pairs = ((x, self._copies[x._cdata]) for x, _ in self._originals)  # type: ignore[attr-defined]
        return all(torch.equal(a.get_state(), b.get_state()) for a, b in pairs)

    def rewind_generators(self) -> None:
        """Undo the same draws made for real, unless another thread has drawn too."""
        if self.matches_generators():
            for generator, state in self._originals:
                generator.set_state(state)

    def _dropout(self, operation: Operation) -> Any:
        x, p, train = operation.args
        if train is False:
            return operation.run()
        kept = torch.empty_like(x, dtype=torch.bool)
        kept.bernoulli_(1 - p, generator=self._copy_for(operation))
        return x * kept * (0 if p == 1 else 1 / (1 - p)), kept

    def _copy_for(self, operation: Operation) -> torch.Generator:
        generator: Any = operation.named().get("generator") or default_generator(operation)
        if generator._cdata not in self._copies:
            copy = self._copies[generator._cdata] = copy_of(generator)
            self._originals.append((generator, copy.get_state()))
            self._copies[copy._cdata] = copy  # type: ignore[attr-defined]
        return self._copies[generator._cdata]


def default_generator(operation: Operation) -> torch.Generator:
    """Return the generator of the device on which the operation draws."""
    devices = [operation.kwargs.get("device"), *(x.device for x in operation.tensors())]
    device = next(filter(None, devices), torch.device("cpu"))
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()  # type: ignore[no-untyped-call]  # which makes the generators
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
