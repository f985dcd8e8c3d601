"""What the cache folder holds, and which of it is no longer worth its space."""

import contextlib
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

from . import _usage
from ._folders import cache_folder, tools_folder
from ._records import read_record

Kind = Literal["tools", "compiled", "derivatives"]

_DAY = 24 * 3600
_MOST_IDLE_DAYS = 30
_TOOLS = ("julia-[0-9]*", "enzyme-[0-9]*", "python-3.11*", "juliacall/*")


class Entry(NamedTuple):
    """A folder of the cache that can be removed by itself, and is made again when it is needed."""

    folder: Path
    kind: Kind

    @property
    def package(self) -> str | None:
        """The Julia sources that a depot was compiled from."""
        return read_record(self.folder / "hotloop.json").get("package")

    @property
    def idle_days(self) -> float:
        return (time.time() - _usage.last_use(self.folder)) / _DAY

    def size(self) -> int:
        """Return the bytes that it takes on disk."""
        total = 0
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(OSError):
                    total += 512 * os.lstat(os.path.join(parent, name)).st_blocks
        return total

    def is_in_use(self) -> bool:
        return _usage.is_in_use(self.folder)

    def is_stale(self) -> bool:
        """Return whether it is compiled code that is unlikely to be loaded again.

        Tools never are, since a machine without a network could not get them back.
        """
        if self.folder.name.endswith(_usage.DISCARDED):
            return True
        if self.kind != "compiled":
            return False
        # Sources that are missing here may exist on another machine that shares the cache.
        has_sources = self.package is not None and os.path.isdir(self.package)
        return self.idle_days > (_MOST_IDLE_DAYS if has_sources else 1)

    def remove(self) -> bool:
        """Remove it unless it is in use, and return whether it is gone."""
        return _usage.remove(self.folder)


def entries() -> list[Entry]:
    """List this platform's part of the cache, and the derivatives. Other files are left alone."""
    tools = sorted(folder for pattern in _TOOLS for folder in tools_folder().glob(pattern))
    found = [
        # A ".partial" folder is the scratch of an installer, which clears it itself.
        *(Entry(folder, "tools") for folder in tools if folder.suffix != ".partial"),
        *(Entry(folder, "compiled") for folder in sorted(tools_folder().glob("depots/*"))),
        *(Entry(folder, "derivatives") for folder in cache_folder().glob("derivatives")),
        *(Entry(x, "derivatives") for x in cache_folder().glob(f"derivatives.*{_usage.DISCARDED}")),
    ]
    return [entry for entry in found if entry.folder.is_dir()]


def prune() -> None:
    """Remove the stale entries that are not in use. One that can't be removed stays."""
    for entry in entries():
        with contextlib.suppress(OSError):
            if entry.is_stale():
                entry.remove()
