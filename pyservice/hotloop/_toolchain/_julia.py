"""Choosing a Julia: `HOTLOOP_JULIA`, else the one on PATH, else one that hotloop installs."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from .._errors import SetupError
from . import _usage
from ._folders import tools_folder
from ._platform import check_platform, platform_name
from ._probe import Julia, probe
from ._steps import run_installer

_VERSION = "1.12.5"
_ADVICE = "Or install Julia 1.10 or later yourself, and put it on PATH or in HOTLOOP_JULIA."


class _Source(NamedTuple):
    """A place to install Julia from, with the job and argument for `julia/deps/install.py`."""

    origin: str
    job: str
    argument: str

    @property
    def prefix(self) -> Path:
        return tools_folder() / f"julia-{_VERSION}-{self.origin}"


_CONDA = _Source("conda-forge", "conda", f"julia={_VERSION}")
_OFFICIAL = _Source("official", "julia", f"={_VERSION}")


def find_julia() -> Julia:
    """Return a Julia that works inside this Python, installing one if there is none."""
    check_platform()
    if named := os.environ.get("HOTLOOP_JULIA"):
        return named_julia(named, "HOTLOOP_JULIA")
    if on_path := shutil.which("julia"):
        with contextlib.suppress(SetupError):
            return probe(on_path, "PATH", trust_cached_failure=True)
    return _private_julia()


def named_julia(value: str, source: str) -> Julia:
    """Return the Julia whose program is `value`. Errors name `source`, the setting that gave it."""
    try:
        if executable := shutil.which(os.path.expanduser(value)):
            return probe(executable, source)
        problem = "That is not an executable file."
    except SetupError as error:
        problem = str(error)
    raise SetupError(
        f"{source} is {value!r}. {problem} Point it at a `julia` program, or unset it."
    )


def _private_julia() -> Julia:
    sources = [_CONDA, _OFFICIAL] if platform_name() == "linux-x86_64" else [_OFFICIAL]
    # One that is already installed goes first, so that a filled cache needs no network.
    sources.sort(key=lambda source: not _is_installed(source))
    failures = []
    for source in sources:
        try:
            if not _is_installed(source):
                title = f"installing Julia {_VERSION} ({source.origin}) in {source.prefix}"
                advice = "Check the network, and that the disk has 2 GB free."
                run_installer(title, source.job, source.prefix, source.argument, advice=advice)
            return probe(source.prefix / "bin" / "julia", source.origin)
        except SetupError as error:
            failures.append(str(error))
    raise SetupError("\n\n".join([*failures, _ADVICE]))


def _is_installed(source: _Source) -> bool:
    _usage.hold(source.prefix)
    return (source.prefix / "complete").exists()
