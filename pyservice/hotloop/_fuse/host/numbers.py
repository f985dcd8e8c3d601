"""Proxies that take the place of Python numbers while a step is recorded.

An `Item` is what `.item()` returns. Its value exists only inside the program. What Python computes
from it becomes part of the program, and a branch on it becomes one of the program's checks.

A `Symbol` replaces a number that changes between steps, such as a counter or a learning rate. What
Python computes from it is recorded as `arithmetic`. Python may branch on it, and the outcome
becomes a guard.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeGuard

import numpy as np
import torch

from hotloop._fuse.host.arithmetic import ArithmeticRecorder, Formula, Reliance, constant
from hotloop._fuse.host.values import HostCalls, HostValue
from hotloop._fuse.source import origin, stack
from hotloop._fuse.tree import NUMBERS, Proxy

_floor, _ceil = math.floor, math.ceil  # `math` is patched while a step is recorded
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# Functions to which a number and a tensor without dimensions are the same thing.
_BASES = ("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "lerp", *_COMPARISONS)
# Those of `math` and NumPy that torch has under the same name.
_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh"),
    *("isnan", "isinf", "isfinite"),
)
# What a NumPy number calls when an item is its other operand.
_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "absolute": operator.abs,
}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_SCALING_LISTS = tuple(f"_foreach_{x}{end}" for x in ("mul", "div", "lerp") for end in ("", "_"))
_CLAMPS = ("clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_max")
_TAKE_TENSORS = frozenset(
    form.format(name) for name in _BASES for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)


class NumberRecorder(Protocol):
    """The part of the recorder that proxies use."""

    item_kinds: set[type]
    arithmetic: ArithmeticRecorder
    calls: HostCalls

    def want_conversion(self, name: str | None) -> None: ...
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
        return bool(self._tensor)

    def __round__(self, *digits: int) -> Any:
        return self._recorder.calls.lazy(round, self, *digits)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        on_numbers = all(is_proxy(x) or type(x) in NUMBERS for x in inputs)
        if on_numbers and method == "__call__" and ufunc.__name__ in _UFUNCS and not kwargs:
            return self._apply(_UFUNCS[ufunc.__name__], *inputs)
        return self._call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any, checks_domain: bool = False) -> Any:
        """Apply a function of `math` or NumPy: in the program if it can, or else on the host."""
        if function.__name__ not in _FUNCTIONS or args[1:] or kwargs:
            return self._recorder.calls.lazy(function, *args, **kwargs)
        result = getattr(torch, function.__name__)(given := self._as_tensor(torch.float64))
        if checks_domain and result.is_floating_point():
            is_valid = result.isfinite() | ~given.isfinite()
            torch._assert_async(is_valid, f"math.{function.__name__} is out of its domain or range")
        return Item(self._recorder, result)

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
        self._recorder.want_conversion(conversion)
        self._recorder.arithmetic.add(_unchanged, [self._formula], self._value, "value")
        return self._value

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        for operand in operands:
            if type(operand) is Item:
                return operand._apply(function, *operands)
        formulas = list(map(formula_of, operands))
        try:
            value = function(*[x._value if type(x) is Symbol else x for x in operands])
        except (ArithmeticError, ValueError):  # the step may catch it, and so rely on the values
            return function(*map(plain, operands))
        arithmetic = self._recorder.arithmetic
        if type(value) in NUMBERS:
            return Symbol(self._recorder, arithmetic.add(function, formulas, value), value)
        # A comparison gives a real bool, since `is True` can't be intercepted.
        arithmetic.add(function, formulas, value, _reliance_on(value))
        return value

    def __bool__(self) -> bool:
        return bool(self._apply(operator.ne, self, 0))

    def __index__(self) -> int:
        return operator.index(self._plain("len"))

    def __round__(self, *digits: int) -> Any:
        return self._apply(round, self, *digits)

    def __floor__(self) -> Any:
        return self._apply(_floor, self)

    def __ceil__(self) -> Any:
        return self._apply(_ceil, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        on_numbers = all(type(x) is Symbol or type(x) in NUMBERS for x in inputs)
        if on_numbers and method == "__call__" and not kwargs and ufunc.nout == 1:
            return self._apply(ufunc, *inputs)
        return getattr(ufunc, method)(*plain(inputs), **kwargs)


def _unchanged(value: object) -> object:
    return value


def _reliance_on(value: object) -> Reliance:
    files = (x.f_code.co_filename for x in stack(sys._getframe()))
    is_users = origin(next(x for x in files if x != _unchanged.__code__.co_filename)) == "user"
    return "branch" if is_users and isinstance(value, bool | np.bool_) else "value"


def formula_of(number: object) -> Formula:
    if type(number) is Symbol or type(number) is HostValue:
        return number._formula
    return constant(number)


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


def _are_alike_floats(values: Sequence[object]) -> bool:
    dtypes = {x.dtype if isinstance(x, torch.Tensor) else torch.bool for x in values}
    return len(dtypes) == 1 and dtypes.pop().is_floating_point


def resolve(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replace the proxies among a torch function's arguments.

    A proxy becomes a tensor where the function takes one, so that the number is an input of the
    program. Elsewhere it becomes its real value.
    """
    name = getattr(func, "__name__", "")
    factor = _FACTORS.get(name.rstrip("_"), "")
    if is_proxy(kwargs.get(factor)) and args[1:] and _are_alike_floats(args[:2]):
        # The factor must be a real number, so it is multiplied into the operand that it scales.
        args = (args[0], args[1] * kwargs[factor], *args[2:])
        kwargs = {key: x for key, x in kwargs.items() if key != factor}
    if name in _SCALING_LISTS and is_proxy(args[-1]) and _are_alike_floats(args[0]):
        number = _tensor_of(args[-1], args[0][0].dtype, args[0][0].device)
        return (*args[:-1], [number] * len(args[0]) if "lerp" in name else number), kwargs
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
        elif type(other) is HostValue:
            return NotImplemented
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


def _as_text(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: Number, *args: str) -> str:
        marker = self._recorder.calls.text(function, self, *args)
        return marker or function(self._plain(), *args)

    return method


for _name in _ARITHMETIC + _COMPARISONS:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, _name), True))
for _name in ("and", "or", "xor", "lshift", "rshift"):
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(Symbol, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("neg", "pos", "abs"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))
_LOOKS: tuple[Any, ...] = (hash, round, divmod, operator.index)
for _function in (*_LOOKS, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _on_real_value(_function))
for _function in (repr, str, format):
    setattr(Number, f"__{_function.__name__}__", _as_text(_function))
