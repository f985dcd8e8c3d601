"""Reads the state that objects written in C keep outside their attributes."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import gc
import mmap
import pickle
import random
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.random  # NumPy loads it lazily, which would be after the walk has passed

from hotloop._fuse.host.snapshots import ContentSnapshot
from hotloop._fuse.refusal import EffectError

MAX_ARRAY_BYTES = 64 << 20
_BUFFERS = (
    *(bytearray, memoryview, array.array, mmap.mmap),
    *(ctypes.Array, ctypes._SimpleCData, ctypes.Structure, ctypes.Union),
)
_PLAIN = (int, float, range)
CACHE: type = type(functools.cache(id))
_WRAPPERS: tuple[type, ...] = (
    *(property, staticmethod, classmethod, slice, types.MappingProxyType, functools.partial),
    *(CACHE, type({}.keys()), type({}.values()), type({}.items())),
)


def snapshot(value: Any, path: str) -> ContentSnapshot | None:
    """Take a snapshot of `value`'s hidden state, if it is of a kind that has some."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return _array(value, value, path)
    if issubclass(kind, _BUFFERS):
        return _array(value, np.frombuffer(memoryview(value).tobytes(), np.uint8), path)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return ContentSnapshot(value, path, value.getstate, value.setstate, generator=True)
    if issubclass(kind, np.random.RandomState):
        read = functools.partial(value.get_state, legacy=False)
        return ContentSnapshot(value, path, read, value.set_state, _same_pickle, generator=True)
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        write = functools.partial(setattr, bits, "state")
        return ContentSnapshot(value, path, lambda: bits.state, write, _same_pickle, generator=True)
    if issubclass(kind, functools.partial) and isinstance(value.func, types.BuiltinFunctionType):
        # A call from C to C is seen by no profiler.
        module, name = str(value.func.__module__), value.func.__name__
        if module in ("time", "posix", "io", "_io") or name in ("print", "input", "next", "write"):
            raise EffectError(
                f"calls {name}() through `{path}`, which later steps would not repeat",
                "Do that outside the fused function.",
                value,
            )
    if kind is CACHE:
        return ContentSnapshot(value, path, functools.partial(_cached, value), equal=_still_cached)
    if _is_iterator(kind):
        return ContentSnapshot(value, path, functools.partial(_position, value))
    return None


def contents(value: Any) -> Iterator[object]:
    """Yield the objects that `value` holds other than as attributes."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and value.dtype == object:
        yield from value.flat
    elif kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):  # only a bound method gives the referent away
            yield getattr(value, "mro" if isinstance(value, type) else "__getattribute__").__self__
    elif kind.__name__ == "cython_function_or_method":
        yield getattr(value, "__self__", None)
    elif issubclass(kind, _WRAPPERS) or _is_iterator(kind):
        if hasattr(kind, "cache_info"):
            yield value.__wrapped__
        for inner in gc.get_referents(value):
            # A cache may grow, so only its values are followed.
            is_cache = hasattr(kind, "cache_info") and type(inner) is dict
            yield from inner.values() if is_cache else (inner,)


def _cached(cache: object) -> dict[object, object]:
    """Return what a `functools.cache` holds, by identity. It has no public way to list that."""
    held: dict[object, object] = {}
    for inner in gc.get_referents(cache):
        held[id(inner)] = inner
        if type(inner) is dict:
            held |= {(id(key), id(x)): (key, x) for key, x in inner.items()}
    return held


def _still_cached(now: dict[object, object], saved: dict[object, object]) -> bool:
    return saved.keys() <= now.keys()


def _is_iterator(kind: type) -> bool:
    is_native = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
    others = (types.GeneratorType, *weakref.ProxyTypes)
    return is_native and kind not in others and not hasattr(kind, "fileno")


def _array(owner: Any, values: np.ndarray[Any, Any], path: str) -> ContentSnapshot:
    if values.nbytes > MAX_ARRAY_BYTES:
        raise EffectError(
            f"reaches `{path}`, an array of over {MAX_ARRAY_BYTES >> 20} MiB that would have to be "
            "compared on every call",
            "Make it a tensor once, outside the fused function, with torch.from_numpy.",
            owner,
        )
    if owner is not values:

        def refill(saved: bytes) -> None:
            if not isinstance(owner, bytearray):
                memoryview(owner).cast("B")[:] = saved
            else:
                owner[:] = saved

        return ContentSnapshot(owner, path, lambda: memoryview(owner).tobytes(), refill)

    def write(saved: tuple[Any, ...]) -> None:
        if not values.dtype.hasobject and values.shape == saved[0]:
            values[...] = np.frombuffer(saved[2], saved[1]).reshape(saved[0])

    return ContentSnapshot(
        owner, path, lambda: (values.shape, values.dtype, values.tobytes()), write
    )


def _same_pickle(a: object, b: object) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)


def _position(iterator: Any) -> object:
    """Return how far an iterator has come, from the counts in its pickled form.

    The iterators that it wraps get snapshots of their own.
    """

    def counts(part: object) -> object:
        if type(part) is tuple:
            return tuple(map(counts, part))
        return len(part) if type(part) is list else repr(part) if isinstance(part, _PLAIN) else None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return counts(iterator.__reduce__())
        except TypeError:
            return repr(iterator)
