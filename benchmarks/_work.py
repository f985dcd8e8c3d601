"""The arithmetic in a step's matrix products and convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_PRODUCTS = [getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm")]


class _Counter(TorchDispatchMode):
    """torch's own counter can't follow `autograd.grad` to a leaf, so only its formulas are used."""

    total = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if (formula := flop_registry.get(op.overloadpacket)) is not None:
            # The engine may skip the terms in which a product's sparser factor is zero.
            factors = args[-2:] if op.overloadpacket in _PRODUCTS else ()
            density = min((int(x.count_nonzero()) / x.numel() for x in factors), default=1)
            self.total += density * formula(*args, **(kwargs or {}), out_val=result)
        return result


def flops(step: Callable[..., object], *batch: Tensor) -> int:
    """Take one eager step, and count. Attention and recurrent layers run as plain products."""
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), without_onednn, _Counter() as counter:
        step(*batch)
    return round(counter.total)
