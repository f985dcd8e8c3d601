"""Runs torch's own decomposition of an operation on tensors that stand for symbolic values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..dispatching import DispatchMode, torch_function_off
from ..graph import Graph, Unsupported, Value
from ._refusals import REFUSED, refusal
from ._strided import read_strided

Lower = Callable[[Graph, OpOverload, Sequence[Any], Mapping[str, Any]], tuple[Any, Sequence[Any]]]

# An operation with no rule may decompose to a primitive that is defined by that same operation.
_open: ContextVar[tuple[object, ...]] = ContextVar("open decompositions", default=())


class _Symbol(torch.Tensor):
    """A contiguous tensor with no memory."""

    value: Value
    aliased: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def symbol_for(value: Value, aliased: bool = False) -> _Symbol:
    symbol = torch.Tensor._make_wrapper_subclass(
        _Symbol, value.shape, dtype=value.dtype, device=torch.device("cpu")
    )
    symbol.value, symbol.aliased = value, aliased
    return symbol


class _Lowering(DispatchMode):
    def __init__(self, graph: Graph, lower: Lower, name: str) -> None:
        super().__init__()
        self.graph, self.lower, self.name = graph, lower, name

    def value_of(self, tensor: torch.Tensor) -> Value:
        return tensor.value if isinstance(tensor, _Symbol) else self.graph.constant(tensor)

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        values, options = tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        if op is torch.ops.aten.as_strided.default:
            offset = values[3] if len(values) > 3 else None
            result, writes = read_strided(values[0], values[1], values[2], offset or 0), ()
        else:
            result, writes = self.lower(self.graph, op, values, options)  # type: ignore[assignment]
        if not writes:
            if op.is_view and isinstance(args[0], _Symbol):
                args[0].aliased = True
            return tree_map_only(Value, lambda value: symbol_for(value, op.is_view), result)
        # A symbol doesn't know its views, so only one that has none may be written.
        target = args[0]
        is_simple = len(writes) == 1 and writes[0][:2] == (op._schema.arguments[0].name, None)
        if not is_simple or not isinstance(target, _Symbol) or target.aliased:
            raise Unsupported(refusal(self.name))
        target.value = result
        return target


@contextlib.contextmanager
def on_symbols(graph: Graph, lower: Lower, name: str) -> Iterator[Callable[[torch.Tensor], Value]]:
    """Lower the torch code that runs on symbols here. Yields what gives a symbol's value."""
    mode = _Lowering(graph, lower, name)
    with _disable_current_modes(), torch_function_off(), torch.no_grad(), mode:
        yield mode.value_of


def _decomposition(op: OpOverload | OpOverloadPacket) -> Callable[..., Any] | None:
    if isinstance(op, OpOverloadPacket):
        return op  # torch picks the overload, and dispatches it.
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op in decomposition_table:
        return decomposition_table[op]
    return op.decompose if op._can_decompose() else None


def decompose(
    graph: Graph,
    lower: Lower,
    op: OpOverload | OpOverloadPacket,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    name, function = op.__name__.partition(".")[0], _decomposition(op)
    if function is None or name in REFUSED or _open.get().count(op) > 2:
        raise Unsupported(refusal(name))
    mode, token = _Lowering(graph, lower, name), _open.set((*_open.get(), op))
    # With no number among its arguments, those that a decomposition uses are its own. GELU and its
    # gradient then share an erf.
    has_numbers = any(isinstance(x, int | float) for x in tree_leaves((args, kwargs)))
    try:
        with _disable_current_modes(), torch_function_off(), torch.no_grad():
            symbols, options = tree_map_only(Value, symbol_for, (args, kwargs))
            with mode, contextlib.nullcontext() if has_numbers else graph.fixed_numbers():
                result = function(*symbols, **options)
            if result is NotImplemented:
                raise Unsupported(refusal(name))
            return tree_map_only(torch.Tensor, mode.value_of, result)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise Unsupported(refusal(name)) from error
    finally:
        _open.reset(token)
