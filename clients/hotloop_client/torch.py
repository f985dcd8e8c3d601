"""Remote losses that work with `loss.backward()`. One request brings a loss and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotloop_client._arrays import as_array
from hotloop_client._errors import HotloopError, InputError, InputTypeError
from hotloop_client._own_requests import by_name
from hotloop_client._sync import Client

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("torch is missing. Run: pip install torch") from error

__all__ = ["embedding_loss", "julia_loss", "sac_losses"]

_OWNERS = {"critic_loss": "critic.", "actor_loss": "actor.", "alpha_loss": "log_ent_coef"}


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Any, grads: Sequence[Any], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*(grad.to(x) for grad, x in zip(grads, inputs, strict=True)))
        return torch.as_tensor(loss).clone()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise HotloopError("A remote loss has no second derivative. Leave create_graph out.")
        return None, None, *(scale.to(grad) * grad for grad in ctx.saved_tensors)


def _attach(loss: Any, grads: Sequence[Any], inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    apply: Any = _KnownGradient.apply
    attached: torch.Tensor = apply(loss, grads, *inputs)
    return attached


def _rows(name: str, table: object, ids: object, sparse: bool) -> torch.Tensor:
    if not isinstance(table, torch.Tensor) or not table.is_floating_point() or table.ndim != 2:
        raise InputTypeError(f"{name} must be a [rows, dim] torch tensor of floats.")
    array = as_array(f"{name}_ids", ids)
    if array.ndim != 1 or not array.size:
        raise InputError(f"{name}_ids has shape {array.shape}, but it must be [pairs], not empty.")
    if array.dtype.kind not in "iu":
        raise InputTypeError(f"{name}_ids holds {array.dtype} values, but ids are integers.")
    if (outside := (array < 0) | (array >= len(table))).any():
        i = outside.argmax()
        raise InputError(
            f"{name}_ids[{i}] is {array[i]}, but the table has {len(table)} rows. Ids count from 0."
        )
    index = torch.from_numpy(array.astype("int64")).to(table.device)
    return torch.nn.functional.embedding(index, table, sparse=sparse)


def embedding_loss(
    client: Client,
    center: torch.Tensor,
    context: torch.Tensor,
    center_ids: Any,
    context_ids: Any,
    labels: Any,
    *,
    sparse: bool = False,
) -> torch.Tensor:
    """Return the mean skip-gram loss. Only the rows that the ids name are sent.

    Args:
        client: The connection to the server.
        center: A `[rows, dim]` tensor, the vectors of center words.
        context: A `[rows, dim]` tensor, the vectors of context words.
        center_ids: `[pairs]` rows of `center`, counted from 0.
        context_ids: `[pairs]` rows of `context`.
        labels: `[pairs]`, 1 for a true pair and 0 for a negative sample.
        sparse: Whether the gradients are sparse, as from `torch.nn.Embedding(sparse=True)`.

    Example:
        >>> embedding_loss(client, center.weight, context.weight, [0], [2], [1]).backward()
    """
    rows = [
        _rows("center", center, center_ids, sparse),
        _rows("context", context, context_ids, sparse),
    ]
    # The server compiles for each shape of table, so these come in powers of two.
    tables = [
        torch.nn.functional.pad(x.detach(), (0, 0, 0, 2 ** (len(x) - 1).bit_length() - len(x)))
        for x in rows
    ]
    ids = [torch.arange(len(x)) for x in rows]
    loss, *grads = client.embedding_grad(tables[0], tables[1], ids[0], ids[1], labels)
    return _attach(loss, [grad[: len(x)] for grad, x in zip(grads, rows, strict=True)], rows)


def julia_loss(client: Client, name: str) -> Callable[..., torch.Tensor]:
    """Return a served Julia loss as a function of tensors, whose result has `backward()`.

    Each call makes one request, which brings the gradient of every tensor that requires one.

    Args:
        client: The connection to the server.
        name: The name that `hotloop serve --loss` gave the loss.

    Example:
        >>> ridge = julia_loss(client, "ridge")
        >>> ridge(w, xs[0]).backward()
    """
    served = client.loss(name)

    def loss(*args: Any, **kwargs: Any) -> torch.Tensor:
        named = by_name(name, served.arguments, args, kwargs)
        wrt = [key for key, x in named.items() if torch.is_tensor(x) and x.requires_grad]
        wrt = wrt if torch.is_grad_enabled() else []
        value, grads = served.value_and_grad(wrt=wrt, **named)
        return _attach(value, grads, [named[key] for key in wrt])

    return loss


def sac_losses(
    client: Client,
    params: Mapping[str, torch.Tensor],
    batch: Any,
    noise: Any = None,
    *,
    seed: int | None = None,
    **options: Any,
) -> dict[str, torch.Tensor]:
    """Return SAC's "critic_loss", "actor_loss" and "alpha_loss".

    Each loss reaches only what it trains, so one backward pass on their sum is right.

    Args:
        client: The connection to the server.
        params: An agent's weights as tensors, by `state_dict` key.
        batch: `obs`, `action`, `reward`, `next_obs` and `terminated`, by name or in order.
        noise: `[2, batch, action_dim]`, standard normal. By default the server draws it.
        seed: The seed for that draw.
        **options: The options of `Client.sac_grad`, such as `gamma`.

    Example:
        >>> sum(sac_losses(client, params, batch).values()).backward()
    """
    if not isinstance(params, Mapping) or not all(map(torch.is_tensor, params.values())):
        raise InputTypeError("params must map keys to torch tensors. For arrays, use sac_grad().")
    losses, grads = client.sac_grad(params, batch, noise, seed=seed, **options)
    attached = {}
    for name, prefix in _OWNERS.items():
        keys = [key for key in params if key.startswith(prefix) and key in grads]
        attached[name] = _attach(losses[name], [grads[k] for k in keys], [params[k] for k in keys])
    return attached
