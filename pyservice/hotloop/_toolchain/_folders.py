"""The cache folder and the Julia sources. `julia/src/enzyme/toolchain.jl` uses the same cache."""

import os
import sys
from pathlib import Path

from .._errors import SetupError
from ._platform import platform_name


def cache_folder() -> Path:
    """Return `HOTLOOP_CACHE`, or `hotloop` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("HOTLOOP_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():
        base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return base / "hotloop"


def tools_folder() -> Path:
    """Return this platform's part of the cache. Different machines may share a home folder."""
    return cache_folder() / platform_name()


def unwritable(folder: Path, error: OSError) -> SetupError:
    """Return the error for a folder of the cache that can't be written to."""
    return SetupError(
        f"Can't write to {folder} ({error.strerror}). Set HOTLOOP_CACHE to a writable folder."
    )


def julia_package() -> Path:
    """Return the folder of HotLoop.jl: inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "_julia", package.parent.parent / "julia"):
        if (folder / "Project.toml").is_file():
            return folder
    raise SetupError(f"The Julia sources are missing from {package}. Install hotloop again.")
