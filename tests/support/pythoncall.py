"""A Julia environment in which the real juliacall starts, built without Julia's registry.

PythonCall.jl comes from juliacall's source distribution. Its five dependencies outside the standard
library are the stand-ins beside this file. Like an environment that Pkg builds, it sets no
preferences, so a plain `import juliacall` in it loads CondaPkg, Pkg and Julia's OpenSSL.
"""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from hotloop import _toolchain
from hotloop._host import _preference
from hotloop._toml import tomllib

STANDINS = sorted(Path(__file__).with_name("standins").glob("*.jl"))


def juliacall_variables() -> dict[str, str]:
    """The environment variables that make `import juliacall` use this environment."""
    version = importlib.metadata.version("juliacall")
    julia = _toolchain.find_julia()
    key = _toolchain.digest(version, julia.version, *(path.read_text() for path in STANDINS))
    project = _toolchain.cache_folder() / "tests" / f"pythoncall-{key}"
    project.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{project}.lock"):
        if not (project / "Manifest.toml").exists():
            shutil.rmtree(project, ignore_errors=True)
            _fetch_pythoncall(version, project / "PythonCall")
            _write_environment(project, julia)
    return {
        "PYTHON_JULIACALL_EXE": julia.executable,
        "PYTHON_JULIACALL_PROJECT": str(project),
        "JULIA_DEPOT_PATH": f"{project / 'depot'}:",
    }


def imported_first_variables() -> dict[str, str]:
    """The same, for a user who imports juliacall and has set its `exe` preference themselves.

    The value is the one that hotloop would give, so that both share one compiled PythonCall.
    """
    _preference.write()
    return juliacall_variables() | {"JULIA_LOAD_PATH": _preference.added_to("")}


def copy_environment(folder: Path, preferences: str = "") -> Path:
    """Make `folder` a user's environment with the same packages, and this LocalPreferences.toml."""
    original = Path(juliacall_variables()["PYTHON_JULIACALL_PROJECT"])
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(original / "Project.toml", folder)
    manifest = (original / "Manifest.toml").read_text()
    (folder / "Manifest.toml").write_text(manifest.replace('path = "', f'path = "{original}/'))
    if preferences:
        (folder / "LocalPreferences.toml").write_text(preferences)
    return folder


def as_own_environment(tools: Path) -> Path:
    """Put this environment where hotloop would have built its own, in a cache's `juliacall`."""
    version = importlib.metadata.version("juliacall")
    folder = tools / _toolchain.digest(version, _toolchain.find_julia().identity, None)
    project = copy_environment(folder / "project")
    (project / "added").touch()
    (folder / "depot").symlink_to(juliacall_variables()["JULIA_DEPOT_PATH"].rstrip(":"))
    return project


def _fetch_pythoncall(version: str, destination: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "--quiet", "--no-deps", "--no-binary=juliacall", "-d", scratch]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, f"juliacall=={version}"], check=True
        )
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.copytree(Path(scratch, f"juliacall-{version}"), destination)


def _write_environment(project: Path, julia: _toolchain.Julia) -> None:
    package = tomllib.loads((project / "PythonCall" / "Project.toml").read_text())
    stdlib = next(Path(julia.bindir).parent.glob("share/julia/stdlib/v*"))
    pending = list(package["deps"])
    entries = {"PythonCall": _entry("PythonCall", package["uuid"], package["deps"], local=True)}
    for standin in STANDINS:
        name = standin.stem
        (project / name / "src").mkdir(parents=True)
        shutil.copy(standin, project / name / "src")
        used = re.findall(r"^using (\w+)", standin.read_text(), re.MULTILINE)
        entries[name] = _entry(name, package["deps"][name], used, local=True)
        pending += used

    while pending:
        if (name := pending.pop()) not in entries:
            library = tomllib.loads((stdlib / name / "Project.toml").read_text())
            entries[name] = _entry(name, library["uuid"], library.get("deps", {}), local=False)
            pending += library.get("deps", {})

    (project / "Project.toml").write_text(f'[deps]\nPythonCall = "{package["uuid"]}"\n')
    manifest = ['manifest_format = "2.0"', *entries.values()]
    (project / "Manifest.toml").write_text("\n".join(manifest))


def _entry(name: str, uuid: str, deps: Iterable[str], *, local: bool) -> str:
    lines = [f"[[deps.{name}]]", f'uuid = "{uuid}"']
    lines += [f"deps = {json.dumps(list(deps))}"] if deps else []
    lines += [f'path = "{name}"'] if local else []
    return "\n".join(lines)
