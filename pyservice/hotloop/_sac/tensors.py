"""Check and pack transitions that are torch tensors on the agent's device, and leave them there.

For wrong or unusual input these functions return `None`. The caller then runs the checks on the
CPU, which name the fault.
"""

from __future__ import annotations

import sys
from typing import Any

from hotloop._arrays import converted, is_dense, is_tensor
from hotloop._sac.options import Options
from hotloop._sac.transitions import TERMINATED


def pack(
    options: Options, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any
) -> Any | None:
    """Return `[count, row_width]` rows as `Packer.pack` does. Only a validity flag is read back."""
    torch, leading = sys.modules["torch"], tuple(obs.shape[:-1])
    count = leading[0] if leading else 1
    if not (
        all(is_tensor(x) and is_dense(x) for x in (obs, action, reward, next_obs, terminated))
        and len(leading) <= 1
        and count > 0
        and obs.shape == next_obs.shape == (*leading, options.obs_dim)
        and action.shape == (*leading, options.action_dim)
        and all(x.shape in (leading, (count,), (count, 1)) for x in (reward, terminated))
    ):
        return None
    link = torch.where(terminated != 0, TERMINATED, 0)
    fields = (obs, action, next_obs, reward, link)
    rows = torch.cat([converted(x, options.dtype).reshape(count, -1) for x in fields], dim=1)
    valid = rows.isfinite().all() & (action.detach().double().abs() <= 1).all()
    if terminated.dtype != torch.bool:
        valid &= ((terminated == 0) | (terminated == 1)).all()
    return rows if valid.item() else None


def observations(options: Options, obs: Any) -> Any | None:
    """`[batch, obs_dim]` in the agent's precision, for one observation or a batch."""
    if not (is_dense(obs) and obs.ndim in (1, 2) and obs.shape[-1] == options.obs_dim and len(obs)):
        return None
    rows = converted(obs, options.dtype).reshape(-1, options.obs_dim)
    return rows if rows.isfinite().all().item() else None
