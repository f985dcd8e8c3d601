"""Checkpoint files: safetensors, with a version, options and a checksum in the metadata."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import CheckpointError, HotloopError, InputError, InputTypeError
from hotloop._lock import to_completion
from hotloop._safetensors import Part, bytes_of, serialise, type_name

FORMAT = "hotloop"
VERSION = 1

StrPath = str | os.PathLike[str]


def write(
    path: StrPath, kind: str, options: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    """Write a checkpoint atomically: a crash leaves the old file or the new one.

    `kind` names the class that can load it, and `options` must be serialisable as JSON.
    """
    replace_file(path, parts_of(kind, options, arrays))


def parts_of(kind: str, options: Mapping[str, Any], arrays: Mapping[str, Array]) -> list[Part]:
    """Return a checkpoint's bytes, in parts that share memory with `arrays`."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "kind": kind,
        "options": json.dumps(options, sort_keys=True),
    }
    metadata["crc32"] = checksum(metadata, arrays)
    return serialise(arrays, metadata)


def replace_file(path: StrPath, parts: Iterable[bytes | memoryview]) -> None:
    """Replace `path` atomically by the concatenation of `parts`."""
    write_atomically(path, lambda file: file.writelines(parts))


def write_atomically(path: StrPath, fill: Callable[[BinaryIO], object]) -> None:
    """Replace `path` atomically by what `fill` writes to the open file that it is given."""
    try:
        _replace(_target(path), fill)
    except OSError as error:
        raise HotloopError(f"Could not save to {path}: {error.strerror}.") from error


def require_writable(path: StrPath) -> None:
    """Refuse now, before long work, a path that `replace_file` would fail on."""
    target = _target(path)
    try:
        with contextlib.suppress(FileNotFoundError):
            target.open("r+b").close()  # fails if it is read-only, or its name too long
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(
            f"Can't write {path}: {error.strerror}. Name a file in a folder that exists and that "
            "you may write in."
        ) from error


def read(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the options and arrays that `write` stored. The arrays are writable copies."""
    # Here, so that an exported program runs where only NumPy and jaxlib are installed.
    from safetensors import SafetensorError, safe_open

    source = as_path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file. Name the file that save() wrote.")
        source.open("rb").close()  # safetensors reports any failure to open as a missing file
        with safe_open(source, framework="np") as file:
            metadata = file.metadata() or {}
            _require_readable(path, metadata, kind)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        intact = metadata.get("crc32") == checksum(metadata, arrays)
        options = json.loads(metadata["options"])
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror or error}.") from error
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is cut short, damaged, or not a hotloop checkpoint ({error}). "
            "Use a whole copy of a file that save() wrote. A Stable-Baselines3 zip opens with "
            "hotloop.sb3.SAC.load."
        ) from error
    if not intact or not isinstance(options, dict):
        raise CheckpointError(f"{path} is damaged: its checksum is wrong. Use another copy.")
    return options, arrays


def as_path(path: object) -> Path:
    """Check that a caller's argument can name a file, and return it as a `Path`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"path is {type(path).__name__}, but it must be a str or a Path.")
    text = os.fsdecode(path)
    if "\0" in text:
        raise InputError(f"path is {text!r}, but a file's name can't hold a null character.")
    return Path(text)


def _target(path: StrPath) -> Path:
    target = Path(os.path.realpath(as_path(path)))
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"path is {str(path)!r}, which is not a regular file. Name a file.")
    return target


def _require_readable(path: StrPath, metadata: Mapping[str, str], kind: str) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} is a safetensors file, but not a hotloop checkpoint. "
            "load() opens only what save() wrote."
        )
    if (version := int(metadata["version"])) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than this release's {VERSION}. "
            "Upgrade hotloop to open it."
        )
    if (found := metadata["kind"]) != kind:
        raise CheckpointError(
            f"{path} holds a model of kind {found!r}, not {kind!r}. "
            "Load it with the class that saved it."
        )


def checksum(metadata: Mapping[str, str], arrays: Mapping[str, Array]) -> str:
    """Return the "crc32" entry that belongs in a checkpoint's metadata."""
    crc = zlib.crc32("\n".join(metadata[key] for key in ("version", "kind", "options")).encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"\n{name} {type_name(array.dtype)} {list(array.shape)}\n".encode(), crc)
        crc = zlib.crc32(bytes_of(array), crc)
    return f"{crc:08x}"


def _replace(target: Path, fill: Callable[[BinaryIO], object]) -> None:
    partial = target.with_name(f".hotloop-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # a private file stays private
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        to_completion(lambda: partial.unlink(missing_ok=True))
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
