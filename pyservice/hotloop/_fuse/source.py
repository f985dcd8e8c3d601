"""Whose code a frame runs, where the user's line is, and what its bytecode says."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import numpy as np
import torch

Origin = Literal["own", "torch", "library", "user"]

_OWN = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_IO = ("serialization", "distributed", "utils/tensorboard", "utils/data")
_NUMPY = os.path.dirname(np.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Frames that only pass a call on to a mode.
_RELAYS = ("__torch_function__", "__torch_dispatch__", "handle_torch_function")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "FOR_ITER")


class RefusalError(Exception):
    """What a step does that can't be compiled, and a rewrite. `fuse` adds the function's name."""

    def __init__(
        self, what: str, remedy: str, place: Place | None = None, bad: bool = False
    ) -> None:
        super().__init__(what)
        self.what, self.remedy, self.place = what, remedy, place or here()
        self.bad = bad  # eager torch would have raised too


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f", `{text}`" if text else "")


@functools.cache
def origin(file: str) -> Origin:
    """Installed packages other than torch and NumPy count as the user's: they may hold state."""
    if file.startswith(_OWN):
        return "own"
    if file.startswith(_TORCH):  # the parts that talk to the outside are watched more closely
        return "library" if file[len(_TORCH) :].startswith(_TORCH_IO) else "torch"
    if file.startswith((_NUMPY, "<frozen ")):
        return "library"
    return "library" if file.startswith(_STANDARD) and "-packages" not in file else "user"


def is_library(module: object) -> bool:
    """Whether the module of this name is torch's, NumPy's, hotloop's or Python's own."""
    top = str(module).partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top in ("torch", "numpy", "hotloop")
    file = getattr(sys.modules.get(top), "__file__", None)
    return file is None or origin(file) != "user" or "lib-dynload" in file


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def here(frame: FrameType | None = None) -> Place:
    """The innermost line of the user's."""
    for each in stack(frame or sys._getframe(1)):
        file = each.f_code.co_filename
        if origin(file) == "user" and (file != "<string>" or each.f_back is None):
            return Place(file, each.f_lineno)
    return Place("<unknown>", 0)


def caller() -> FrameType:
    """The frame whose instruction led to the mode that is now running."""
    return next(
        frame
        for frame in stack(sys._getframe(1))
        if origin(frame.f_code.co_filename) != "own" and frame.f_code.co_name not in _RELAYS
    )


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def asserted(frame: FrameType) -> bool | None:
    """The truth that `frame` demands of the value it is testing, if the other side only raises."""
    code = instructions(frame.f_code)
    at = max(index for index, each in enumerate(code) if each.offset <= frame.f_lasti)
    at += code[at].opname == "TO_BOOL"
    jump = code[at]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _raises(code[at + 1 :]):
        return jumps_if
    return not jumps_if if _raises([x for x in code if x.offset >= jump.argval]) else None


def _raises(code: list[dis.Instruction]) -> bool:
    for each in code:
        if each.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in each.opname or each.opname in _ENDS:
            break
    return False
