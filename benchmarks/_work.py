"""The arithmetic in a step's matrix products and convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_ATEN = torch.ops.aten


def _product(*tensors: Tensor, **_: Any) -> int:
    """The terms in which the sparser factor isn't zero. The engine may skip the others."""
    a, b = tensors[-2:]
    density = min(int(x.count_nonzero()) / x.numel() for x in (a, b))
    return round(2 * a.numel() * b.shape[-1] * density)


# This asks torch's counter for the tensors, and not for their shapes.
_product._get_raw = True


def flops(step: Callable[..., object], *batch: Tensor) -> int:
    """Take one eager step, and count. Attention and recurrent layers run as plain products."""
    products = dict.fromkeys((_ATEN.mm, _ATEN.addmm, _ATEN.bmm, _ATEN.baddbmm), _product)
    counter = FlopCounterMode(display=False, custom_mapping=products)
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), without_onednn, counter:
        step(*batch)
    return counter.get_total_flops()
