"""Precompiling HotLoop.jl into a depot, which is Julia's word for a folder of compiled packages.

The depot is in the cache folder, since the folder that hotloop is installed in may be read-only.
"""

import os
from pathlib import Path

from ._folders import julia_package, tools_folder
from ._platform import processor
from ._probe import Julia
from ._records import digest, file_state, locked, read_record, write_record
from ._steps import run_step

# `compilecache` takes no lock of its own, which an interrupted run would leave behind.
_PRECOMPILE = """
id = Base.identify_package("HotLoop")
Base.isprecompiled(id) || Base.compilecache(id)
Base.require(id)
"""


def depot_path(depot: Path, julia: Julia) -> list[str]:
    """Return a depot path of `depot` and Julia's standard library, without the user's depots."""
    prefix = Path(julia.bindir).parent
    return [str(depot), str(prefix / "local/share/julia"), str(prefix / "share/julia")]


def precompile(julia: Julia) -> Path:
    """Compile HotLoop if its sources have changed, and return the depot that holds the result.

    Each install, Julia and processor (or `JULIA_CPU_TARGET`) has its own, so that none overwrites
    another's work.
    """
    package = julia_package()
    unrehearsed = ["unrehearsed"] * (os.environ.get("HOTLOOP_PRECOMPILE") == "0")
    depot = tools_folder() / "depots" / digest(package, julia.identity, processor(), *unrehearsed)
    stamp = depot / "hotloop.json"
    record = {"package": str(package), "sources": _sources_state(package)}
    if read_record(stamp) == record:
        return depot
    with locked(depot):
        if read_record(stamp) != record:
            run_step(
                f"compiling HotLoop for Julia {julia.version} (once; a few minutes)",
                [julia.executable, "--startup-file=no", "-e", _PRECOMPILE],
                variables={
                    "JULIA_DEPOT_PATH": os.pathsep.join(depot_path(depot, julia)),
                    "JULIA_LOAD_PATH": os.pathsep.join([str(package), "@stdlib"]),
                    # Julia's default is half the cores, and the user is waiting.
                    "JULIA_IMAGE_THREADS": str(min(8, os.cpu_count() or 1)),
                },
                advice=f"If {package} is as it was released, delete {depot} and try again.",
            )
            write_record(stamp, record)
    return depot


def _sources_state(package: Path) -> str:
    sources = sorted([*package.glob("src/**/*.jl"), *package.glob("deps/*.py")])
    return digest(*map(file_state, [package / "Project.toml", *sources]))


def has_extension(depot: Path, name: str) -> bool:
    """Return whether Julia has compiled an extension since it last compiled HotLoop itself."""

    def newest(package: str) -> float:
        return max((x.stat().st_mtime for x in depot.glob(f"compiled/*/{package}/*.so")), default=0)

    return newest(name) >= newest("HotLoop")


def compiled_depots() -> list[str]:
    """Return every depot that this install was compiled in. Julia skips files that don't match."""
    stamps = sorted(tools_folder().glob("depots/*/hotloop.json"))
    return [str(x.parent) for x in stamps if read_record(x).get("package") == str(julia_package())]
