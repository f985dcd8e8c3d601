"""Runs a program on torch's memory, on the native engine."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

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
