"""Proxies that take the place of Python numbers while a step is recorded.

An `Item` is what `.item()` returns. Its value exists only inside the program, so Python may compute
with it, but not branch on it.

A `Symbol` replaces a number of the caller's that has changed between calls, such as a learning
rate. It keeps the formula by which it follows from those numbers. Python may branch on it, and the
outcome becomes a condition under which the recording holds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeGuard

import numpy as np
import torch

from hotloop._fuse.source import Place
from hotloop._fuse.tree import NUMBERS, Proxy, same

# Computes a number from the leaves of a call, which are followed by the changing attributes.
Formula: TypeAlias = Callable[[Sequence[Any]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# Functions to which a number and a tensor without dimensions are the same thing.
_BASES = ("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "lerp", *_COMPARISONS)
_CLAMPS = ("clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_max")
_TAKE_TENSORS = frozenset(
    form.format(name) for name in _BASES for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)


class Condition(NamedTuple):
    """A recording holds only while `formula` gives `value`, on which the line `place` relied."""

    formula: Formula
    value: object
    place: Place

    def holds(self, numbers: Sequence[object]) -> bool:
        try:
            return same(self.formula(numbers), self.value)
        except ArithmeticError:
            return False


class NumberRecorder(Protocol):
    """The part of the recorder that proxies use."""

    item_kinds: set[type]

    def assume(self, formula: Formula, value: object) -> None: ...
    def tensor_for(self, symbol: Symbol, dtype: torch.dtype) -> torch.Tensor: ...
    def refuse_read(self, conversion: str | None = None) -> NoReturn: ...


def dtype_for(kind: type) -> torch.dtype:
    if issubclass(kind, bool | np.bool_):
        return torch.bool
    return torch.float64 if issubclass(kind, float) else torch.int64


class Number(Proxy):
    """Passes for an int, a float or a bool. Its own names are private, to hide none of theirs."""

    __slots__ = ("_kind", "_recorder")
    _recorder: NumberRecorder
    _kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance(x, float)
        return self._kind

    def _as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def _plain(self, conversion: str | None = None) -> Any:
        """Return the real number, for a use that the program can't repeat, or refuse."""
        raise NotImplementedError

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        return getattr(self._plain(), name)

    def __bool__(self) -> bool:
        return bool(self._apply(operator.ne, self, 0)._plain())

    def __float__(self) -> float:
        return float(self._plain("float"))

    def __int__(self) -> int:
        return int(self._plain("int"))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self._plain(), *args, **kwargs)

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __copy__(self) -> Number:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = resolve(func, args, kwargs or {})
        return func(*args, **kwargs)


def is_proxy(value: object) -> TypeGuard[Number]:
    return issubclass(type(value), Number)


class Item(Number):
    __slots__ = ("_tensor",)

    def __init__(self, recorder: NumberRecorder, tensor: torch.Tensor) -> None:
        self._recorder, self._tensor = recorder, tensor
        self._kind = float if tensor.is_floating_point() else int
        if tensor.dtype == torch.bool:
            self._kind = bool
        recorder.item_kinds.add(self._kind)

    def _as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        return self._tensor.to(dtype)

    def _plain(self, conversion: str | None = None) -> NoReturn:
        self._recorder.refuse_read(conversion)

    def __bool__(self) -> bool:
        return bool(self._tensor)  # the recorder allows an assertion, and refuses a branch

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Item:
        real = function is operator.truediv or any(isinstance(x, float) for x in operands)
        dtype = torch.float64 if real else torch.int64
        tensors = [_tensor_of(x, dtype, self._tensor.device) for x in operands]
        if function in (operator.truediv, operator.floordiv, operator.mod):
            torch._assert_async(tensors[1] != 0, "A number is divided by zero")
        if function is operator.pow and not real:
            self._plain()  # whether the result is an int depends on the exponent's sign
        return Item(self._recorder, function(*tensors))


class Symbol(Number):
    __slots__ = ("_formula", "_value")

    def __init__(self, recorder: NumberRecorder, formula: Formula, value: Any) -> None:
        self._recorder, self._formula, self._value, self._kind = (
            recorder,
            formula,
            value,
            type(value),
        )

    def _as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        return self._recorder.tensor_for(self, dtype)

    def _plain(self, conversion: str | None = None) -> Any:
        self._recorder.assume(self._formula, self._value)
        return self._value

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        for operand in operands:
            if type(operand) is Item:
                return operand._apply(function, *operands)
        formulas = [x._formula if type(x) is Symbol else constant(x) for x in operands]

        def formula(numbers: Sequence[Any]) -> Any:
            return function(*[each(numbers) for each in formulas])

        values = [x._value if type(x) is Symbol else x for x in operands]
        try:
            value = function(*values)
        except ArithmeticError:
            return function(*map(plain, operands))
        result = Symbol(self._recorder, formula, value)
        # A comparison gives a real bool, since `is True` can't be intercepted.
        if type(value) not in NUMBERS:
            return result._plain()
        self._recorder.assume(lambda numbers: type(formula(numbers)), type(value))
        return result

    def __bool__(self) -> bool:
        return bool(self._apply(operator.ne, self, 0))


def constant(value: object) -> Formula:
    return lambda numbers: value


def _tensor_of(value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if is_proxy(value):
        tensor: torch.Tensor = value._as_tensor(dtype)
        return tensor.to(device)
    return torch.full((), value, dtype=dtype, device=device)


def plain(value: Any) -> Any:
    """Return `value` with real numbers in place of proxies."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value._plain() if is_proxy(value) else value


def resolve(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replace the proxies among a torch function's arguments.

    A proxy becomes a tensor where the function takes one, so that the number is an input of the
    program. Elsewhere it becomes its real value.
    """
    name = getattr(func, "__name__", "")
    values = [*args, *kwargs.values()]
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    clamps = name in _CLAMPS
    if tensors and name == "broadcast_tensors":  # as a distribution does with its parameters
        dtype, device = tensors[0].dtype, tensors[0].device
        return tuple(_tensor_of(x, dtype, device) if is_proxy(x) else x for x in args), kwargs
    if tensors and (clamps or (name in _TAKE_TENSORS and not kwargs)):
        like = tensors[0]

        def convert(x: Any) -> Any:
            if not is_proxy(x) and not (clamps and type(x) in NUMBERS):
                return x
            dtype = torch.result_type(like, 1.0 if isinstance(x, float) else 1)
            return _tensor_of(x, dtype, like.device)

        if any(map(is_proxy, values)) and not (clamps and len(tensors) > 1):
            return tuple(map(convert, args)), {key: convert(x) for key, x in kwargs.items()}
    return plain(args), {key: plain(x) for key, x in kwargs.items()}


def _binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            if function.__name__ in _BASES:
                mine = resolve(torch.mul, (other, self), {})[0][1]
            else:
                mine = self._plain()
        elif type(other) in NUMBERS or type(other) is bool or is_proxy(other):
            return self._apply(function, *((other, self) if reflected else (self, other)))
        else:
            mine = self._plain()
        return function(other, mine) if reflected else function(mine, other)

    return method


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: self._apply(function, self)


def _on_real_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._plain(), *map(plain, args))


for _name in _ARITHMETIC + _COMPARISONS:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, _name), True))
for _name in ("neg", "pos", "abs"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))
_LOOKS: tuple[Any, ...] = (hash, repr, str, format, round, divmod, operator.index)
for _function in (*_LOOKS, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _on_real_value(_function))


def conversion(kind: type, scope: dict[str, Any]) -> type:
    """Return a replacement for the builtin `float`, `int` or `type`, for the globals `scope`.

    Python makes the first two return a real number, which an `Item` has none of. The third would
    return the proxy's own class.
    """

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if kind is type and len(args) == 1:
                found = args[0].__class__ if is_proxy(args[0]) else type(args[0])
                if found is float or found is int or found is type:
                    named = scope.get(found.__name__)
                    return named if named == found else found
                return found
            if kind is type:
                return type(*args, **kwargs)
            value = args[0].item() if args and isinstance(args[0], torch.Tensor) else None
            value = args[0] if args and value is None else value
            if type(value) is not Item:
                return kind(*args, **kwargs)
            if value._kind is kind:
                return value
            return Item(value._recorder, value._as_tensor(dtype_for(kind)))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __getitem__(cls, item: Any) -> Any:  # type[X], in an annotation
            return kind[item]  # type: ignore[index]

        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

    return Meta(kind.__name__, (), {"dtype": np.dtype(kind)})
