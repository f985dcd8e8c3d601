"""Callers' arrays as NumPy arrays, without a copy where the layout allows, and back."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotloop._errors import InputError, InputTypeError

Array = NDArray[Any]

_CACHE_LINE = 64
_TENSOR_TYPES = frozenset(
    {
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "bfloat16",
        "float16",
        "float32",
        "float64",
    }
)
_from_buffer, _addressof = ctypes.c_char.from_buffer, ctypes.addressof


def address_of(array: Array) -> int:
    """Where a contiguous array starts."""
    try:
        # A third of the cost of `array.ctypes`.
        return _addressof(_from_buffer(array))  # type: ignore[arg-type,unused-ignore]
    except (TypeError, ValueError):  # read-only, or empty
        return int(array.ctypes.data)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line. The system supplies their memory as it is first used."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = allocate(size + _CACHE_LINE, np.uint8)
    start = -address_of(block) % _CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


def padded_size(count: int) -> int:
    """The size that a batch is padded to, so that few are compiled: 32, 64, 128, 192, 256, …"""
    power = max(32, 1 << (count - 1).bit_length())
    return power * 3 // 4 if power > 128 and count <= power * 3 // 4 else power


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(tensor: Any) -> str:
    """A tensor's dtype as NumPy spells it."""
    return str(tensor.dtype).removeprefix("torch.")


def empty_like(array: Any, shape: tuple[int, ...]) -> Any:
    """An array or tensor of the same kind, dtype and device."""
    return np.empty(shape, array.dtype) if isinstance(array, np.ndarray) else array.new_empty(shape)


def is_dense(tensor: Any) -> bool:
    """Whether a tensor holds real numbers or bools in the usual way."""
    return str(tensor.layout) == "torch.strided" and dtype_name(tensor) in _TENSOR_TYPES


def converted(tensor: Any, dtype: str | np.dtype[Any]) -> Any:
    """A tensor as `dtype`, on its own device and outside autograd."""
    tensor, wanted = tensor.detach(), torch_dtype(dtype)
    return tensor if tensor.dtype is wanted else tensor.to(wanted)


@functools.cache  # a NumPy dtype takes microseconds to give its name
def torch_dtype(dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def _from_tensor(name: str, tensor: Any) -> Array:
    tensor = tensor.detach()
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            raise InputError(
                f"{name} is on {tensor.device}, but hotloop reads the CPU's memory or a CUDA "
                f"GPU's. Pass {name}.cpu()."
            )
        tensor = tensor.cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # NumPy has no bfloat16
    array: Array = tensor.resolve_neg().numpy()
    return array


def as_array(name: str, value: object) -> Array:
    """A NumPy array of real numbers or bools, sharing memory with `value` if that is an array."""
    if type(value) is np.ndarray:
        array = value
    else:
        try:
            if is_tensor(value):
                array = _from_tensor(name, value)
            elif np.ma.is_masked(value):
                raise InputError(f"{name} has masked entries. Fill them, or leave them out.")
            elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
                array = np.from_dlpack(value)  # type: ignore[call-overload,arg-type,unused-ignore]
            else:
                array = np.asarray(value)
        except InputError:
            raise
        except (ValueError, TypeError, RuntimeError, BufferError) as error:
            kind = InputError if isinstance(error, ValueError) else InputTypeError
            raise kind(f"{name} can't be read as an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        found = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise InputTypeError(f"{name} must hold real numbers, but it is {found}.")
    return array


def as_floats(name: str, value: object, dtype: DTypeLike) -> Array:
    """A contiguous array of `dtype`. Values too large for it become infinite."""
    array = as_array(name, value)
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def describe_first(name: str, array: Array, wrong: Array) -> str:
    """`name[3, 1] is 7`, for the first element at which `wrong` holds."""
    index = np.unravel_index(np.argmax(wrong), array.shape)
    place = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{place} is {array[index]}"


def require_finite(name: str, array: Array) -> None:
    """Refuse NaN and infinity."""
    finite = np.isfinite(array)
    if not finite.all():
        raise InputError(f"{describe_first(name, array, ~finite)}, but it must be finite.")


def as_ids(name: str, value: object, rows: int, owner: str = "the table") -> Array:
    """Contiguous int64 ids, each below `rows`. Floats are accepted if they are whole."""
    array = as_array(name, value)
    kind = array.dtype.kind
    if kind == "b":
        raise InputTypeError(f"{name} holds bools, but ids are integers.")
    if kind == "f" and (fractional := array != np.floor(array)).any():
        raise InputError(f"{describe_first(name, array, fractional)}, but ids are whole numbers.")
    if array.size:
        # Read as unsigned, a negative id is huge, so one pass finds both faults.
        plain = array.dtype == np.int64
        lowest = 0 if plain else array.min()
        highest = np.maximum.reduce(array.view(np.uint64) if plain else array, axis=None)
        if lowest < 0 or highest.item() >= rows:
            found = describe_first(name, array, (array < 0) | (array.astype(np.float64) >= rows))
            raise InputError(f"{found}, but {owner} has {rows} rows. Ids count from 0.")
    return array.astype(np.int64, order="C", copy=False)


def unchanged(array: Array) -> Any:
    return array


def _as_tensor(like: Any, result: Any) -> Any:
    if isinstance(result, np.ndarray | np.generic):
        result = sys.modules["torch"].from_numpy(np.asarray(result))
    return result.to(like.device) if like.is_cuda or result.is_cuda else result


def kind_of(*values: object) -> Callable[[Array], Any]:
    """What turns a result into the kind of the first of `values` that is not NumPy's or a list."""
    for value in values:
        if type(value) is np.ndarray or isinstance(value, np.ndarray | np.generic):
            continue
        if is_tensor(value):
            return functools.partial(_as_tensor, value)
        if hasattr(value, "__array_namespace__"):
            convert: Callable[[Array], Any] = value.__array_namespace__().asarray
            return convert
    return unchanged
