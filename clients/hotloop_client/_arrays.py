"""Converting torch and JAX arrays to NumPy, and results back again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop_client._errors import InputError, InputTypeError

Array = NDArray[Any]
Convert = Callable[[Any], Any]


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: str, value: Any) -> Array:
    """Return `value` as a NumPy array of bools, integers, float32 or float64."""
    if isinstance(value, np.ma.MaskedArray):
        raise InputTypeError(f"{name} is a masked array, whose mask would be lost. Use filled().")
    try:
        if _is_tensor(value):
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy(force=True)
        elif not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
            value = np.from_dlpack(value)
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error
    except (TypeError, RuntimeError, BufferError) as error:
        raise InputTypeError(f"{name} can't be read as an array: {error}") from error
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise InputTypeError(
            f"{name} holds {array.dtype} values, but it must hold real numbers of up to 64 bits."
        )
    return array.astype(np.float32) if array.dtype.kind == "f" and array.itemsize < 4 else array


def kind_of(*values: object) -> Convert:
    """Return a converter from NumPy to the type of the first torch or JAX array in `values`."""
    value: Any
    for value in values:
        if _is_tensor(value):
            device = value.device
            return lambda array: sys.modules["torch"].as_tensor(array, device=device)
        if (jax := sys.modules.get("jax")) is not None and isinstance(value, jax.Array):
            return lambda array: jax.numpy.asarray(array)
    return lambda array: array
