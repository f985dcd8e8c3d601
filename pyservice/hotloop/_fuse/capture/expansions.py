"""Calls of torch that are recorded as simpler ones, since they hide a read of a tensor's value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from hotloop._fuse.host.numbers import is_proxy


def expanded(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """Return the call's result in a tuple, if it is one of those."""
    expand = _EXPANSIONS.get(name)
    return None if expand is None else expand(*args, **kwargs)


def _unscale(grads: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> tuple[None]:
    """`GradScaler` divides the gradients by its scale, and notes whether any isn't finite."""
    with torch.no_grad():
        for grad in grads:
            found.copy_(torch.where(grad.isfinite().all(), found, 1.0))
            grad.mul_(factor.reshape(()))
    return (None,)


def _update_scale(
    scale: torch.Tensor,
    streak: torch.Tensor,
    found: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> tuple[torch.Tensor]:
    """It backs off after a bad step, and grows after `interval` good ones if it stays finite."""
    is_bad, is_due = found.reshape(()) != 0, streak + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    scale.copy_(torch.where(is_bad, scale * backoff, grown))
    streak.copy_(torch.where(is_bad | is_due, 0, streak + 1))
    return (scale,)


def _batch_norm(*args: Any, **kwargs: Any) -> tuple[torch.Tensor] | None:
    """A momentum that changes, as a cumulative average's does, becomes an input."""
    if not any(map(is_proxy, (*args, *kwargs.values()))):
        return None
    named = inspect.signature(functional.batch_norm).bind(*args, **kwargs).arguments
    momentum = named.pop("momentum", 0.1)
    running = {x: named[x] for x in ("running_mean", "running_var") if named[x] is not None}
    if not is_proxy(momentum) or not named.get("training"):
        return (functional.batch_norm(**named),)
    batch = {name: torch.zeros_like(x) for name, x in running.items()}
    named.update(batch, momentum=1.0)
    result = functional.batch_norm(**named)
    for name, average in running.items():
        average.data.lerp_(batch[name], momentum._as_tensor(average.dtype))
    return (result,)


def _lerp(starts: Any, ends: Any, weight: Any) -> tuple[Any] | None:
    """torch would read a weight that is a tensor with no dimensions."""
    if not isinstance(weight, torch.Tensor):
        return None
    weights = [weight.to(x) for x in starts]
    return (torch._foreach_lerp_(starts, ends, weights),)


def _deep_copy(tensor: torch.Tensor, memo: dict[int, object]) -> tuple[torch.Tensor] | None:
    """torch's own copies the storage, as in `copy.deepcopy(model.state_dict())`."""
    is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad and not vars(tensor)
    return (tensor.clone(),) if is_plain else None


_EXPANSIONS: dict[str, Callable[..., tuple[Any] | None]] = {
    "__deepcopy__": _deep_copy,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
    "batch_norm": _batch_norm,
    "_foreach_lerp_": _lerp,
}
