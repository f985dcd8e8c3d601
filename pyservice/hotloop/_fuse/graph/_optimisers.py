"""torch's optimisers, as calls of the rules in `julia/src/models/optimisers.jl`."""

from collections.abc import Mapping
from typing import Any

import torch

from . import ops
from ._sparse import Sparse, as_sparse
from ._value import Unsupported, Value

# Each optimiser's rule, the settings that it always has, and those that a zero switches off.
_RULES = {
    "SGD": ("sgd", ("lr",), ("momentum", "dampening", "weight_decay")),
    "Adagrad": ("adagrad", ("lr", "eps"), ("lr_decay", "weight_decay")),
    "RMSprop": ("rmsprop", ("lr", "alpha", "eps"), ("momentum", "weight_decay")),
    "Adam": ("adam", ("lr", "beta1", "beta2", "eps"), ("weight_decay",)),
    "AdamW": ("adam", ("lr", "beta1", "beta2", "eps"), ("weight_decay",)),
    "SparseAdam": ("adam", ("lr", "beta1", "beta2", "eps"), ()),
}


def _is_on(setting: Value | float) -> bool:
    return isinstance(setting, Value) or setting != 0


def _layout(kind: str, options: Mapping[str, Any]) -> tuple[dict[str, str], tuple[int, ...]]:
    """The rule's name for each entry of torch's state, and its flags."""
    momentum = {"momentum_buffer": "velocity"} if _is_on(options.get("momentum", 0)) else {}
    if kind == "SGD":
        return momentum, (int(options.get("nesterov", False)),)
    if kind == "Adagrad":
        return {"sum": "squares"}, ()
    if kind == "RMSprop":
        mean = {"grad_avg": "m"} if options.get("centered") else {}
        return {**mean, "square_avg": "v", **momentum}, (len(mean),)
    peak = {"max_exp_avg_sq": "peak"} if options.get("amsgrad") else {}
    return {"exp_avg": "m", "exp_avg_sq": "v", **peak}, (len(peak), int(kind == "SparseAdam"))


def _settings(kind: str, param: Value, options: Mapping[str, Any]) -> dict[str, Value]:
    _, always, optional = _RULES[kind]
    given = {**options, **dict(zip(("beta1", "beta2"), options.get("betas", ()), strict=False))}
    names = [*always, *(name for name in optional if _is_on(given.get(name, 0)))]
    settings = {name: param.graph.setting(name, given[name]) for name in names}
    if "weight_decay" in settings and options.get("decoupled_weight_decay", kind == "AdamW"):
        settings["decoupled_decay"] = settings.pop("weight_decay")
    return settings


def step(
    kind: str,
    param: Value,
    grad: Value | Sparse,
    state: Mapping[str, Value],
    options: Mapping[str, Any],
) -> tuple[Value, dict[str, Value]]:
    if kind not in _RULES:
        raise Unsupported(f"{kind} can't be compiled. Use one of {', '.join(_RULES)}.")
    graph, settings = param.graph, _settings(kind, param, options)
    slots, flags = _layout(kind, options)
    new = dict(state)
    if "step" in state:
        new["step"] = state["step"] + 1
    if "started" in state:
        new["started"] = graph.full(state["started"].shape, True, torch.bool)
    if isinstance(grad, Sparse):
        if kind not in ("SGD", "Adagrad", "SparseAdam") or "weight_decay" in settings:
            raise Unsupported(
                "A sparse gradient needs SGD, Adagrad or SparseAdam, without weight decay."
            )
        if "momentum" in settings:
            grad = grad.dense()
    elif kind == "SparseAdam":
        raise Unsupported("SparseAdam needs sparse gradients. Use Adam for the other parameters.")
    elif kind == "SGD" and settings.keys() == {"lr"}:
        # Plain descent leaves the rows with no gradient as they are.
        sparse = as_sparse(grad)
        grad = sparse if sparse and sparse.ids.size < param.shape[0] else grad

    shape, rows = param.shape, {}
    if isinstance(grad, Sparse) and param.size:
        shape, rows = (shape[0], param.size // shape[0]), {"ids": grad.ids}
        grad = ops.reshape(grad.rows, (grad.ids.size, shape[1]))
    if isinstance(grad, Sparse) or grad.size == 0:
        return param, new
    count = state.get("step", state.get("started", graph.full((), 1, torch.float64)))
    args = {
        "x": ops.reshape(param, shape),
        "g": -grad if options.get("maximize") else grad,
        "steps": ops.reshape(count, ()).to(torch.float64),
        **{name: ops.reshape(state[key], shape) for key, name in slots.items()},
        **rows,
        **settings,
    }
    like = [args[name] for name in ("x", *slots.values())]
    stepped = graph.results(_RULES[kind][0], tuple(args.values()), like, (*flags, *args))
    weights, *new_slots = (ops.reshape(x, param.shape) for x in stepped)
    return weights, new | dict(zip(slots, new_slots, strict=True))
