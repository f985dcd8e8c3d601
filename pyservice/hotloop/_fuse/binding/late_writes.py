"""Notices a host call after the program that writes a tensor which the step goes on to read.

The program has read it by then, and so has used the old values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.outputs import is_dense
from hotloop._fuse.capture import Capture
from hotloop._fuse.capture.memory import storage_id
from hotloop._fuse.host.script import Call
from hotloop._fuse.host.snapshots import Change
from hotloop._fuse.refusal import RefusalError

# A write through `.data` or NumPy leaves the version as it is, so small tensors are also compared.
_MOST_BYTES_COMPARED = 1 << 20


def checked(call: Call, capture: Capture, stores: Sequence[Change]) -> Call:
    """Return `call` with a check of the tensors that are read after it, if there are any."""
    last_read = capture.host.last_read
    returned = {storage_id(x) for x in capture.result.leaves if is_dense(x)}
    handed_on = {storage_id(x) for x in tree.flat([x.new for x in stores]).leaves if is_dense(x)}

    def is_read(leaf: Any) -> bool:
        if not is_dense(leaf):
            return False
        key = storage_id(leaf)
        is_result = key in returned and key not in handed_on
        return is_result or last_read.get(("storage", key), -1) >= call.index

    fixed = [(x.path, x.owner) for x in capture.host.walk.tensors.values() if is_read(x.owner)]
    slots = [(x.location, x.new) for x in stores]
    slots += [(x, x.get()) for x in capture.hints.tensors.values()]
    places = [x for x, value in slots if any(map(is_read, tree.flat(value).leaves))]
    if not fixed and not places:
        return call

    def operands(numbers: Sequence[Any]) -> object:
        function, args, kwargs = call.operands(numbers)
        return make, (function, args, kwargs), {}

    def make(function: Callable[..., object], args: Any, kwargs: Any) -> object:
        held = [(x.path, y) for x in places for y in tree.flat(x.get()).leaves if is_dense(y)]
        tensors = fixed + held
        before = [_state(x, call.may_use_state) for _, x in tensors]
        result = function(*args, **kwargs)
        for (path, tensor), state in zip(tensors, before, strict=True):
            if _state(tensor, call.may_use_state) != state:
                raise _too_late(call, path)
        return result

    return dataclasses.replace(call, operands=operands)


def _state(tensor: torch.Tensor, with_values: bool) -> object:
    version = None if tensor.is_inference() else tensor._version
    if with_values and tensor.nbytes <= _MOST_BYTES_COMPARED:
        return version, tensor.numpy(force=True).tobytes()
    return version


def _too_late(call: Call, path: str) -> RefusalError:
    refusal = RefusalError(
        f"has used the old values of `{path}`, which {call.name}() writes in its midst",
        "This step has been taken. Make that call at its start or its end, or outside it.",
        call.place,
    )
    refusal.lost_items = True
    return refusal
