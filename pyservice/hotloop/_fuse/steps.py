"""The leading axis of `run`'s arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hotloop import _settings
from hotloop._errors import HotloopError, InputError, InputTypeError
from hotloop._fuse import tree
from hotloop._fuse.numbers import Logged, plain

MAX_STEPS = 2**31 - 1


def require_tensors(form: tree.Form) -> None:
    for value in tree.objects(form):
        if isinstance(value, np.ndarray):
            raise InputTypeError(
                "A fused function takes tensors, not NumPy arrays. Convert the argument with "
                "torch.as_tensor before the call."
            )


def count_steps(form: tree.Form, leaves: list[Any], steps: int | None) -> int:
    require_tensors(form)
    for value in tree.objects(form):
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            raise InputError("run() can't divide a tensor that requires grad. Pass it detached.")
    lengths = {x.shape[0] if x.dim() else None for x in leaves if isinstance(x, torch.Tensor)}
    if steps is not None:
        lengths.add(_settings.whole("steps", steps, 1, MAX_STEPS))
    if not lengths:
        raise InputError("run() has no tensor whose first axis counts the steps. Pass steps=.")
    count = lengths.pop() if len(lengths) == 1 else None
    if not count:
        shapes = [tuple(x.shape) for x in leaves if isinstance(x, torch.Tensor)]
        also = "" if steps is None else f" and steps={steps}"
        raise InputError(
            f"run() got tensors of shapes {shapes}{also}, "
            "but each must have a first axis with one entry per step, and at least one. "
            "Use torch.stack on a list of batches, and expand() on a tensor that stays the same."
        )
    return count


def join(parts: Sequence[Sequence[Any]]) -> Any:
    """One result from the form and stacked leaves of each stretch of steps."""
    form, leaves = parts[0]
    if len(parts) > 1:
        shapes = {tuple(x.shape[1:] for x in part[1]) for part in parts}
        if len(shapes) > 1 or any(part[0] != form for part in parts):
            raise HotloopError(
                "The steps were taken, but their results differ in form, and can't be stacked. "
                "Return the same keys and shapes from every step."
            )
        leaves = [torch.cat(column) for column in zip(*(part[1] for part in parts), strict=True)]
    return tree.build(form, iter(leaves))


def run_eagerly(step: Callable[..., Any], form: tree.Form, leaves: list[Any], steps: int) -> Any:
    parts = []
    for index in range(steps):
        sliced = (x[index] if isinstance(x, torch.Tensor) else x for x in leaves)
        args, kwargs = tree.build(form, sliced)
        results: list[Any] = []
        result_form = tree.flatten(step(*args, **kwargs), results)
        parts.append((result_form, list(map(_one_step, results))))
    return join(parts)


def _one_step(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone().unsqueeze(0)
    if type(leaf) is Logged:  # run() within a step that is being recorded
        return _one_step(leaf._tensor)
    return torch.tensor([plain(leaf)], device="cpu")
