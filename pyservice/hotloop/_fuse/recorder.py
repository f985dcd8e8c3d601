"""Turns the ATen operations that a step dispatches, backward passes included, into a graph."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotloop._fuse.graph import Graph, Sparse, Unsupported
from hotloop._fuse.lowering import lower, weak
from hotloop._fuse.memory import Block, Memory, require_supported
from hotloop._fuse.numbers import Formula, Symbol
from hotloop._fuse.reach import Reach
from hotloop._fuse.source import Place, RefusalError, asserted, caller, here, origin, stack
from hotloop._fuse.watch import Watch

aten = torch.ops.aten
_SPARSE_VIEWS = ("_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "detach")
_HIDDEN_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
_RESHAPING = ("set_", "resize_", "resize_as_")
_QUERIES = ("is_coalesced", "_nnz", "sparse_dim", "dense_dim", "is_same_size", "is_pinned")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_SHAPED_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_CONSTRAINTS = "torch.distributions.constraints"
# Where torch itself reads a value, the user can't just keep it a tensor.
_REWRITES = {
    "torch.optim.swa_utils": "Average in place: for each pair of parameters, under "
    "torch.no_grad(), average.lerp_(parameter, 1 - decay).",
    "torch.nn.modules.batchnorm": "Give the layer a momentum other than None.",
    "torch.nn.init": "Draw with torch.randn or torch.rand, and clamp() if need be.",
}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__


class Recorder(TorchDispatchMode):
    def __init__(self, reach: Reach) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reach, self.watch = reach, Watch(reach)
        self.graph = Graph()
        self.memory = Memory(self.graph)
        self.operations: Counter[str] = Counter()
        self.conditions: list[tuple[Formula, Any, Place]] = []
        self.logged_kinds: set[type] = set()
        self.formulas: dict[str, tuple[Formula, torch.dtype]] = {}  # by port
        self.ran_backward = False
        self.draws: list[Any] = []
        self.generators: dict[torch.Generator | None, torch.Tensor | None] = {}
        self.conversions: list[tuple[dict[str, Any], str]] = []  # that the step turned out to need
        self.bounds: dict[str, Any] = {}  # of the randint call under way, where they are symbols

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Do the recorder's own work unrecorded, and remember a refusal that the step may catch."""
        was_watching = self.watch.pause()
        try:
            with torch._C.DisableTorchFunction():
                yield
        except RefusalError as error:
            self.watch.refuse(error)
        except Unsupported as error:
            self.watch.refuse(RefusalError("can't be compiled", str(error)))
        except Exception as error:
            self.watch.refuse(failed(error))
        finally:
            if was_watching:
                self.watch.resume()

    def number(self, formula: Formula, dtype: torch.dtype) -> Any:
        """A value that Python works out anew for each call."""
        port = f"number.{len(self.formulas)}"
        self.formulas[port] = formula, dtype
        return self.graph.input(port, "hyper", (), dtype)

    def tensor_for(self, symbol: Symbol, dtype: torch.dtype) -> torch.Tensor:
        with self.aside(), _disable_current_modes():
            tensor = torch.tensor(symbol._value, dtype=dtype, device="cpu")
            self.memory.define(tensor, self.number(symbol._formula, dtype))
            return tensor

    def assume(self, formula: Formula, value: Any) -> None:
        """The recording holds only while a formula of the call's numbers has this value."""
        self.conditions.append((formula, value, here()))

    def peek(self, tensor: torch.Tensor) -> Any:
        """This step's value. Whoever asks must have the program check what they make of it."""
        with self.aside(), _disable_current_modes():
            return tensor.item()

    def refuse_read(self, conversion: str | None = None) -> NoReturn:
        frame = caller()
        if conversion in frame.f_code.co_names and origin(frame.f_code.co_filename) == "user":
            self.conversions.append((frame.f_globals, conversion))
        self.watch.refuse(
            RefusalError(
                "reads a tensor's value into Python, so its later steps could differ from this one",
                _REWRITES.get(frame.f_globals.get("__name__", ""))
                or "Keep it a tensor (torch.where in place of `if`, sum(xs) / len(xs) for "
                "np.mean), or return it and use it outside the fused function.",
            )
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.aside():
            return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, memory = op.overloadpacket.__name__, self.memory
        if op.namespace == "profiler" or name in _QUERIES:
            return op(*args, **kwargs)
        place = here()
        self.graph.place = f"{place.file}:{place.line}"
        if name in ("lift_fresh", "lift_fresh_copy") and not memory.knows(args[0]):
            memory.constant(args[0])
        for tensor in tensors_in([*args, *kwargs.values()]):
            self._meet(tensor, name)
        if name in ("_local_scalar_dense", "is_nonzero", "item", "equal", "allclose"):
            if self.may_read(*tensors_in(args)):
                return op(*args, **kwargs)
            return self.refuse_read() if args[1:] else self._assertion(args[0])
        if name == "nonzero" and not kwargs and self.may_read(args[0]):
            memory.constant(found := op(*args))
            return found
        if name in _RESHAPING:
            raise RefusalError(f"calls {name}()", "Make a new tensor, or copy_() into this one.")
        is_view = op.is_view or name in _HIDDEN_VIEWS or torch.Tag.inplace_view in op.tags
        if is_view or name in _SPARSE_VIEWS:
            return op(*args, **kwargs)
        self.operations[name] += 1
        return self._compute(op, name, args, kwargs)

    def may_read(self, *tensors: torch.Tensor) -> bool:
        """Whether every step has the same values here. An optimiser's count only starts so."""
        with torch._C.DisableTorchFunction():
            if not all(map(self.memory.is_settled, tensors)):
                return False
        return not caller().f_globals.get("__name__", "").startswith("torch.optim")

    def _meet(self, tensor: torch.Tensor, name: str) -> None:
        require_supported(tensor)
        self.memory.used.add(id(tensor))
        if tensor.is_sparse:
            self.memory.read(tensor)
        elif not tensor._is_zerotensor():
            is_outside = self.memory.block(tensor).kind == "outside"
            if is_outside and isinstance(tensor, torch.nn.Parameter):
                self.reach.remember(tensor)
        entry = self.reach.tensors.get(id(tensor))
        if entry and not entry.leaf and name != "detach" and torch.is_grad_enabled():
            raise RefusalError(
                f"uses `{entry.path}`, which carries a gradient history from before the step",
                "Compute it inside the fused function, or detach() it.",
            )

    def _compute(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        memory, schema = self.memory, op._schema.arguments
        named = {x.name: value for x, value in zip(schema, args, strict=False)} | kwargs
        for argument in schema:
            writes = argument.alias_info is not None and argument.alias_info.is_write
            if writes or argument.name in ("running_mean", "running_var"):
                for tensor in tensors_in(named.get(argument.name)):
                    memory.protect(tensor)
        if is_random(op):
            self._use_generator(named.get("generator"))
        values = [self._symbolic(x) for x in args]
        if name == "randint" and self.bounds:
            for index, argument in enumerate(schema):
                if argument.name in self.bounds:
                    formula = self.bounds[argument.name]._formula
                    values[index] = weak(self.number(formula, torch.int64))
        if name in _INDEXING and (name == "index" or args[2].dim()):
            values[1] = [x for index in args[1] for x in self._positions(index)]
        inputs = () if name in _SHAPED_LIKE else tensors_in([*args, *kwargs.values()])
        settled = all(map(memory.is_settled, inputs)) and not is_random(op) and "empty" not in name
        options = {key: self._symbolic(x) for key, x in kwargs.items()}
        real = op(*args, **kwargs)
        result, changed = lower(self.graph, op, tuple(values), options)
        for key, position, value in changed:
            target = named[key] if position is None else named[key][position]
            if target.is_sparse:
                target.copy_(_sized_like(target, value))
            memory.write(target, value)
            if not target.is_sparse and target.numel():
                self._pass_on(memory.block(target), [*args, *kwargs.values()])
        if isinstance(result, Sparse) and not changed:
            real = _sized_like(real, result)
        self._define(real, result)
        for tensor in tensors_in(real) if settled else ():
            memory.settle(tensor)
        if is_random(op):
            self.draws += [memory.read(tensor) for tensor in tensors_in(real)]
        return real

    def _pass_on(self, block: Block, operands: list[Any]) -> None:
        """Repeat a write to `x[i]` in `x`, if `i` moves."""
        if (original := block.original) is None:
            return
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(operands))
        if learns or original.frozen:
            raise RefusalError(
                "changes x[i] in place, for an i that changes",
                "Assign to it instead, as in x[i] = x[i] + y.",
            )
        original.is_passing_on = True
        self._record(aten.index_put_.default, (original.tensor, original.index, original.rows), {})
        original.is_passing_on = False

    def _positions(self, index: torch.Tensor | None) -> list[Any]:
        """A mask made from constants, such as ~torch.eye(n), picks the same places each time."""
        if index is None or index.dtype != torch.bool or not index.dim():
            return [self._symbolic(index)]
        if not self.memory.is_settled(index) or not index.any():
            return [self._symbolic(index)]
        return [self.graph.constant(x.cpu().clone()) for x in index.nonzero().unbind(1)]

    def _symbolic(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.memory.read(value)
        return [self._symbolic(x) for x in value] if isinstance(value, list | tuple) else value

    def _define(self, real: Any, value: Any) -> None:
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

    def _use_generator(self, generator: torch.Generator | None) -> None:
        if generator is not None:  # each dispatch wraps it anew
            known = (x for x, _ in self.reach.seen.values() if isinstance(x, torch.Generator))
            generator = next((x for x in known if x._cdata == generator._cdata), None)  # type: ignore[attr-defined]
            if generator is None:
                raise RefusalError("draws from a new generator", "Make it outside the function.")
        if generator not in self.generators:
            self.generators[generator] = None if generator is None else generator.get_state()
        if len(self.generators) > 1:
            raise RefusalError(
                "draws from more than one generator",
                "Give every draw the same generator=, or none.",
            )

    def _assertion(self, tensor: torch.Tensor) -> Any:
        """Allow a test of a tensor whose only other outcome is an exception."""
        frame = caller()
        wanted = asserted(frame)
        if wanted is None and frame.f_globals.get("__name__") == _CONSTRAINTS:
            # A matrix's check returns early once it has failed, and validation then raises.
            frame = next(x for x in stack(frame) if x.f_globals.get("__name__") != _CONSTRAINTS)
            if frame.f_globals.get("__name__") == "torch.distributions.distribution":
                wanted = True
        if wanted is None:
            self.refuse_read()
        flag = self.graph.cast(self.memory.read(tensor), torch.bool)
        what = "An assertion fails"
        if "distributions" in frame.f_code.co_filename and "self" in frame.f_locals:
            kind, parameter = type(frame.f_locals["self"]).__name__, frame.f_locals.get("param")
            what = f"A value is outside the support of {kind}"
            if parameter is not None:
                what = f"The {parameter} of {kind} is invalid"
        self.graph.check(flag if wanted else ~flag, f"{what} ({self.graph.place})")
        if bool(tensor.item()) != wanted:
            self.watch.refusal = self.watch.refusal or RefusalError("fails", f"{what}.", bad=True)
        return tensor.item()


def failed(error: Exception) -> RefusalError:
    refusal = RefusalError("fails", f"{type(error).__name__}: {error}", bad=True)
    refusal.__cause__ = error
    return refusal


def _sized_like(real: torch.Tensor, value: Any) -> torch.Tensor:
    """A sparse tensor with as many rows as `value`: torch merges some rows, by their ids."""
    ids = real._indices().new_zeros((1, *value.ids.shape))
    rows = real._values().new_zeros(value.rows.shape)
    return torch.sparse_coo_tensor(ids, rows, real.shape, check_invariants=False)
