"""Runs a step on XLA, moving only the rows that it touches of any large table."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

from hotloop._arrays import torch_dtype
from hotloop._backend import Backend
from hotloop._bridge import Failure, NativeProgram, Port
from hotloop._fuse.graph import Encoded, Graph, compiled, paging
from hotloop._fuse.lowering import gather_rows
from hotloop._fuse.runtime.runners import NativeRunner
from hotloop._lock import to_completion
from hotloop._xla import tensors as crossing
from hotloop._xla.backend import Xla
from hotloop._xla.store import PrintedProgram
from hotloop._xla.tensor_call import TensorCall
from hotloop._xla.wiring import Tensors, window

# Copying this many bytes takes about as long as paging them does for one step.
LARGE = 2**20
_MOST_PAGED_AT_ONCE = 2**22  # bytes, as many as an execution takes


class XlaStep:
    """A step's programs for XLA. `storages` are the tensors that it keeps using."""

    def __init__(
        self, backend: Backend, graph: Graph, program: NativeProgram, storages: Tensors
    ) -> None:
        assert isinstance(backend, Xla)
        self.backend, self.program = backend, program
        # XLA reads a tensor where it is, but only on its own device, and never writes to one.
        costly = [
            name
            for name, x in storages.items()
            if x.nbytes >= LARGE
            and (graph.ports[name].is_written or not crossing.can_alias(backend.xla_device, x))
        ]
        gather = functools.partial(gather_rows, always=True)
        self.split = paging.split(graph, costly, gather) if costly else None

    def runner(self, fixed: Tensors) -> TensorCall | PagingRunner:
        if self.split is None:
            return TensorCall(self.backend.load(self.program).compiled, fixed)
        return PagingRunner(self, self.split, fixed)


class PagingRunner:
    """Takes steps by the two programs of `paging`, or by the whole one if that moves less."""

    def __init__(self, step: XlaStep, split: paging.Split, fixed: Tensors) -> None:
        self._step, self._split, self._fixed = step, split, fixed
        self._ports = step.program.ports
        self._kept = {x: _matrix(x, fixed) for x in split.tables if x.port in fixed}
        self._calls: tuple[NativeRunner | TensorCall, TensorCall] | None = None
        self._decided: list[tuple[str, int, torch.dtype]] = []
        self._pages: dict[paging.Table, torch.Tensor] = {}
        self._scratch: tuple[int, Tensors] = 0, {}  # for the latest number of steps
        self._whole: TensorCall | None = None
        sizes = [(x, self._ports[x.port]) for x in split.tables]
        self._table_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for _, x in sizes)
        page_bytes = sum(x.rows * x.width * port.dtype.itemsize for x, port in sizes)
        self._most_steps = max(1, _MOST_PAGED_AT_ONCE // page_bytes) if split.looks_ahead else 1
        self.done, self.complete = 0, False

    def reset(self) -> None:
        self.done, self.complete = 0, False

    def run(self, steps: int, tensors: Tensors) -> Failure | None:
        self.reset()
        if not self._split.looks_ahead and steps * LARGE > self._table_bytes:
            return self._run_whole(steps, tensors)
        while self.done < steps:
            count = min(steps - self.done, self._most_steps)
            part = tensors if count == steps else _part(self._ports, tensors, self.done, count)
            if (failure := self._run_paged(count, part)) is not None:
                self.complete = False
                return Failure(self.done, failure.message)
        return None

    def _run_whole(self, steps: int, tensors: Tensors) -> Failure | None:
        if self._whole is None:
            loaded = self._step.backend.load(self._step.program)
            self._whole = TensorCall(loaded.compiled, self._fixed)
        self._whole.reset()
        try:
            return self._whole.run(steps, tensors)
        finally:
            self.done, self.complete = self._whole.done, self._whole.complete

    def _run_paged(self, steps: int, tensors: Tensors) -> Failure | None:
        finder, step = self._calls or self._load(tensors)
        matrices = {
            table: _matrix(table, tensors) if table.port in tensors else self._kept[table]
            for table in self._split.tables
        }
        if self._scratch[0] != steps:
            self._scratch = steps, self._new_scratch(matrices, steps)
        given = {**tensors, **self._scratch[1]}
        finder.run(steps, given)
        for table, matrix in matrices.items():
            torch.index_select(matrix, 0, given[table.ids], out=given[table.page])
        start = self.done

        def finish() -> None:
            for table, matrix in matrices.items() if step.done else ():
                if table.is_written:
                    matrix.index_copy_(0, given[table.ids], given[table.new_page])
            if step.done:
                self.done, self.complete = start + step.done, step.complete

        step.reset()
        try:
            return step.run(steps, given)
        finally:
            to_completion(finish)

    def _new_scratch(self, matrices: Mapping[paging.Table, torch.Tensor], steps: int) -> Tensors:
        """The ports that pass between the two programs, and from the second to the tables."""
        scratch = {}
        for table, matrix in matrices.items():
            if table not in self._pages:  # it is kept, since fresh memory is slow to touch
                self._pages[table] = matrix.new_empty((self._most_steps * table.rows, table.width))
            scratch[table.page] = page = self._pages[table][: steps * table.rows]
            scratch[table.ids] = matrix.new_empty(len(page), dtype=torch.int64)
            if table.is_written:
                scratch[table.new_page] = torch.empty_like(page)
        for name, size, dtype in self._decided:
            scratch[name] = torch.empty(steps * size, dtype=dtype, device="cpu")
        return scratch

    def _load(self, tensors: Tensors) -> tuple[NativeRunner | TensorCall, TensorCall]:
        backend, split = self._step.backend, self._split
        program, fixed = self._program(split.step)
        step = TensorCall(backend.load(program).compiled, fixed)
        program, fixed = self._program(split.finder)
        ports = [(name, program.ports[name]) for name in split.decided]
        self._decided = [(name, math.prod(x.shape), torch_dtype(x.dtype)) for name, x in ports]
        # Ids that come from the host's tensors alone, and are for its tables, are worked out there.
        bound, names = {**fixed, **tensors}, [*program.ports, *(x.port for x in split.tables)]
        is_on_host = all(bound[name].is_cpu for name in names if name in bound)
        if is_on_host and not isinstance(program, PrintedProgram):
            self._calls = NativeRunner(program, fixed), step
        else:
            loaded = (Xla("cpu") if is_on_host else backend).load(program)
            self._calls = TensorCall(loaded.compiled, fixed), step
        return self._calls

    def _program(self, encoded: Encoded) -> tuple[NativeProgram, Tensors]:
        program = compiled(encoded.structure, 1, self._step.backend.build)
        numbers = {name: torch.from_numpy(x) for name, x in encoded.numbers.items()}
        return program, {**self._fixed, **numbers}


Runner: TypeAlias = NativeRunner | TensorCall | PagingRunner


def _matrix(table: paging.Table, tensors: Tensors) -> torch.Tensor:
    whole = tensors[table.port]
    return window(whole, 0, whole.numel()).view(-1, table.width)


def _part(ports: Mapping[str, Port], tensors: Tensors, start: int, count: int) -> Tensors:
    """The tensors of `count` steps from `start`."""
    part = dict(tensors)
    for name, tensor in tensors.items():
        if name in ports and ports[name].is_per_step:
            size = math.prod(ports[name].shape)
            part[name] = window(tensor, start * size, count * size)
    return part
