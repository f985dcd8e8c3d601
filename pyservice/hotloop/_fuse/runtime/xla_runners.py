"""Runs a step on XLA, moving only the rows that it touches of any large table."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch

from hotloop._backend import Backend
from hotloop._bridge import Failure, NativeProgram, Port
from hotloop._fuse.graph import Encoded, Graph, compiled, paging
from hotloop._fuse.lowering import gather_rows
from hotloop._lock import to_completion
from hotloop._xla import tensors as crossing
from hotloop._xla.backend import Xla
from hotloop._xla.tensor_call import TensorCall
from hotloop._xla.wiring import Tensors, window

# Copying this many bytes takes about as long as paging them does for one step.
LARGE = 2**20
_MOST_PAGED_AT_ONCE = 2**24  # bytes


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
        self._calls: tuple[TensorCall, TensorCall] | None = None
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
        given, matrices = dict(tensors), {}
        for table in self._split.tables:
            whole = tensors[table.port] if table.port in tensors else self._fixed[table.port]
            matrices[table] = window(whole, 0, whole.numel()).view(-1, table.width)
            given[table.ids] = whole.new_empty(steps * table.rows, dtype=torch.int64)
        finder, step = self._calls or self._load(given)
        finder.run(steps, given)
        for table, matrix in matrices.items():
            given[table.page] = page = matrix.index_select(0, given[table.ids])
            if table.is_written:
                given[table.new_page] = torch.empty_like(page)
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

    def _load(self, given: Tensors) -> tuple[TensorCall, TensorCall]:
        backend, bound = self._step.backend, {**self._fixed, **given}
        finder, step = self._split.finder, self._split.step
        # Ids that come from the host's tensors alone are worked out there.
        is_on_host = all(bound[x].is_cpu for x in finder.structure.names if x in bound)
        self._calls = (
            self._call(Xla("cpu") if is_on_host else backend, finder),
            self._call(backend, step),
        )
        return self._calls

    def _call(self, backend: Xla, encoded: Encoded) -> TensorCall:
        program = compiled(encoded.structure, 1, backend.build)
        numbers = {name: torch.from_numpy(x) for name, x in encoded.numbers.items()}
        return TensorCall(backend.load(program).compiled, {**self._fixed, **numbers})


def _part(ports: Mapping[str, Port], tensors: Tensors, start: int, count: int) -> Tensors:
    """The tensors of `count` steps from `start`."""
    part = dict(tensors)
    for name, tensor in tensors.items():
        if name in ports and ports[name].is_per_step:
            size = math.prod(ports[name].shape)
            part[name] = window(tensor, start * size, count * size)
    return part
