"""Turns off torch's libraries that run a whole layer as one opaque operation.

Without oneDNN, cuDNN and fused attention, torch dispatches the operations that `lowering` knows, on
a GPU as on the CPU. Flash attention stays on: on the CPU it has a rule, and on a GPU it takes only
the 16-bit floats that no program does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

_C = torch._C
_SWITCHES = (
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled, False),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled, False),
    (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient, False),
    (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn, False),
    (_C._get_math_sdp_enabled, _C._set_sdp_use_math, True),
)


def are_plain() -> bool:
    return all(get() == wanted for get, _, wanted in _SWITCHES)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for get, put, wanted in _SWITCHES:
            undo.callback(put, get())
            put(wanted)
        yield
