"""Finds the rule for an operation, and makes functions of the forms that write to an argument."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ..graph import Graph, Sparse, Unsupported, Value, ops
from ._decompose import decompose
from ._layers import running_statistics
from ._refusals import refusal
from ._table import RULES, SPARSE_RULES, Weak

_FOREACH = "_foreach_"


class Write(NamedTuple):
    """The new value of an argument, or of element `index` of one that is a list."""

    argument: str
    index: int | None  # type: ignore[assignment]
    value: Any


class _Form(NamedTuple):
    name: str
    """The name of the operation that returns its result and writes nothing."""
    positional: tuple[str, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    takes_dtype: bool


@functools.cache
def _form(op: OpOverload) -> _Form:
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    outs = tuple(a.name for a in arguments if a.is_out)
    if name.endswith("_") and not name.endswith("__") and name not in RULES:
        name = name[:-1]
    takes_dtype = any(
        a.name == "dtype" and a.kwarg_only
        for overload in (op.overloadpacket.overloads() if outs else ())
        for a in getattr(op.overloadpacket, overload)._schema.arguments
    )
    return _Form(name, tuple(a.name for a in arguments), written, outs, takes_dtype)


def lower(
    graph: Graph, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> tuple[Any, list[Write]]:
    """The result of `op` on symbolic values, and the new values of the arguments that it writes."""
    form, kwargs = _form(op), dict(kwargs or {})
    named = {**dict(zip(form.positional, args, strict=False)), **kwargs}
    if op.namespace not in ("aten", "prims"):
        raise Unsupported(refusal(str(op)))
    if "batch_norm" in form.name and form.name in RULES and not form.outs:
        result = RULES[form.name](graph, *args, **kwargs)
        return result, [Write(key, None, x) for key, x in running_statistics(named).items()]
    outs = [kwargs.pop(name) for name in form.outs]
    if form.takes_dtype and kwargs.get("dtype") is None and isinstance(outs[0], Value):
        kwargs["dtype"] = outs[0].dtype
    if form.written and form.written not in (form.outs, form.positional[:1]):
        raise Unsupported(refusal(form.name))
    if op.namespace == "prims":
        return decompose(graph, lower, op, args, kwargs), []
    result = _call(graph, form.name, None if form.written else op, args, kwargs)
    if not form.written:
        return result, []

    writes = []
    results = result if len(form.written) > 1 else [result]
    for name, new in zip(form.written, results, strict=True):
        if isinstance(named[name], list | tuple):
            pairs = enumerate(zip(named[name], new, strict=True))
            writes += [Write(name, i, _stored(old, x, bool(outs))) for i, (old, x) in pairs]
        else:
            writes.append(Write(name, None, _stored(named[name], new, bool(outs))))
    values = tuple(write.value for write in writes)
    returned = len(op._schema.returns)
    return values[0] if returned == 1 else values if returned else None, writes


def _stored(old: Value | Sparse, new: Value | Sparse, resizes: bool) -> Value | Sparse:
    if isinstance(old, Sparse) or isinstance(new, Sparse):
        return new
    return new.to(old.dtype) if resizes else ops.broadcast(new.to(old.dtype), old.shape)


def _call(
    graph: Graph, name: str, op: OpOverload | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if name.startswith(_FOREACH):
        return _for_each(graph, name.removeprefix(_FOREACH), args, kwargs)
    if any(isinstance(arg, Sparse) for arg in args):
        if name not in SPARSE_RULES:
            raise Unsupported(
                f"{name} of a sparse tensor can't be compiled. Make the embedding dense, with "
                "sparse=False."
            )
        return SPARSE_RULES[name](graph, *args, **kwargs)
    if name in RULES:
        return RULES[name](graph, *args, **kwargs)
    if op is None and not hasattr(torch.ops.aten, name):
        raise Unsupported(refusal(name))
    args = [arg.value if isinstance(arg, Weak) else arg for arg in args]
    return decompose(graph, lower, op or getattr(torch.ops.aten, name), args, kwargs)


def _for_each(graph: Graph, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    if name in ("addcmul", "addcdiv") and len(args) > 3 and isinstance(args[3], Value):
        scalars = [Weak(ops.reshape(ops.narrow(args[3], 0, i, 1), ())) for i in range(count)]
        args = [*args[:3], scalars]
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    name = "linalg_vector_norm" if name == "norm" else name
    if name == "linalg_vector_norm" and len(columns) > 2:
        kwargs = {**kwargs, "dtype": columns.pop()[0]}
    return [_call(graph, name, None, row, kwargs) for row in zip(*columns, strict=True)]
