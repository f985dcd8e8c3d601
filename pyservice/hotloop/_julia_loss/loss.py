"""The public function, and the object that it returns."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._arrays import is_tensor
from hotloop._errors import InputError, InputTypeError
from hotloop._julia_loss.arguments import as_arrays, positions
from hotloop._julia_loss.programs import Programs, Spec, fault

MAX_SOURCE = 1 << 24
_TEXT = "<julia_loss>"
_TENSORS = "hotloop._julia_loss.tensors"


class JuliaLoss:
    """A Julia function that Python can call and differentiate. `hotloop.julia_loss` makes one.

    Attributes:
        name: The function's name in its source.
        arguments: The names of its arguments.
    """

    def __init__(self, source: str, name: str, file: str = _TEXT) -> None:
        self._definition, self._programs = (source, name, file), Programs(source, file, name)
        self.name, self.arguments = name, self._programs.arguments

    def __repr__(self) -> str:
        return f"<Julia function {self.name}({', '.join(self.arguments)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return JuliaLoss, self._definition

    def __call__(self, *args: Any) -> Any:
        """Return the function's value: a tensor if any argument is one, and otherwise NumPy's.

        A tensor's `backward()` gives Enzyme's gradient to each argument that requires one.

        Raises:
            InputError: The function can't be traced, or the shapes or ids don't fit it.
            InputTypeError: An argument is no array or number, or there are too few or too many.
        """
        if self._has_tensors(args):
            return _tensors().call(self._programs, args)
        arrays, specs = as_arrays(self._programs, args)
        return self._programs.get(specs, ()).run(arrays)[0][()]

    def value_and_grad(self, *args: Any, wrt: Iterable[int] = (0,)) -> tuple[Any, tuple[Any, ...]]:
        """Return the value of a function that gives one float, and its gradients.

        Tensors give tensors, which autograd does not follow.

        Args:
            *args: The function's arguments.
            wrt: The positions, from 0, of the arguments to differentiate by.

        Raises:
            InputError: As for a call, or `wrt` names no arguments.
            InputTypeError: As for a call, or `wrt` names integers.

        Example:
            >>> value, (dw,) = loss.value_and_grad(w, x, wrt=[0])
        """
        if self._has_tensors(args):
            value, *grads = _tensors().value_and_grad(self._programs, args, wrt)
            return value, tuple(grads)
        arrays, specs = as_arrays(self._programs, args)
        wanted = positions(self._programs, wrt, specs)
        program = self._programs.get([*specs, Spec("float32", ())], wanted)
        value, *grads = program.run([*arrays, np.ones((), np.float32)])
        return value[()], tuple(grads)

    def _has_tensors(self, args: Sequence[object]) -> bool:
        if not self._programs.takes(len(args)):
            message = f"{self.name} takes ({', '.join(self.arguments)}), not {len(args)} arguments."
            raise fault(InputTypeError(message))
        return any(map(is_tensor, args))


def _tensors() -> Any:
    """The part that needs torch, which is optional."""
    return sys.modules.get(_TENSORS) or importlib.import_module(_TENSORS)


def julia_loss(source: str | Path, name: str) -> JuliaLoss:
    """Make a Julia function a Python one, with gradients by Enzyme.

    The function takes arrays and numbers, and returns a number or an array. It sees the shapes that
    Python does, so a `[batch, features]` array is indexed so in Julia too. Ids count from 1 there.
    It is compiled for each new set of shapes and dtypes. Inside `fuse` it becomes part of the
    program.

    Args:
        source: Julia code, or the `Path` of a file of it. It is run, so it must be trusted.
        name: The function's name in that code.

    Raises:
        InputError: The source can't be read, fails to load, or defines no such function.
        InputTypeError: `source` is neither text nor a path.

    Example:
        >>> loss = hotloop.julia_loss("mse(w, x, y) = sum(abs2, x * w - y) / length(y)", "mse")
        >>> loss(w, x, y).backward()
    """
    if not isinstance(source, str | Path) or not isinstance(name, str):
        kinds = f"{type(source).__name__} and {type(name).__name__}"
        raise InputTypeError(f"julia_loss takes Julia code or a Path, and a name, not {kinds}.")
    if "torch" in sys.modules:
        _tensors()  # now, and not in the middle of a step that `fuse` records
    if isinstance(source, Path):
        return JuliaLoss(_read(source), name, str(source.resolve()))
    if source.endswith(".jl") and "\n" not in source:
        raise InputError(f"source is text, which is taken as code. Pass Path({source!r}).")
    return JuliaLoss(source, name)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SOURCE + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} can't be read as UTF-8 text: {error}") from None
    if len(text) > MAX_SOURCE:
        raise InputError(f"{path} has over {MAX_SOURCE:,} characters.")
    return text
