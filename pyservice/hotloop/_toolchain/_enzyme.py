"""Finding or installing Enzyme's library, and the Python 3.11 that it can be loaded in."""

from pathlib import Path
from typing import NamedTuple

from ._folders import tools_folder
from ._platform import check_platform
from ._steps import run_installer

ENZYME_VERSION = "0.0.16"


class Enzyme(NamedTuple):
    python: Path
    library: Path


def find_enzyme() -> Enzyme:
    """Return the paths of Enzyme in the cache folder, installing it on first use."""
    check_platform()
    folder = tools_folder() / f"enzyme-{ENZYME_VERSION}"
    python, library = folder / "python", folder / "enzyme_call.so"
    if not (python.is_file() and library.is_file()):
        run_installer(
            f"installing Enzyme {ENZYME_VERSION} in {folder}",
            "enzyme",
            folder,
            ENZYME_VERSION,
            advice="It takes 700 MB of disk, and comes through pip with pip's own settings.",
        )
    return Enzyme(python.resolve(), library)
