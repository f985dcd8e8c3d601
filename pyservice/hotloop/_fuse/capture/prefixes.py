"""Tensors whose length changes between steps: `x[:n]` and `randperm(n)`, for a symbol `n`.

A program's shapes are fixed. So such a tensor is the start of a *padded* one, whose length is a
power of two, and the usual ways to sample a replay buffer work on that with a mask. The step gets
the true tensor, as a view. Any other use of it, or keeping it, makes the exact length a guard.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from hotloop._fuse.capture.aten import tensors_in
from hotloop._fuse.host.numbers import Symbol, is_proxy
from hotloop._fuse.tree import NUMBERS

Length: TypeAlias = Any  # a `Symbol`, whose operators are added at run time
_LEAST_CAPACITY = 4096
# Elementwise functions that fail no check, whatever the padding holds.
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg")
_ELEMENTWISE = frozenset(
    (
        *(form.format(name) for name in _OPERATORS for form in ("{}", "__{}__", "__r{}__")),
        *("div", "__rdiv__", "abs", "__abs__", "exp", "log", "log1p", "sqrt", "square", "tanh"),
        *("reciprocal", "sigmoid", "relu", "clamp", "clip", "clamp_min", "clamp_max", "where"),
        *("maximum", "minimum", "float", "double", "long", "clone", "detach"),
    )
)
_SAME_FOR_ANY_LENGTH = ("dtype", "device", "ndim", "requires_grad", "dim", "is_floating_point")

Call = Callable[..., Any]


class _Prefix(NamedTuple):
    exact: weakref.ref[torch.Tensor]
    padded: torch.Tensor
    length: Length

    def filled(self, filler: float) -> torch.Tensor:
        return _filled(self.padded, self.length, filler)


def _filled(padded: torch.Tensor, length: Length, filler: float) -> torch.Tensor:
    """Return `padded`, with `filler` in its padding."""
    is_padding = torch.arange(len(padded), device=padded.device) >= length._as_tensor(torch.int64)
    return padded.masked_fill(is_padding.view(-1, *[1] * (padded.dim() - 1)), filler)


def _is_length(value: object) -> bool:
    return type(value) is Symbol and value._kind is int


def _capacity(length: Length, most: float = math.inf) -> int:
    """The comparisons become guards, so this holds for every length that shares the program."""
    capacity = _LEAST_CAPACITY
    while capacity < most and length > capacity:
        capacity *= 2
    return int(min(capacity, most))


class Prefixes:
    """Follows the prefixes of one recording. With `pads_draws`, random functions take part."""

    def __init__(self, pads_draws: bool) -> None:
        self._pads_draws = pads_draws
        self._known: dict[int, _Prefix] = {}

    def fix_length(self, tensor: torch.Tensor) -> None:
        """If `tensor` is a prefix, guard its length, which makes it an ordinary tensor."""
        if (prefix := self._find(tensor)) is not None:
            del self._known[id(tensor)]
            prefix.length._plain()

    def fix_kept(self) -> None:
        """At the step's end, guard the length of each prefix that it returned or stored."""
        for prefix in list(self._known.values()):
            if (tensor := prefix.exact()) is not None:
                self.fix_length(tensor)

    def handle(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of a call that makes or uses a prefix, or `None` to have it made as is.

        `call(func, *args, **kwargs)` records another call, which may have proxies as arguments.
        """
        name = getattr(func, "__name__", "")
        tensors = list(tensors_in([*args, *kwargs.values()])) if self._known else []
        if not any(map(self._find, tensors)):
            return self._start(name, args, kwargs)
        if (func.__self__.__name__ if name == "__get__" else name) in _SAME_FOR_ANY_LENGTH:
            return func(*args, **kwargs)
        # A gradient would pass through the padding, where it may be NaN.
        is_plain = "out" not in kwargs and not any(x.requires_grad for x in tensors)
        result = self._padded_call(call, func, args, kwargs) if is_plain else None
        for tensor in tensors if result is None else ():
            self.fix_length(tensor)
        return result

    def _find(self, value: object) -> _Prefix | None:
        prefix = self._known.get(id(value))
        return prefix if prefix is not None and prefix.exact() is value else None

    def _add(self, padded: torch.Tensor, length: Length) -> torch.Tensor:
        exact = padded[: length._value]
        self._known[id(exact)] = _Prefix(weakref.ref(exact), padded, length)
        return exact

    def _start(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if name == "randperm" and self._pads_draws and len(args) == 1 and _is_length(args[0]):
            if kwargs.keys() - {"generator", "device", "dtype"} or not args[0] > 0:
                return None
            options: Any = kwargs | {"dtype": torch.float64}
            keys = torch.rand(_capacity(args[0]), **options)
            order = _filled(keys, args[0], 2).argsort()
            return self._add(order.to(kwargs.get("dtype") or torch.int64), args[0])
        if name != "__getitem__" or type(args[0]) is not torch.Tensor:
            return None
        tensor, (first, *rest) = args[0], _items(args[1])
        if not _is_start(first) or not _is_length(length := first.stop):
            return None
        is_basic = all(map(_is_fixed, rest))
        if not is_basic or tensor.requires_grad or not tensor.dim() or not length > 0:
            return None
        is_whole = length >= len(tensor)
        padded = (slice(None if is_whole else _capacity(length, len(tensor))), *rest)
        return tensor[padded] if is_whole else self._add(tensor[padded], length)

    def _padded_call(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if name in _ELEMENTWISE:
            return self._elementwise(call, func, args, kwargs)
        others = [*args[1:], *kwargs.values()]
        if not args or (prefix := self._find(args[0])) is None:
            return None
        if any(map(self._find, tensors_in(others))):
            return None
        padded, length = prefix.padded, prefix.length
        if name == "__getitem__":
            return _index(call, prefix, args[1])
        if name in ("sum", "mean", "max", "min", "amax", "amin"):
            return _reduce(name, prefix, args[1:], kwargs)
        if name == "cumsum" and len(others) == 1 and type(others[0]) is int:
            return self._add(padded.cumsum(others[0]), length)
        if padded.dim() != 1 or not padded.is_floating_point():
            return None
        if name == "searchsorted" and "sorter" not in kwargs:
            found = call(func, prefix.filled(math.inf), *args[1:], **kwargs)
            return torch.minimum(found, length._as_tensor(torch.int64).to(found))
        if name == "multinomial" and self._pads_draws:
            named = dict(zip(("num_samples", "replacement"), args[1:], strict=False)) | kwargs
            count = named.get("num_samples")
            if type(count) is int and (named.get("replacement") is True or length >= count):
                drawn = call(func, prefix.filled(0), *args[1:], **kwargs)
                return torch.minimum(drawn, length._as_tensor(torch.int64) - 1)  # for rounding
        return None

    def _elementwise(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [*args, *kwargs.values()]
        prefixes = [x for x in map(self._find, operands) if x is not None]
        if not prefixes or "rounding_mode" in kwargs or (func.__name__ == "where" and not args[1:]):
            return None
        padded, length = prefixes[0].padded, prefixes[0].length

        def fits(x: object) -> bool:
            if (prefix := self._find(x)) is not None:
                is_alike = (prefix.padded.dim(), len(prefix.padded)) == (padded.dim(), len(padded))
                return is_alike and (prefix.length is length or bool(prefix.length == length))
            if isinstance(x, torch.Tensor):
                return x.dim() < padded.dim() or (x.dim() == padded.dim() and len(x) == 1)
            return x is None or type(x) in NUMBERS or is_proxy(x)

        def widened(x: object) -> object:
            return x if (prefix := self._find(x)) is None else prefix.padded

        if not all(map(fits, operands)):
            return None
        result = call(func, *map(widened, args), **{key: widened(x) for key, x in kwargs.items()})
        if result is padded:  # as from `x.float()`, which may return `x` itself
            return prefixes[0].exact()
        return self._add(result, length) if isinstance(result, torch.Tensor) else None


def _items(index: object) -> tuple[Any, ...]:
    return (index or (...,)) if type(index) is tuple else (index,)


def _is_start(item: Any) -> bool:
    """Whether it is a slice from the first element on."""
    is_forward = type(item) is slice and item.step is None
    return is_forward and (item.start is None or (type(item.start) is int and item.start == 0))


def _is_fixed(item: object) -> bool:
    """Whether it is a basic index that is the same on every step."""
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return all(x is None or x is ... or type(x) is int for x in parts)


def _index(call: Call, prefix: _Prefix, index: object) -> Any:
    (first, *rest), (_, padded, length) = _items(index), prefix
    if not all(map(_is_fixed, rest)):
        return None
    if type(first) is int and length > max(first, -first - 1):
        first = length + first if first < 0 else first
    elif isinstance(first, torch.Tensor) and first.dtype == torch.int64:
        count = length._as_tensor(torch.int64)
        is_inside = ((first >= -count) & (first < count)).all()
        torch._assert_async(is_inside, "an index is out of range for a slice whose length changes")
        first = torch.where(first < 0, first + count, first)
    elif not (type(first) is slice and _is_fixed(first) and _lies_within(first, length)):
        return None
    return call(torch.Tensor.__getitem__, padded, (first, *rest))


def _lies_within(part: slice, length: Length) -> bool:
    is_from_start = part.stop is not None and min(part.start or 0, part.stop) >= 0
    return is_from_start and bool(length >= part.stop)


def _reduce(name: str, prefix: _Prefix, args: Any, kwargs: dict[str, Any]) -> Any:
    """A reduction of all elements, or along the first axis."""
    padded, dims = prefix.padded, [*args, *(x for key, x in kwargs.items() if key == "dim")]
    is_along_first = all(type(x) is int and x in (0, -padded.dim()) for x in dims)
    if not is_along_first or kwargs.keys() - {"dim", "keepdim"} or not padded.numel():
        return None
    if name == "sum":
        return prefix.filled(0).sum(*args, **kwargs)
    if not padded.is_floating_point():
        return None
    if name == "mean":
        total = prefix.filled(0).sum(*args, **kwargs)
        count: Length = prefix.length * (padded.numel() // len(padded) // total.numel())
        return total / count._as_tensor(torch.int64).to(total)
    filler = -math.inf if name.endswith("max") else math.inf
    return getattr(prefix.filled(filler), name)(*args, **kwargs)
