"""Exported programs: a zip of `program.json`, StableHLO portable artifacts and NumPy arrays."""

from __future__ import annotations

import json
import math
import stat
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from hotloop import _bridge
from hotloop._arrays import Array, as_array
from hotloop._bridge import Port
from hotloop._checkpoint import StrPath, as_path, write_atomically
from hotloop._errors import CheckpointError, InputError
from hotloop._memory import require_memory
from hotloop._xla import clients
from hotloop._xla.compiled import ProgramSource, source_of

FORMAT = "hotloop program"
VERSION = 1
# Old enough for any jaxlib that the runner works with. StableHLO reads it for five years.
STABLEHLO_VERSION = "1.9.0"

_INDEX = "program.json"
_ROLES = ("state", "data", "hyper", "output", "final")
_DTYPES = ("bool", "int32", "int64", "float32", "float64")
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
)


def export(
    path: StrPath,
    program: _bridge.NativeProgram,
    arrays: Mapping[str, Any] | None = None,
    *,
    tf32: bool = False,
) -> None:
    """Write any program, with the values of those state and hyper ports that `arrays` names."""
    source = source_of(program, tf32=tf32)
    kept = {name for name, port in source.ports.items() if port.role in ("state", "hyper")}
    values = {name: as_array(name, x) for name, x in (arrays or {}).items() if name in kept}
    serialise = clients.jaxlib("_jax").mlir.serialize_portable_artifact
    artifacts = {form: serialise(text, STABLEHLO_VERSION) for form, text in source.forms.items()}
    index = {
        "format": FORMAT,
        "version": VERSION,
        "stablehlo": STABLEHLO_VERSION,
        "ports": [
            {"name": name, "role": port.role, "dtype": port.dtype.name, "shape": port.shape}
            for name, port in source.ports.items()
        ],
        "checks": source.checks,
        "capacity": source.capacity,
    }

    def fill(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_INDEX, json.dumps(index, indent=1))
            for form, artifact in artifacts.items():
                archive.writestr(f"{form}.mlirbc", artifact)
            # Entries are numbered, since a port's name need not be a valid file name.
            for number, name in enumerate(source.ports):
                if name in values:
                    with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, values[name], allow_pickle=False)

    write_atomically(path, fill)


def read(path: StrPath) -> tuple[ProgramSource, dict[str, Array]]:
    """Read a file that `export` wrote: the program, and the stored values of its ports."""
    file = as_path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file. Name one that export() wrote.")
        with zipfile.ZipFile(file) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
            require_memory(size, str(path), "Export a smaller model.")
            return _contents(path, archive)
    except InputError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise CheckpointError(
            f"{path} is cut short, damaged, or not an exported program ({error}). Use a whole copy "
            "of a file that export() wrote."
        ) from error


def _contents(path: StrPath, archive: zipfile.ZipFile) -> tuple[ProgramSource, dict[str, Array]]:
    index, entries = json.loads(archive.read(_INDEX)), set(archive.namelist())
    if index["format"] != FORMAT:
        raise ValueError(f"its format is {index['format']!r}")
    if index["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {index['version']}, newer than this release's {VERSION}. "
            "Upgrade hotloop to open it."
        )
    ports = {str(port["name"]): _port(port) for port in index["ports"]}
    if type(capacity := index["capacity"]) is not int or capacity < 1:
        raise ValueError(f"its capacity is {capacity!r}")
    per_step = any(port.is_per_step for port in ports.values())
    forms = {x: archive.read(f"{x}.mlirbc") for x in (("loop",) if per_step else ("loop", "once"))}
    arrays = {}
    for number, (name, port) in enumerate(ports.items()):
        if (entry := f"arrays/{number}.npy") in entries:
            with archive.open(entry) as stream:
                arrays[name] = array = np.lib.format.read_array(stream, allow_pickle=False)
                stream.read()  # the checksum is tested at the end
            if array.shape != port.shape or array.dtype != port.dtype:
                raise ValueError(f"{name} is {array.dtype} {array.shape}")
    return ProgramSource(ports, [str(x) for x in index["checks"]], capacity, forms), arrays


def _port(fields: Mapping[str, Any]) -> Port:
    role, dtype, shape = fields["role"], fields["dtype"], tuple(map(int, fields["shape"]))
    if role not in _ROLES or dtype not in _DTYPES or min(shape, default=1) < 1:
        raise ValueError(f"it has the port {dict(fields)}")
    if math.prod(shape) >= 2**62:
        raise ValueError(f"{fields['name']} has the shape {shape}")
    return Port(role, np.dtype(dtype), shape)
