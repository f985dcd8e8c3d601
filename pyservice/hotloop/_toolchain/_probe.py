"""Finding a Julia executable's version and library, and testing that this Python can embed it."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .._errors import SetupError
from . import _usage
from ._folders import tools_folder
from ._records import digest, file_state, read_record, write_record

_OLDEST = (1, 10)
_DESCRIBE = """
import Libdl
join(stdout, (VERSION, Sys.BINDIR, abspath(Libdl.dlpath("libjulia"))), '\\0')
"""
# A Julia whose libraries clash with Python's ends the process, so a child tries it first.
_EMBED = """
import ctypes, os, sys, numpy
try:
    import ssl
except ImportError:
    pass
julia = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
init = getattr(julia, "jl_init_with_image_file", None) or julia.jl_init_with_image
init(os.fsencode(sys.argv[2]), None)
julia.jl_eval_string.restype = ctypes.c_void_p
os._exit(julia.jl_eval_string(b"1 + 1") is None)
"""


class Julia(NamedTuple):
    """An installed Julia that has passed `probe`."""

    version: str
    bindir: str
    library: str
    origin: str
    """How it was found, for messages: `PATH`, `conda-forge`, or the name of a variable."""

    @property
    def executable(self) -> str:
        """The program itself, never a launcher that could pick another version."""
        return os.path.join(self.bindir, "julia")

    @property
    def release(self) -> tuple[int, ...]:
        """The first two numbers of its version."""
        return tuple(int(part) for part in self.version.split(".")[:2])

    @property
    def identity(self) -> str:
        """A cache key that changes when this Julia is upgraded in place."""
        return f"{self.version} {file_state(self.library)}"


def probe(executable: str | Path, origin: str, *, trust_cached_failure: bool = False) -> Julia:
    """Describe a Julia, or raise a `SetupError` that says why it is unsuitable.

    The result is cached until the executable changes. A cached failure is used only with
    `trust_cached_failure`, so that a Julia that the user names is tried again after a repair.
    """
    # The private Julia needs its mark even when it is reached through a variable or PATH.
    for folder in Path(os.path.realpath(executable)).parents[1:2]:
        if folder.parent == tools_folder().resolve():
            _usage.hold(folder)
    key = digest(file_state(os.path.realpath(executable)), os.path.realpath(sys.executable))
    path = tools_folder() / "probes" / f"{key}.json"
    match read_record(path):
        case {"refusal": str(refusal)} if trust_cached_failure:
            raise SetupError(refusal)
        case {"facts": [str(version), str(bindir), str(library)], "identity": identity}:
            julia = Julia(version, bindir, library, origin)
            if julia.identity == identity:
                return julia
    try:
        julia = _examine(str(executable), origin)
    except SetupError as error:
        write_record(path, {"refusal": str(error)})
        raise
    write_record(path, {"facts": julia[:3], "identity": julia.identity})
    return julia


def _examine(executable: str, origin: str) -> Julia:
    describe = [executable, "--startup-file=no", "--compile=min", "-O0", "-e", _DESCRIBE]
    facts = _output(describe, f"{executable} does not run").split("\0")
    if len(facts) != 3:
        raise SetupError(f"{executable} is not Julia.")
    julia = Julia(facts[0], facts[1], facts[2], origin)
    if julia.release < _OLDEST:
        raise SetupError(f"{executable} is Julia {julia.version}, and hotloop needs 1.10 or later.")
    embed = [sys.executable, "-c", _EMBED, julia.library, julia.bindir]
    _output(embed, f"Julia {julia.version} at {executable} does not start inside Python")
    return julia


def _output(command: list[str], failure: str) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise SetupError(f"{failure} ({error.strerror}).") from error
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()[:500]
        raise SetupError(f"{failure} ({cause or f'exit status {result.returncode}'}).")
    return os.fsdecode(result.stdout)
