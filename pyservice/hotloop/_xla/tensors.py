"""torch tensors to buffers and back, by DLPack, on one device.

torch and XLA have their own streams, and each reuses freed memory in the order of its own. So
each waits for the other's writes, and neither frees what the other may still be reading.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from hotloop._xla.device import Buffer, Device

# XLA's kernels assume aligned arguments. A fresh tensor is, and a slice of one may not be.
_ALIGNMENT = 64


def is_local(device: Device, tensor: Any) -> bool:
    """Whether the tensor is in the device's memory. Any other is in the host's."""
    return bool(tensor.is_cuda == device.is_cuda)


def can_alias(device: Device, tensor: Any) -> bool:
    """Whether XLA can read a contiguous tensor where it is."""
    return is_local(device, tensor) and not tensor.data_ptr() % _ALIGNMENT


def alias(device: Device, tensor: Any) -> Buffer:
    """A buffer on the tensor's memory, or on an aligned copy. Keep it until XLA has read it."""
    torch = sys.modules["torch"]
    tensor = tensor.detach().resolve_neg()
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if 1 in tensor.shape:  # such an axis may have any stride, which XLA would take for a layout
        tensor = tensor.view(-1).view(tensor.shape)
    stream = device.handle.get_stream_for_external_ready_events() if device.is_cuda else None
    # torch exports only from its current GPU. It makes `stream` wait for its current stream, and
    # XLA's runs wait for `stream`.
    with torch.cuda.device(tensor.device) if device.is_cuda else contextlib.nullcontext():
        capsule = tensor.__dlpack__(stream=stream)
    try:
        return device.jax.dlpack_managed_tensor_to_buffer(capsule, device.handle, stream)
    except device.jax.JaxRuntimeError as error:
        raise device.failure(error) from error


def view(device: Device, buffer: Buffer) -> Any:
    """A tensor on the buffer's memory, once written. Call `synchronize` before dropping it."""
    # With no stream given, XLA waits here for the buffer.
    return sys.modules["torch"].from_dlpack(device.jax.buffer_to_dlpack_managed_tensor(buffer))


def overlay(device: Device, address: int, size: int, dtype: Any) -> Any:
    """A vector on `size` bytes of the device's memory, which it doesn't keep alive.

    Unlike a `view`, it doesn't stop XLA from donating the buffer that owns them.
    """
    torch = sys.modules["torch"]
    storage = torch._C._construct_storage_from_data_pointer(
        address, torch.device(device.name), size
    )
    return torch.empty(0, dtype=dtype, device=device.name).set_(storage)


def synchronize(device: Device) -> None:
    """Wait for the reads and writes that torch has queued."""
    if device.is_cuda:
        sys.modules["torch"].cuda.current_stream(device.name).synchronize()


def take(device: Device, buffer: Buffer) -> Any:
    """A tensor for the caller to keep, from a buffer that nothing else uses."""
    tensor = view(device, buffer)
    if not device.is_cuda:
        return tensor
    own = tensor.clone()
    synchronize(device)
    return own
