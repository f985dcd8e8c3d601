"""Tells whose code a frame runs, and which line of the user's an error should name."""

from __future__ import annotations

import functools
import gc
import itertools
import linecache
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

Origin = Literal["own", "torch", "library", "user"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN = tuple(os.path.join(_PACKAGE, name, "") for name in ("_fuse", "_julia_loss"))
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_IO = ("serialization", "distributed", "utils/tensorboard", "utils/data")
_NUMPY = os.path.dirname(np.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Frames that only pass a call on to a mode.
_RELAYS = ("__torch_function__", "__torch_dispatch__", "handle_torch_function")


class Place(NamedTuple):
    """A line of source code. It prints with its text."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f", `{text}`" if text else "")


@functools.cache
def origin(file: str) -> Origin:
    """Say whose source file this is: `fuse`'s own, torch's, NumPy's or Python's, or the user's.

    Other installed packages count as the user's, since they may hold state that a step reads.
    """
    if file.startswith(_OWN):
        return "own"
    if file.startswith(_TORCH):  # the parts that talk to the outside are traced more closely
        return "library" if file[len(_TORCH) :].startswith(_TORCH_IO) else "torch"
    if file.startswith((_NUMPY, "<frozen ")):
        return "library"
    return "library" if file.startswith(_STANDARD) and "-packages" not in file else "user"


def is_installed(file: str) -> bool:
    return "-packages" in file


def is_library(module: object) -> bool:
    """Whether the module of this name is torch's, NumPy's, hotloop's or Python's own."""
    top = str(module).partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top in ("torch", "numpy", "hotloop")
    file = getattr(sys.modules.get(top), "__file__", None)
    return file is None or origin(file) != "user" or "lib-dynload" in file


def function_of(frame: FrameType) -> FunctionType | None:
    """A frame has no attribute for its function, but the collector sees it once it has ended."""
    held = gc.get_referents(frame)
    if sys.version_info < (3, 11):
        # Its frames hold only the function's code, globals and cells, so all memory is searched.
        parts = set(map(id, held))
        held = [
            x
            for x in gc.get_referrers(frame.f_code)
            if type(x) is FunctionType
            and x.__globals__ is frame.f_globals
            and parts.issuperset(map(id, x.__closure__ or ()))
        ]
    return next((x for x in held if type(x) is FunctionType and x.__code__ is frame.f_code), None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame`, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def run_step(function: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
    """Call a step from a frame that `step_frames` knows."""
    return function(*args, **kwargs)


def step_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, up to the step that is being recorded."""
    return itertools.takewhile(lambda x: x.f_code is not run_step.__code__, stack(frame))


def users_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """Return the user's among a stack of frames, the outermost first."""
    return [x for x in frames if origin(x.f_code.co_filename) == "user"][::-1]


def runs_for_user(frame: FrameType | None) -> bool:
    """Whether `frame` is the user's code, or library code that the user's code called."""
    for each in stack(frame):
        if (source := origin(each.f_code.co_filename)) != "library":
            return source == "user"
    return False


def here(frame: FrameType | None = None) -> Place:
    """Return the innermost line of the user's code that is running."""
    for each in stack(frame or sys._getframe(1)):
        file = each.f_code.co_filename
        if origin(file) == "user" and (file != "<string>" or each.f_back is None):
            return Place(file, each.f_lineno)
    return Place("<unknown>", 0)


def first_line(function: object) -> Place:
    """Return where `function` is defined, for an error that no single line is to blame for."""
    code = getattr(function, "__code__", None)
    if code is None or origin(code.co_filename) != "user":
        return here()
    return Place(code.co_filename, code.co_firstlineno)


def warn(text: str) -> None:
    """Give a `RuntimeWarning` at the line that called the fused function."""
    frames = enumerate(stack(sys._getframe()), 1)
    level = next(i for i, frame in frames if origin(frame.f_code.co_filename) != "own")
    warnings.warn(text, RuntimeWarning, stacklevel=level)


def caller() -> FrameType:
    """Return the frame whose instruction led to the torch mode that is now running."""
    return next(
        frame
        for frame in stack(sys._getframe(1))
        if origin(frame.f_code.co_filename) != "own" and frame.f_code.co_name not in _RELAYS
    )
