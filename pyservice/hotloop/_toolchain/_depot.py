"""Precompiling HotLoop.jl into a depot, which is Julia's word for a folder of compiled packages.

The depot is in the cache folder, since the folder that hotloop is installed in may be read-only.
A *full* depot holds one image, compiled with every workload of `julia/src/precompile.jl`. A *quick*
one is ready in a third of the time. It holds HotLoop without workloads, and the two images of
`julia/deps/quick`, which are compiled side by side and cover what a common fused step needs.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import _usage
from ._contents import prune
from ._folders import julia_package, tools_folder
from ._platform import processor
from ._probe import Julia
from ._records import digest, file_state, locked, read_record, write_record
from ._steps import run_step

# `compilecache` takes no lock of its own, which an interrupted run would leave behind.
_PRECOMPILE = """
id = Base.identify_package(ARGS[1])
Base.isprecompiled(id) || Base.compilecache(id)
Base.require(id)
"""
# Top-level code runs once, and is interpreted sooner than compiled. `precompile` still works.
_INTERPRETED = ("--compile=min",)
_UNOPTIMISED = ("-O0", "-g0")
# LLVM makes and frees millions of small objects. Other C libraries ignore these settings.
_MALLOC = "glibc.malloc.tcache_count=4000:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"


class Depot(NamedTuple):
    folder: Path
    is_quick: bool = False


def depot_path(depot: Path, julia: Julia) -> list[str]:
    """Return a depot path of `depot` and Julia's standard library, without the user's depots."""
    prefix = Path(julia.bindir).parent
    return [str(depot), str(prefix / "local/share/julia"), str(prefix / "share/julia")]


def quick_packages() -> Path:
    """Return the folder of the packages that a quick depot holds besides HotLoop."""
    return julia_package() / "deps" / "quick"


def precompile(julia: Julia) -> Path:
    """Compile all of HotLoop if its sources have changed, and return the depot that holds it."""
    is_rehearsed = os.environ.get("HOTLOOP_PRECOMPILE") != "0"
    depot = _folder(julia) if is_rehearsed else _folder(julia, "unrehearsed")

    def compile_all() -> None:
        wait = "a few minutes" if is_rehearsed else "some seconds"
        title = f"compiling HotLoop for Julia {julia.version} (once; {wait})"
        _compile(title, julia, depot, {"HotLoop": () if is_rehearsed else _INTERPRETED})
        if is_rehearsed:
            with contextlib.suppress(OSError):
                _usage.remove(_folder(julia, "quick"))

    return _filled(depot, compile_all)


def starts_quickly(julia: Julia) -> bool:
    """Return whether a fused step should start on a quick depot, and not wait for the full one."""
    # Before 1.12, an image does not keep the code that its workloads reach in another package.
    is_possible = julia.release >= (1, 12) and not os.environ.get("HOTLOOP_PRECOMPILE")
    return is_possible and not _is_current(_folder(julia))


def precompile_quickly(julia: Julia) -> Path:
    """Compile what a common fused step needs if the sources have changed, and return its depot."""
    depot = _folder(julia, "quick")

    def compile_parts() -> None:
        first = "compiling HotLoop, step 1 of 2: its definitions (once; some seconds)"
        _compile(first, julia, depot, {"HotLoop": _INTERPRETED}, HOTLOOP_PRECOMPILE="0")
        second = "compiling HotLoop, step 2 of 2: what fuse needs (once; under a minute)"
        parts = {"HotLoopEngine": _INTERPRETED, "HotLoopPlanner": _UNOPTIMISED}
        _compile(second, julia, depot, parts, HOTLOOP_PRECOMPILE="0")

    return _filled(depot, compile_parts)


def _folder(julia: Julia, *kind: str) -> Path:
    """Each install, Julia and processor (or `JULIA_CPU_TARGET`) has depots of its own."""
    return tools_folder() / "depots" / digest(julia_package(), julia.identity, processor(), *kind)


def _filled(depot: Path, fill: Callable[[], None]) -> Path:
    """Call `fill` unless `depot` is current. Only one process does so at a time."""
    _usage.hold(depot, create=True)
    record = _record()
    if read_record(depot / "hotloop.json") != record:
        with locked(depot):
            if read_record(depot / "hotloop.json") != record:
                prune()
                fill()
                write_record(depot / "hotloop.json", record)
    return depot


def _is_current(depot: Path) -> bool:
    return read_record(depot / "hotloop.json") == _record()


def _record() -> dict[str, str]:
    package = julia_package()
    patterns = ("src/**/*.jl", "deps/*.py", "deps/quick/*.jl")
    sources = sorted(file for pattern in patterns for file in package.glob(pattern))
    state = digest(*map(file_state, [package / "Project.toml", *sources]))
    return {"package": str(package), "sources": state}


def _compile(
    title: str, julia: Julia, depot: Path, options: dict[str, tuple[str, ...]], **variables: str
) -> None:
    """Compile packages side by side, each with its own options for Julia."""
    package = julia_package()
    commands = [
        [julia.executable, "--startup-file=no", *own, "-e", _PRECOMPILE, name]
        for name, own in options.items()
    ]
    variables |= {
        "JULIA_DEPOT_PATH": os.pathsep.join(depot_path(depot, julia)),
        "JULIA_LOAD_PATH": os.pathsep.join([str(package), str(quick_packages()), "@stdlib"]),
        # Julia's default is half the cores, and the user is waiting.
        "JULIA_IMAGE_THREADS": str(min(8, os.cpu_count() or 1)),
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _MALLOC),
        "HOTLOOP_PROGRESS": "1",
    }
    advice = f"If {package} is as it was released, delete {depot} and try again."
    run_step(title, *commands, variables=variables, advice=advice)


def has_extension(depot: Path, name: str) -> bool:
    """Return whether Julia has compiled an extension since it last compiled HotLoop itself."""

    def newest(package: str) -> float:
        return max((x.stat().st_mtime for x in depot.glob(f"compiled/*/{package}/*.so")), default=0)

    return newest(name) >= newest("HotLoop")


def compiled_depots() -> list[str]:
    """Return the full depots that this install was compiled in. Julia skips unfit ones."""
    stamps = sorted(tools_folder().glob("depots/*/hotloop.json"))
    own = [x.parent for x in stamps if read_record(x).get("package") == str(julia_package())]
    full = [depot for depot in own if not any(depot.glob("compiled/*/HotLoopEngine.ji"))]
    for depot in full:
        _usage.hold(depot)
    return list(map(str, full))
