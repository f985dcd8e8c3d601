"""A folder of exported programs, from which the models take theirs on a machine without Julia."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from hotloop import _bridge, _toolchain
from hotloop._bridge import Option
from hotloop._errors import SetupError
from hotloop._xla import archive
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Device

FOLDER, RECORDING = "HOTLOOP_PROGRAMS", "HOTLOOP_RECORD_PROGRAMS"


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


@functools.lru_cache(maxsize=128)
def _find(
    folder: str, device: Device, recipe: str, tf32: bool, options: tuple[tuple[str, Option], ...]
) -> CompiledProgram:
    key = hashlib.sha256(json.dumps([_sources(), tf32, options]).encode()).hexdigest()
    path = Path(folder, f"{recipe}-{key[:20]}.zip")
    if not path.exists():
        if os.environ.get(RECORDING) != "1":
            raise SetupError(
                f"{FOLDER} is {folder}, which lacks this release's {recipe} program for "
                f"{dict(options)}. Run the same code once where Julia is, with {RECORDING}=1."
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"{FOLDER} is {folder}, which can't be made: {error}.") from error
        archive.export(path, _bridge.compile_program(recipe, None, **dict(options)), tf32=tf32)
    return CompiledProgram(archive.read(path)[0], device)
