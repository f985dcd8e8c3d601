"""Turns the ATen operations that a step dispatches, backward passes included, into a graph.

Each operation really runs, so that torch works out its shapes, raises its own errors and builds
its own backward pass. It is also lowered onto the symbolic values that `memory` holds for its
tensors. A view is only run: it reads the same storage, whose value is known already.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from hotloop._fuse.capture.aten import Operation, tensors_in
from hotloop._fuse.capture.branches import Branches
from hotloop._fuse.capture.memory import Block, Memory, require_supported, storage_id
from hotloop._fuse.capture.prefixes import Prefixes
from hotloop._fuse.capture.result import NumberInput
from hotloop._fuse.capture.step_draws import StepDraws
from hotloop._fuse.dispatching import DispatchMode, torch_function_off
from hotloop._fuse.graph import DTYPES, Graph, Sparse, Unsupported, Value
from hotloop._fuse.host import constructors
from hotloop._fuse.host.arithmetic import ArithmeticRecorder, Formula
from hotloop._fuse.host.bytecode import is_subscript
from hotloop._fuse.host.conversions import is_math
from hotloop._fuse.host.native_calls import is_numeric
from hotloop._fuse.host.numbers import Symbol
from hotloop._fuse.host.tracer import PythonTracer
from hotloop._fuse.host.values import HostCalls
from hotloop._fuse.lowering import lower, weak
from hotloop._fuse.refusal import EffectError, PackageError, RefusalError, failed
from hotloop._fuse.source import caller, here, is_installed, origin

aten = torch.ops.aten
_SPARSE_VIEWS = ("_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "detach")
_RESHAPING = ("set_", "resize_", "resize_as_")
_QUERIES = (
    "is_coalesced",
    "_nnz",
    "sparse_dim",
    "dense_dim",
    "is_same_size",
    "is_pinned",
    "_has_same_storage_numel",
)
_READS = ("_local_scalar_dense", "is_nonzero", "item", "equal", "allclose")
_COPYING = ("clone", "_to_copy", "_pin_memory")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_SHAPED_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_BATCH_NORM = "torch.nn.modules.batchnorm"  # whose cumulative average takes float() of its count
_BYTE_MASKS = "indexes with a mask of uint8, which torch has deprecated"


class Recorder(DispatchMode):
    """The dispatch mode. `poll` is called before each operation, and may abandon the recording.

    `outcomes` are those of the step's first tests of tensors, where a program has found them out.
    """

    calls: HostCalls

    def __init__(
        self,
        tracer: PythonTracer,
        poll: Callable[[], None],
        draws_are_inputs: bool,
        numbers_per_step: bool,
        outcomes: Sequence[bool],
    ) -> None:
        super().__init__()
        self.tracer, self.walk, self._poll = tracer, tracer.walk, poll
        self.graph = Graph()
        self.memory = Memory(self.graph)
        # `verify` needs each draw to have the shape that it has in eager torch.
        self.prefixes = Prefixes(pads_draws=not draws_are_inputs)
        self.operations: Counter[str] = Counter()
        self.arithmetic = ArithmeticRecorder(lambda line: self.calls.check(line))
        self.branches = Branches(self.memory, tracer, outcomes)
        self.has_host_calls = False
        self.blockers: list[RefusalError] | None = None  # a list, to go on past them
        self.item_kinds: set[type] = set()
        self.number_inputs: dict[str, NumberInput] = {}
        self._numbers_per_step = numbers_per_step
        self.conversions: list[tuple[dict[str, Any], str]] = []  # that the step turned out to need
        self.bounds: dict[str, Symbol] = {}  # of the randint call under way
        self.draws = StepDraws(self.graph, self.walk, draws_are_inputs)

    @property
    def needs_host(self) -> bool:
        """Whether the step is more than one straight program, so that a loop in it is best kept."""
        return self.has_host_calls or bool(self.branches.taken)

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Do the recorder's own work unrecorded, and remember a refusal that the step may catch."""
        was_tracing = self.tracer.pause()
        try:
            with torch_function_off():
                yield
        except RefusalError as error:
            self.tracer.refuse(error)
        except Unsupported as error:
            self.tracer.refuse(RefusalError("can't be compiled", str(error)))
        except Exception as error:
            self.tracer.refuse(failed(error))
        finally:
            if was_tracing:
                self.tracer.resume()

    def number(self, formula: Formula, dtype: torch.dtype) -> Value:
        """Add an input that Python works out anew for each call, or for each step."""
        port = f"number.{len(self.number_inputs)}"
        self.number_inputs[port] = NumberInput(formula, dtype)
        return self.graph.input(port, "data" if self._numbers_per_step else "hyper", (), dtype)

    def tensor_for(self, symbol: Symbol, dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor of no dimensions that holds the symbol's value on every call."""
        with self.unrecorded(), _disable_current_modes():
            tensor = torch.tensor(symbol._value, dtype=dtype, device="cpu")
            self.memory.define(tensor, self.number(symbol._formula, dtype))
            return tensor

    def want_conversion(self, name: str | None) -> None:
        """Note that a real number was asked for, perhaps by the builtin `name`, or by `math`.

        The next attempt then replaces that function with one that returns a proxy.
        """
        frame = caller()
        scope, names = frame.f_globals, frame.f_code.co_names
        if origin(frame.f_code.co_filename) == "user":
            self.conversions += constructors.called_by(frame)
        if name and (
            origin(frame.f_code.co_filename) == "user" or scope.get("__name__") == _BATCH_NORM
        ):
            self.conversions += [(scope, x) for x in names if x == name or is_math(scope.get(x))]

    def peek(self, tensor: torch.Tensor) -> Any:
        """Return the tensor's value in this recording.

        It may differ on later steps, so the caller must add a run-time check.
        """
        with self.unrecorded(), _disable_current_modes():
            return tensor.item()

    def may_read(self, *tensors: torch.Tensor) -> bool:
        """Whether Python may see these values, since they are the same on every step.

        An optimiser's count starts as a constant, but doesn't stay one.
        """
        with torch_function_off():
            if not all(map(self.memory.is_constant, tensors)):
                return False
        return not caller().f_globals.get("__name__", "").startswith("torch.optim")

    def refuse_read(self, conversion: str | None = None) -> NoReturn:
        """Refuse a read of a tensor's value. With a `conversion`, the next attempt may succeed."""
        self.want_conversion(conversion)
        frame = caller()
        # A function of NumPy or math that wants the value could be called by the host instead.
        at, function = self.tracer.native or (None, None)
        other = np.ndarray if is_subscript(frame) else None
        self.tracer.refuse(
            EffectError(
                "reads a tensor's value into Python, so its later steps could differ from this one",
                "Keep it a tensor, pass it to a function that hotloop.host marks, or return it.",
                function if at is frame and is_numeric(function) else other,
            )
        )

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._poll()
        operation = Operation(op, args, kwargs or {})
        with self.unrecorded():
            try:
                return self._record(operation)
            except (RefusalError, Unsupported) as error:
                if (
                    self.blockers is None
                    and type(error) is Unsupported
                    and self._is_aside(operation)
                ):
                    raise PackageError("can't be compiled", str(error)) from None
                if self.blockers is None or operation.is_random or operation.written():
                    raise
                return self._skip(operation, error)

    def _is_aside(self, operation: Operation) -> bool:
        """Whether a package runs it on none of the model's values, as a sampler does."""
        is_work = any(map(self.memory.is_work, operation.tensors()))
        return not is_work and is_installed(here().file)

    def record_whole(
        self,
        name: str,
        tensors: Sequence[torch.Tensor],
        run: Callable[[], Sequence[torch.Tensor]],
        lowered: Callable[[list[Value]], Sequence[Value]],
    ) -> list[torch.Tensor]:
        """Record many operations as one, which reads `tensors` and writes nothing."""
        self._poll()
        with self.unrecorded(), _disable_current_modes():
            for tensor in tensors:
                self._note_use(tensor, name)
            results = [x.clone(memory_format=torch.contiguous_format) for x in run()]
            self._define(results, lowered([self.memory.read(x) for x in tensors]))
            for tensor in results:
                self.memory.block(tensor).is_work = True
            self.operations[name] += 1
            self.tracer.note_work()
            return results

    def decide(self, flag: torch.Tensor) -> bool:
        """Branch on a tensor, as the step's own `if` would."""
        with self.unrecorded(), _disable_current_modes():
            return bool(flag.item() if self.memory.is_constant(flag) else self.branches.take(flag))

    def _skip(self, operation: Operation, error: Exception) -> Any:
        """Note a blocker, and go on with the operation's real result to look for more."""
        self.note_blocker(error)
        result = operation.run()
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and tensor.dtype in DTYPES:
                self.memory.define(tensor, self.graph.full(tensor.shape, 0, tensor.dtype))
        return result

    def note_blocker(self, error: Exception) -> None:
        assert self.blockers is not None
        self.tracer.refusal = None
        if not isinstance(error, RefusalError):
            error = RefusalError("can't be compiled", str(error))
        # What a backward pass can't do mostly follows from what the forward pass couldn't.
        if not self.blockers or torch._C._current_graph_task_id() < 0:
            self.blockers.append(error)

    def _record(self, operation: Operation) -> Any:
        (op, args, kwargs), name, memory = operation, operation.name, self.memory
        if op.namespace == "profiler" or name in _QUERIES or name == "record_stream":
            return operation.run()
        if _is_on_meta(operation):
            return operation.run()
        place = here()
        self.graph.place = f"{place.file}:{place.line}"
        if name in ("lift_fresh", "lift_fresh_copy") and not memory.knows(args[0]):
            memory.constant(args[0])
        for tensor in operation.tensors():
            self._note_use(tensor, name)
        if name in _READS:
            if self.may_read(*tensors_in(args)):
                return operation.run()
            value = None if args[1:] else self.branches.on_read(args[0])
            return self.refuse_read() if value is None else value
        if name == "nonzero" and not kwargs and self.may_read(args[0]):
            memory.constant(found := operation.run())
            return found
        if name in _RESHAPING:
            raise RefusalError(f"calls {name}()", "Make a new tensor, or copy_() into this one.")
        if operation.is_view or name in _SPARSE_VIEWS:
            return operation.run()
        self.operations[name] += 1
        is_work, writes = any(map(memory.is_work, operation.tensors())), memory.writes
        result = [self._compute(part) for part in operation.per_tensor()][-1]
        if (is_work and name not in _COPYING) or memory.writes > writes:
            has_weights = any(isinstance(x, torch.nn.Parameter) for x in operation.tensors())
            self.tracer.note_work(has_weights or memory.writes > writes)
        for tensor in tensors_in(result) if is_work else ():
            if not tensor.is_sparse and not tensor._is_zerotensor():
                memory.block(tensor).is_work = True
        return result

    def _note_use(self, tensor: torch.Tensor, name: str) -> None:
        require_supported(tensor)
        self.memory.used.add(id(tensor))
        self.prefixes.fix_length(tensor)
        if tensor.is_sparse:
            self.memory.read(tensor)
        elif not tensor._is_zerotensor():
            if self.tracer.host_call >= 0:
                self.tracer.last_read["storage", storage_id(tensor)] = self.tracer.host_call
            is_outside = self.memory.block(tensor).kind == "outside"
            if is_outside and isinstance(tensor, torch.nn.Parameter):
                self.walk.remember(tensor)
        snapshot = self.walk.tensors.get(id(tensor))
        if snapshot and not snapshot.leaf and name != "detach" and torch.is_grad_enabled():
            raise RefusalError(
                f"uses `{snapshot.path}`, which carries a gradient history from before the step",
                "Compute it inside the fused function, or detach() it.",
            )

    def _compute(self, operation: Operation) -> Any:
        """Run an operation for real, lower it, and give its results their symbolic values."""
        memory, name, named = self.memory, operation.name, operation.named()
        for tensor in operation.written():
            memory.back_up(tensor)
        if operation.is_random:
            self.draws.use_generator(operation)
        values = self._symbolic_arguments(operation)
        options = {key: self._symbolic(x) for key, x in operation.kwargs.items()}
        is_constant = (
            (name in _SHAPED_LIKE or all(map(memory.is_constant, operation.tensors())))
            and not operation.is_random
            and "empty" not in name
        )
        real = self.draws.private.run(operation)
        result, writes = lower(self.graph, operation.op, values, options)
        if operation.is_random and self.draws.are_inputs:
            result = self.draws.replaceable(result)
            writes = [x._replace(value=result) for x in writes]
        for key, position, value in writes:
            target = named[key] if position is None else named[key][position]
            if target.is_sparse:
                target.copy_(_sized_like(target, value))
            memory.write(target, value)
            if not target.is_sparse and target.numel():
                self._pass_on(memory.block(target), operation)
        if isinstance(result, Sparse) and not writes:
            real = _sized_like(real, result)
        self._define(real, result)
        for tensor in tensors_in(real) if is_constant else ():
            memory.mark_constant(tensor)
        return real

    def _symbolic_arguments(self, operation: Operation) -> tuple[object, ...]:
        (op, args, _), name = operation, operation.name
        values = [self._symbolic(x) for x in args]
        if name == "randint" and self.bounds:
            for index, argument in enumerate(op._schema.arguments):
                if argument.name in self.bounds:
                    formula = self.bounds[argument.name]._formula
                    values[index] = weak(self.number(formula, torch.int64))
        if name in _INDEXING and any(x is not None and x.dtype == torch.uint8 for x in args[1]):
            raise RefusalError(_BYTE_MASKS, "Convert it with .bool().")
        if name in _INDEXING and (name == "index" or args[2].dim()):
            values[1] = [x for index in args[1] for x in self._positions(index)]
        return tuple(values)

    def _pass_on(self, block: Block, write: Operation) -> None:
        """If `block` is a copy of `x[i]` for a dynamic index `i`, repeat a write to it in `x`."""
        if (copy := block.copy_of) is None:
            return
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in write.tensors())
        if learns or copy.frozen:
            raise RefusalError(
                "changes x[i] in place, for an i that changes",
                "Assign to it instead, as in x[i] = x[i] + y.",
            )
        copy.is_passing_on = True
        self._record(Operation(aten.index_put_.default, (copy.tensor, copy.index, copy.rows), {}))
        torch.autograd.graph.increment_version(copy.tensor)  # as the write to a view would
        copy.is_passing_on = False

    def _positions(self, index: torch.Tensor | None) -> list[object]:
        """Turn a mask made from constants, such as ~torch.eye(n), into the positions it picks."""
        if index is None or index.dtype != torch.bool or not index.dim():
            return [self._symbolic(index)]
        if not self.memory.is_constant(index) or not index.any():
            return [self._symbolic(index)]
        return [self.graph.constant(x.cpu().clone()) for x in index.nonzero().unbind(1)]

    def _symbolic(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self.memory.read(value)
        if value is torch.uint8:
            return torch.int32
        return [self._symbolic(x) for x in value] if isinstance(value, list | tuple) else value

    def _define(self, real: object, value: Any) -> None:
        if isinstance(real, torch.Tensor):
            require_supported(real)
            if value is not None:
                self.memory.define(real, value)
            else:
                self.memory.block(real, "made")
        elif isinstance(real, list | tuple):
            for pair in zip(real, value, strict=True):
                self._define(*pair)
        elif real is not None:
            self.refuse_read()


def _sized_like(real: torch.Tensor, value: Sparse) -> torch.Tensor:
    """Return a sparse tensor with as many rows as `value` has.

    torch merges rows with equal ids, so its count depends on the data. The program's doesn't.
    """
    ids = real._indices().new_zeros((1, *value.ids.shape))
    rows = real._values().new_zeros(value.rows.shape)
    return torch.sparse_coo_tensor(ids, rows, real.shape, check_invariants=False)


def _is_on_meta(operation: Operation) -> bool:
    """Forward mode works out some shapes on tensors that have no values."""
    device = operation.kwargs.get("device")
    if device is not None:
        return bool(device.type == "meta")
    return any(x.is_meta for x in operation.tensors())
