"""Runs a program on torch's memory, on either back end."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch

from hotloop import _bridge
from hotloop._bridge import _DONE, _FAILED, _FIRST_PORT, _TOTAL, Failure, Program
from hotloop._errors import HotloopError
from hotloop._fuse.graph import DTYPES


class NativeRunner:
    """Keeps its ports' addresses between calls. The guards are what keeps those valid."""

    def __init__(self, program: Program, fixed: dict[str, torch.Tensor]) -> None:
        self._program, self._fixed, self._library = program, fixed, _bridge._library()
        self._words = (ctypes.c_int64 * (_FIRST_PORT + len(program.ports)))(program.handle)
        self.complete = False  # whether the last step that was done made the final outputs
        self._checked = False
        self._bind(fixed)

    def _check(self, steps: int, tensors: dict[str, torch.Tensor]) -> None:
        """The engine trusts its addresses. Later calls bind tensors like those of the first."""
        for name, (role, dtype, shape) in self._program.ports.items():
            tensor = tensors.get(name, self._fixed.get(name))
            count = math.prod(shape) * (steps if role in ("data", "output") else 1)
            fits = tensor is not None and (tensor.numel(), DTYPES[tensor.dtype]) == (count, dtype)
            if tensor is None or not fits or not tensor.is_cpu:
                raise HotloopError(f"The port {name} is wrongly bound. This is a fault in hotloop.")
        self._checked = True

    def _bind(self, tensors: dict[str, torch.Tensor]) -> None:
        words, index = self._words, self._program.words
        for name, tensor in tensors.items():
            if name in index:
                words[index[name]] = tensor.data_ptr()

    @property
    def done(self) -> int:
        return int(self._words[_DONE])

    def reset(self) -> None:
        self._words[_DONE] = 0

    def run(self, steps: int, tensors: dict[str, torch.Tensor]) -> Failure | None:
        """`tensors` must hold every port that isn't fixed, each dense and of the port's size."""
        if not self._checked:
            self._check(steps, tensors)
        self._bind(tensors)
        words = self._words
        words[_TOTAL], words[_DONE], words[_FAILED] = steps, 0, 0
        try:
            return self._finish()
        except KeyboardInterrupt:
            # Gradients are only put out by a run's last step, so one more is taken as the last.
            if 0 < words[_DONE] < steps and not words[_FAILED]:
                words[_TOTAL] = words[_DONE] + 1
                self._finish()
            raise
        finally:
            self.complete = words[_DONE] == words[_TOTAL]

    def _finish(self) -> Failure | None:
        words, library = self._words, self._library
        while words[_DONE] < words[_TOTAL]:
            library.guard()
            if library.run(words):
                raise HotloopError("There is not enough memory to run the program.")
            if words[_FAILED]:
                return Failure(words[_DONE], self._program.checks[words[_FAILED] - 1])
        return None


class CopyingRunner:
    """For XLA, which copies the state in and back once per call."""

    def __init__(self, program: Any, fixed: dict[str, torch.Tensor]) -> None:
        self._ports, self._call = program.ports, program.bind(fixed)
        self.done, self.complete = 0, False

    def reset(self) -> None:
        self.done = 0

    def run(self, steps: int, tensors: dict[str, torch.Tensor]) -> Failure | None:
        names = [name for name in tensors if name in self._ports]
        for name in names:
            role, _, shape = self._ports[name]
            shape = (steps, *shape) if role in ("data", "output") else shape
            tensor = tensors[name].detach()
            self._call[name] = tensor.as_strided((tensor.numel(),), (1,)).view(shape)
        try:
            failure: Failure | None = self._call.run(steps)
            return failure
        finally:
            self.done, self.complete = self._call.done, self._call.done == steps
            self._call.unbind(*names)
