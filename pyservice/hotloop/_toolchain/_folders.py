"""Where things are. `julia/src/enzyme/toolchain.jl` names the same cache folders."""

import os
import sys
from pathlib import Path

from .._errors import SetupError
from ._platform import platform_name


def cache_folder() -> Path:
    """`HOTLOOP_CACHE`, or `hotloop` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("HOTLOOP_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():
        base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return base / "hotloop"


def tools_folder() -> Path:
    """The cache's folder for native code: machines of several kinds may share one home."""
    return cache_folder() / platform_name()


def julia_package() -> Path:
    """The folder of HotLoop.jl: inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "_julia", package.parent.parent / "julia"):
        if (folder / "Project.toml").is_file():
            return folder
    raise SetupError(f"The Julia sources are missing from {package}. Install hotloop again.")
