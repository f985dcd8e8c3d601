"""The error that every stage raises for a step that can't be compiled faithfully."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from hotloop._errors import HotloopError, InputError
from hotloop._fuse.source import Place, here, origin, step_frames

_NAMES_A_PROXY = re.compile(r"\b(HostValue|Symbol|Item)\b")


class RefusalError(Exception):
    """Says `what` the step does, at which `place`, and a `remedy`.

    `fails_eagerly` marks an error that the step would raise without `fuse` too.
    """

    others: Sequence[RefusalError] = ()  # further blockers in the same step
    is_set_up = False  # whether it is about something that a step does only once
    lost_items = False  # whether the attempt took items from an iterator, which can't be undone
    allows_fallback = False  # whether running the function eagerly would now be right

    def __init__(
        self, what: str, remedy: str, place: Place | None = None, fails_eagerly: bool = False
    ) -> None:
        super().__init__(what)
        self.what, self.remedy, self.place = what, remedy, place or here()
        self.fails_eagerly = fails_eagerly

    def public(self, name: str) -> HotloopError:
        """Return the error that the caller of the function `name` gets."""
        text = f"{name}() {self.what} ({self.place}). {self.remedy}"
        text += "".join(f"\nIt also {x.what} ({x.place}). {x.remedy}" for x in self.others)
        return InputError(text) if self.fails_eagerly else HotloopError(text)


class EffectError(RefusalError):
    """A program can't do this, but the host could. `culprit` is the object that it acts on."""

    def __init__(
        self, what: str, remedy: str, culprit: object = None, place: Place | None = None
    ) -> None:
        super().__init__(what, remedy, place)
        self.culprit, self.frames = culprit, list(step_frames(sys._getframe(1)))


class PackageError(EffectError):
    """An installed package can't be rewritten, so its call that can't be compiled is the host's."""


class OrderError(EffectError):
    """The step needs what the host makes of its values, and so needs Python in its midst."""

    evidence: Any = None  # of the attempt, if the step's training may have been over by then


class LoopError(RefusalError):
    """The step is too long for one program, though the body of a loop in it might fit one."""


def step_failed(name: str, message: str, step: int | None = None) -> InputError:
    """Return the error for a failed run-time check, in a single call or at a `step` of a run."""
    if step is None:
        return InputError(f"{name}() stopped, and changed nothing: {message}")
    return InputError(
        f"{name}() stopped at step {step}, which changed nothing; the steps before it stand: "
        f"{message}"
    )


def failed(error: Exception) -> RefusalError:
    """Wrap an exception that the step itself raised."""
    refusal = RefusalError("fails", f"{type(error).__name__}: {error}", fails_eagerly=True)
    refusal.__cause__ = error
    return refusal


def located(error: Exception) -> RefusalError:
    """Like `failed`, once the stack has unwound: the user's line is read from the traceback."""
    if isinstance(error, RefusalError):
        return error
    refusal, traceback = failed(error), error.__traceback__
    frames: list[FrameType] = []
    if isinstance(error, TypeError | RuntimeError) and _NAMES_A_PROXY.search(str(error)):
        what = "passes a value that changes on each step to a function that needs the real one"
        cure = "For a tensor, use torch.as_tensor. "
        cure += "Call others in a function marked by hotloop.host."
        if torch.__version__ < "2.10":
            cure += " If it is an `alpha=`, a `value=` or the like, upgrade to torch 2.10 or later."
        refusal = EffectError(what, cure)
        refusal.frames = frames
    while traceback is not None:
        frames.insert(0, traceback.tb_frame)
        if origin(file := traceback.tb_frame.f_code.co_filename) == "user":
            refusal.place = Place(file, traceback.tb_lineno)
        traceback = traceback.tb_next
    return refusal
