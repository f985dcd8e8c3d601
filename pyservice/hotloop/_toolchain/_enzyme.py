"""Finding or installing Enzyme's library, and the Python 3.11 that it can be loaded in."""

import runpy
from pathlib import Path
from typing import NamedTuple

from .._errors import SetupError
from . import _usage
from ._folders import tools_folder
from ._platform import check_platform
from ._steps import installer, run_installer

ENZYME_VERSION = "0.0.16"


class Enzyme(NamedTuple):
    python: Path
    library: Path


def enzyme_obstacle() -> str | None:
    """Return why Enzyme can't be installed on this system, if it can't. Nothing is downloaded."""
    check_platform()
    if _installed() is not None:
        return None
    # The installer knows, since Julia's users run it too.
    obstacle: str | None = runpy.run_path(str(installer()))["enzyme_obstacle"]()
    return obstacle


def find_enzyme() -> Enzyme:
    """Return the paths of Enzyme in the cache folder, installing it on first use."""
    if obstacle := enzyme_obstacle():
        raise SetupError(f"{obstacle} hotloop.fuse needs no Enzyme, and works here.")
    while (enzyme := _installed()) is None:
        run_installer(
            f"installing Enzyme {ENZYME_VERSION} in {_folder()}",
            "enzyme",
            _folder(),
            ENZYME_VERSION,
            advice="It takes 700 MB of disk, and comes through pip with pip's own settings.",
        )
    return enzyme


def offer_enzyme() -> None:
    """Install Enzyme where it can run. Elsewhere, only a request for a gradient is refused."""
    if enzyme_obstacle() is None:
        find_enzyme()


def _folder() -> Path:
    return tools_folder() / f"enzyme-{ENZYME_VERSION}"


def _installed() -> Enzyme | None:
    folder = _folder()
    _usage.hold(folder)
    _usage.hold(folder.with_name("python-3.11"))
    python, library = folder / "python", folder / "enzyme_call.so"
    return Enzyme(python.resolve(), library) if python.is_file() and library.is_file() else None
