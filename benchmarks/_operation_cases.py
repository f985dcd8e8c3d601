"""The torch code that exercises each operation of the engine's table.

A case is an expression. Its names are torch's functions and the inputs of `inputs`.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

Inputs = dict[str, Callable[[], torch.Tensor]]


def inputs(size: int) -> Inputs:
    """Makers of square matrices with `size` elements, of a vector of as many, and of ids."""
    side = math.isqrt(size)
    square = (side, side)
    return {
        "x": lambda: torch.randn(square),
        "y": lambda: torch.randn(square),
        "p": lambda: torch.rand(square) * 0.9 + 0.05,
        "x64": lambda: torch.randn(square, dtype=torch.float64),
        "y64": lambda: torch.randn(square, dtype=torch.float64),
        "p64": lambda: torch.rand(square, dtype=torch.float64) * 0.9 + 0.05,
        "i": lambda: torch.randint(side, square),
        "j": lambda: torch.randint(1, 9, square),
        "mask": lambda: torch.rand(square) < 0.5,
        "other": lambda: torch.rand(square) < 0.5,
        "v": lambda: torch.rand(size),
        "row": lambda: torch.randn(side),
        "edges": lambda: torch.randn(side).sort().values,
        "ids": lambda: torch.randperm(side),
    }


def _in_both_floats(form: str) -> list[str]:
    return [form.format(x="x", y="y", p="p"), form.format(x="x64", y="y64", p="p64")]


_OF_ANY = ("exp", "expm1", "tanh", "sigmoid", "sin", "cos", "erf", "floor", "round")
_REDUCTIONS = {"sum": "sum", "prod": "prod", "maximum": "amax", "minimum": "amin"}

TWINS: dict[str, list[str]] = {
    **{op: _in_both_floats(op + "({x})") for op in _OF_ANY},
    **{op: _in_both_floats(op + "({p})") for op in ("sqrt", "log", "log1p")},
    **{op: [f"{f}(x)", f"{f}(x, 0)", f"{f}(x, 1)"] for op, f in _REDUCTIONS.items()},
    **{op: [f"{op}(x, 0)", f"{op}(x, 1)"] for op in ("softmax", "log_softmax")},
    "add": ["x + y", "x + row", "i + j"],
    "subtract": ["x - y"],
    "multiply": ["x * y", "x * row[:, None]", "i * j"],
    "divide": _in_both_floats("{x} / {p}"),
    "negate": ["-x"],
    "power": [*_in_both_floats("{p} ** {x}"), "p ** 0.6", "j ** j"],
    "atan2": _in_both_floats("atan2({x}, {y})"),
    "fmod": [*_in_both_floats("fmod({x}, {p})"), "x % p"],
    "quotient": ["i // j"],
    "remainder": ["i % j"],
    "shift_right": ["i >> j"],
    "and": ["mask & other"],
    "or": ["mask | other"],
    "xor": ["i ^ j"],
    "mix": ["randint_like(i, 1000)"],
    "equal": ["x == y"],
    "unequal": ["i != j"],
    "less": ["x < y"],
    "less_equal": ["x <= y"],
    "select": ["where(mask, x, y)", "maximum(x, y)", "clamp(x, -1, 1)"],
    "convert": ["x.double()", "x.long()", "i.float()", "mask.float()"],
    "relu": ["relu(x)"],
    "gate": ["where(x <= 0, 0, y)"],
    "blend": ["0.9 * x + 0.1 * y"],
    "blend_square": ["0.9 * x + 0.1 * (y * y)"],
    "descend": ["x - 0.1 * y / (sqrt(p) + 1e-8)"],
    "constant": ["ones_like(x)"],
    "iota": ["arange(len(v))"],
    "broadcast": ["row.expand(len(row), -1).clone()"],
    "reshape": ["x.flatten().clone()"],
    "permute": ["x.T.contiguous()"],
    "concatenate": ["cat([x, y])", "cat([x, y], 1)", "stack([x, y], 2)"],
    "slice": ["x[1:, 1:].clone()", "x[:, ::2].clone()", "flip(x, [1])"],
    "pad": ["constant_pad_nd(x, (1, 1, 1, 1))"],
    "matmul": [*_in_both_floats("{x} @ {y}"), "x @ row"],
    "fused_matmul": ["relu(addmm(row, x, y))"],
    "convolution": [
        "conv2d(x.view(4, 4, -1, len(x) // 4), y.flatten()[:288].view(8, 4, 3, 3), None, 1, 1)",
        "conv2d(x.view(4, 4, -1, len(x) // 4), y.flatten()[:36].view(4, 1, 3, 3), groups=4)",
        "conv1d(x.view(4, 4, -1), y.flatten()[:160].view(8, 4, 5), None, 2, 0, 2)",
        "conv_transpose1d(x.view(4, 4, -1), y.flatten()[:128].view(4, 8, 4), None, 2)",
        "nn.functional.avg_pool2d(x.view(4, 4, -1, len(x) // 4), 2)",
    ],
    "window_maximum": [f"max_pool2d(x.view(4, 4, -1, len(x) // 4), {n}, 2)" for n in (2, 3)],
    "dot": ["(x * y).sum(1)"],
    "gather": ["x[ids]", "x[:, ids]", "gather(x, 1, i)", "bucketize(x, edges)"],
    "scatter": ["index_copy(x, 0, ids, y)", "scatter(x, 1, i, 1.0)"],
    "scatter_add": ["index_add(x, 0, ids, y)", "scatter_add(x, 1, i, y)"],
    "scaled_scatter_add": ["index_add(x, 0, ids, y, alpha=0.1)"],
    "scatter_extreme": ["scatter_reduce(x, 1, i, y, 'amax')"],
    "cumsum": ["cumsum(x, 0)", "cumsum(x, 1)", "multinomial(v, 100, True)"],
    "cumprod": ["cumprod(1 + x / 99, 1)"],
    "argsort": ["sort(v)", "sort(x)", "sort(i)", "argsort(x64, 0)", "randperm(len(v))"],
    "partial_argsort": [
        *("topk(x, 5)", "topk(v, 100)", "kthvalue(x, 9)", "median(v)", "median(x, 1)"),
        *("randperm(len(v))[:100]", "multinomial(v, 100)"),
    ],
    "bits": ["bernoulli(p)"],
    "uniform": _in_both_floats("rand_like({x})"),
    "normal": _in_both_floats("randn_like({x})"),
}

NO_TWIN = {
    "They do no arithmetic": (
        *("input", "variable", "array", "tuple", "result", "stop", "when", "loop"),
    ),
    "The training workloads time them": (
        *("gradient", "sgd", "adagrad", "rmsprop", "adam", "unpool", "first_position"),
    ),
}


def without_cases(operations: Iterable[str]) -> list[str]:
    """The operations that are in neither of the tables above."""
    excused = {op for group in NO_TWIN.values() for op in group}
    return [op for op in operations if op not in TWINS and op not in excused]


def function_of(case: str) -> tuple[Callable[..., Any], list[str]]:
    """A case as a function, with the names of the inputs that it takes."""
    names = [x for x in compile(case, "<case>", "eval").co_names if x in inputs(1)]
    return eval(f"lambda {', '.join(names)}: {case}", dict(vars(torch))), names
