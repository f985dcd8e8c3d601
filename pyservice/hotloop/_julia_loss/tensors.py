"""A Julia function on torch tensors: under autograd, and as part of a step that `fuse` records."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from hotloop._arrays import as_array, dtype_name, torch_dtype
from hotloop._errors import HotloopError, InputError
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.graph import Callee, Value
from hotloop._fuse.tree import Proxy
from hotloop._julia_loss.arguments import number_dtype, positions, spec_of
from hotloop._julia_loss.programs import Program, Programs, Spec, fault


def _as_tensors(programs: Programs, args: Sequence[Any]) -> tuple[list[Tensor], list[Spec]]:
    tensors, specs = [], []
    given_tensors = [x for x in args if isinstance(x, Tensor)]
    device, precision = given_tensors[0].device, number_dtype(map(dtype_name, given_tensors))
    for position, given in enumerate(args):
        name, tensor = programs.name_of(position), given
        if isinstance(given, Proxy) or type(given) in (bool, int, float):
            # Arithmetic lets a number that changes from step to step stay an input of a fused one.
            tensor = torch.zeros((), dtype=torch.bool, device=device) + given
            if tensor.is_floating_point():
                tensor = tensor.new_zeros((), dtype=torch_dtype(precision)) + given
        elif not isinstance(given, Tensor):
            try:
                tensor = torch.as_tensor(np.array(as_array(name, given)), device=device)
            except HotloopError as error:
                raise fault(error, name) from None
        specs.append(spec_of(name, dtype_name(tensor), tensor.shape, given))
        tensors.append(tensor.to(torch_dtype(specs[-1].dtype)))
    return tensors, specs


def _spliced(program: Program, values: list[Value]) -> list[Value]:
    """The program's outputs on `values`, as nodes of their graph."""
    graph = values[0].graph
    outputs = [graph.full(x.shape, 0, torch_dtype(x.dtype)) for x in program.outputs.values()]
    flags = [graph.full((), 1, torch.bool) for _ in program.messages]
    callee = Callee(program.native, program.serial)
    results = graph.results("call", tuple(values), outputs + flags, callee)
    for flag, message in zip(results[len(outputs) :], program.messages, strict=True):
        graph.require(flag, message)
    return results[: len(outputs)]


def _run(
    programs: Programs, specs: Sequence[Spec], wrt: tuple[int, ...], tensors: Sequence[Tensor]
) -> list[Tensor]:
    def run() -> list[Tensor]:
        arrays = [np.require(as_array("an argument", x), None, ["C", "A"]) for x in tensors]
        results = programs.get(specs, wrt).run(arrays)
        return [torch.from_numpy(x).to(tensors[0].device) for x in results]

    def lowered(values: list[Value]) -> list[Value]:
        return _spliced(programs.get(specs, wrt), values)

    for mode in _get_current_dispatch_mode_stack():  # type: ignore[no-untyped-call,unused-ignore]
        if isinstance(mode, Recorder):
            return mode.record_whole("julia_loss", tensors, run, lowered)
    return run()


class _LastDerivative(torch.autograd.Function):
    """Makes a gradient depend on the arguments, so that a second derivative is not taken for 0."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *_: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise InputError(
            "autograd can't differentiate a Julia function's gradient. Call `gradient` inside the "
            "Julia code instead."
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, programs: Programs, specs: list[Spec], *tensors: Tensor) -> Tensor:
        ctx.programs, ctx.specs = programs, specs
        ctx.save_for_backward(*tensors)
        return _run(programs, specs, (), tensors)[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        wrt = tuple(position for position, is_wanted in enumerate(wanted) if is_wanted)
        specs = [*ctx.specs, Spec(dtype_name(weights), tuple(weights.shape))]
        tensors = [*ctx.saved_tensors, weights]
        with torch.no_grad():
            grads = _run(ctx.programs, specs, wrt, tensors)[1:]
        if torch.is_grad_enabled():
            grads = [_LastDerivative.apply(x, *tensors) for x in grads]  # type: ignore[no-untyped-call]
        return None, None, *(grads.pop(0) if is_wanted else None for is_wanted in wanted)


def call(programs: Programs, args: Sequence[Any]) -> Any:
    tensors, specs = _as_tensors(programs, args)
    return _Function.apply(programs, specs, *tensors)  # type: ignore[no-untyped-call]


def value_and_grad(programs: Programs, args: Sequence[Any], wrt: Iterable[int]) -> list[Tensor]:
    with torch.no_grad():
        tensors, specs = _as_tensors(programs, args)
        weights = tensors[0].new_ones((), dtype=torch.float32)
        wanted = positions(programs, wrt, specs)
        return _run(programs, [*specs, Spec("float32", ())], wanted, [*tensors, weights])
