"""Runs a program on torch's memory, on either back end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

from hotloop import _backend
from hotloop._bridge import Failure, NativeProgram, RawCall
from hotloop._errors import HotloopError
from hotloop._fuse.graph import DTYPES

_PER_STEP = ("data", "output")


class NativeRunner(RawCall):
    """Keeps its ports' addresses between calls. The guards are what keeps those valid."""

    def __init__(self, program: NativeProgram, fixed: Mapping[str, torch.Tensor]) -> None:
        super().__init__(program)
        self._fixed = fixed
        self.complete = False  # whether the last step that was done made the final outputs
        self._checked = False
        self._bind(fixed)

    def _check(self, steps: int, tensors: dict[str, torch.Tensor]) -> None:
        """The engine trusts its addresses. Later calls bind tensors like those of the first."""
        for name, (role, dtype, shape) in self.program.ports.items():
            tensor = tensors.get(name, self._fixed.get(name))
            count = math.prod(shape) * (steps if role in _PER_STEP else 1)
            fits = tensor is not None and (tensor.numel(), DTYPES[tensor.dtype]) == (count, dtype)
            if tensor is None or not fits or not tensor.is_cpu:
                raise HotloopError(f"The port {name} is wrongly bound. This is a fault in hotloop.")
        self._checked = True

    def _bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        words, index = self.words, self.program.words
        for name, tensor in tensors.items():
            if name in index:
                words[index[name]] = tensor.data_ptr()

    def reset(self) -> None:
        self._begin()

    def run(self, steps: int, tensors: dict[str, torch.Tensor]) -> Failure | None:
        """`tensors` must hold every port that isn't fixed, each dense and of the port's size."""
        if not self._checked:
            self._check(steps, tensors)
        self._bind(tensors)
        self._begin()
        try:
            return self._run_to(steps)
        except KeyboardInterrupt:
            # Gradients are only put out by a run's last step, so one more is taken as the last.
            if 0 < self.done < steps:
                self._run_to(steps := self.done + 1)
            raise
        finally:
            self.complete = self.done == steps


class CopyingRunner:
    """For XLA, which copies the state in and back once per call."""

    def __init__(self, program: _backend.Program, fixed: Mapping[str, torch.Tensor]) -> None:
        self._ports, self._call = program.ports, program.bind(fixed)
        self.done, self.complete = 0, False

    def reset(self) -> None:
        self.done = 0

    def run(self, steps: int, tensors: dict[str, torch.Tensor]) -> Failure | None:
        bound = {}
        for name in tensors.keys() & self._ports.keys():
            role, _, shape = self._ports[name]
            tensor = tensors[name].detach()
            shape = (steps, *shape) if role in _PER_STEP else shape
            bound[name] = tensor.as_strided((tensor.numel(),), (1,)).view(shape)
        self.done, self.complete = 0, False
        try:
            return self._take(steps, bound)
        except KeyboardInterrupt:
            if 0 < self.done < steps:
                self._take(1, bound)
            raise
        finally:
            self._call.unbind(*bound)

    def _take(self, steps: int, bound: dict[str, torch.Tensor]) -> Failure | None:
        start = self.done
        for name, tensor in bound.items():
            per_step = self._ports[name].role in _PER_STEP
            self._call[name] = tensor[start : start + steps] if per_step else tensor
        self._call.run(0)  # so that an early interrupt doesn't find the last call's count
        try:
            return self._call.run(steps)
        finally:
            self.done, self.complete = start + self._call.done, self._call.done == steps


Runner: TypeAlias = NativeRunner | CopyingRunner
