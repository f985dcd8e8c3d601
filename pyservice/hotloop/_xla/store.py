"""A folder of exported programs, from which the models take theirs on a machine without Julia."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hotloop import _bridge, _toolchain
from hotloop._bridge import Option
from hotloop._errors import SetupError
from hotloop._xla import archive
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Device

FOLDER, RECORDING = "HOTLOOP_PROGRAMS", "HOTLOOP_RECORD_PROGRAMS"
_PRINTED, _WANTED = ".json", ".wanted"


def find(
    device: Device, recipe: str, tf32: bool, options: Mapping[str, Option]
) -> CompiledProgram | None:
    """The program in the folder that the environment names, or `None` if it names none."""
    if not (folder := os.environ.get(FOLDER)):
        return None
    return _find(folder, device, recipe, tf32, tuple(sorted(options.items())))


@functools.cache
def _sources() -> str:
    """A digest of what programs are made from, so that one from other code is never taken."""
    files = sorted((_toolchain.julia_package() / "src").rglob("*.jl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _path(folder: str, recipe: str, suffix: str, *identity: object) -> Path:
    key = hashlib.sha256(json.dumps([_sources(), *identity]).encode()).hexdigest()
    return Path(folder, f"{recipe}-{key[:20]}{suffix}")


def _require_recording(folder: str, what: str) -> None:
    if os.environ.get(RECORDING) != "1":
        raise SetupError(
            f"{FOLDER} is {folder}, which lacks this release's {what}. Run the same code once "
            f"where Julia is, with {RECORDING}=1."
        )
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{FOLDER} is {folder}, which can't be made: {error}.") from error


@functools.lru_cache(maxsize=128)
def _find(
    folder: str, device: Device, recipe: str, tf32: bool, options: tuple[tuple[str, Option], ...]
) -> CompiledProgram:
    path = _path(folder, recipe, ".zip", tf32, options)
    if not path.exists():
        _require_recording(folder, f"{recipe} program for {dict(options)}")
        archive.export(path, _bridge.compile_program(recipe, None, **dict(options)), tf32=tf32)
    return CompiledProgram(archive.read(path)[0], device)


class PrintedProgram(_bridge.NativeProgram):
    """A fused step's program as Julia printed it for XLA. The native engine can't run it."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.checks = stored["checks"]
        self.ports = {
            name: _bridge.Port(role, np.dtype(dtype), tuple(shape))
            for name, role, dtype, shape in stored["ports"]
        }
        self.words = dict.fromkeys(self.ports, 0)
        self._modules = {x: _bridge.LoopModules(*stored[x]) for x in ("cpu", "gpu")}

    def stablehlo(self, *, tf32: bool, cpu: bool) -> _bridge.LoopModules:
        return self._modules["cpu" if cpu else "gpu"]


def build(recipe: str, threads: int | None, **options: Any) -> _bridge.NativeProgram:
    """A fused step's program, from the folder if the environment names one, or else from Julia.

    A step may be recorded differently on a GPU than where Julia is. So if the folder lacks it, its
    graph is left there, for `print_wanted`.
    """
    if not (folder := os.environ.get(FOLDER)):
        return _bridge.compile_program(recipe, threads, **options)
    path = _path(folder, recipe, _PRINTED, options)
    if not path.exists():
        if os.environ.get(RECORDING) != "1":
            with contextlib.suppress(OSError):
                path.with_suffix(_WANTED).write_text(json.dumps([recipe, options]))
        _require_recording(folder, "program for this fused step")
        _print(path, _bridge.compile_program(recipe, threads, **options))
    try:
        return PrintedProgram(json.loads(path.read_text()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{path} is damaged ({error!r}). Delete it, and record it.") from error


def _print(path: Path, program: _bridge.NativeProgram) -> None:
    stored = {
        "checks": program.checks,
        "ports": [(name, x.role, x.dtype.name, x.shape) for name, x in program.ports.items()],
        **{x: program.stablehlo(tf32=False, cpu=x == "cpu") for x in ("cpu", "gpu")},
    }
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        partial.write_text(json.dumps(stored))
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"Can't write {path}: {error}.") from error


def print_wanted(folder: Path) -> None:
    """Where Julia is, add the programs of the fused steps that another machine found missing."""
    for wanted in folder.glob(f"*{_WANTED}"):
        recipe, options = json.loads(wanted.read_text())
        options["checks"] = tuple(options["checks"])
        path = _path(str(folder), recipe, _PRINTED, options)
        _print(path, _bridge.compile_program(recipe, None, **options))
