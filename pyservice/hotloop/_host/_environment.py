"""Preparing the Julia environment in which juliacall starts, and trying it in a child process.

The environment is the one that the user names, which is only read, or else one that hotloop builds
in the cache folder. juliacall could build its own, but on a Julia of its own choice. The trial is
made in a child because a failed import leaves Julia half started, and it can't be started twice.
The trial's result is kept in the cache folder, so later starts run no child.
"""

import importlib.util
import json
import os
import sys
import time
from pathlib import Path

from .. import _toolchain
from .._errors import SetupError
from .._toolchain import Julia
from . import _failures, _options, _preference
from ._failures import OFFLINE, UNREACHABLE, UnavailableError

_RETRY_AFTER = 24 * 3600
# Pkg itself takes minutes to give up on a network that drops packets.
_ADD_PYTHONCALL = f"""
import Downloads, Pkg
server = String(something(Pkg.pkg_server(), Pkg.Registry.DEFAULT_REGISTRIES[1].url))
Pkg.OFFLINE_MODE[] && (println("{OFFLINE}"); exit(1))
reply = Downloads.request(server; method = "HEAD", timeout = 5, throw = false)
reply isa Downloads.Response || (println("{UNREACHABLE}"); exit(1))
Pkg.add(name = "PythonCall", version = ARGS[1])
"""
_TRY_IMPORT = "import hashlib, numpy, juliacall"  # hashlib brings in Python's OpenSSL.
_SETTING_PREFIXES = ("JULIA_PKG_", "JULIA_DEPOT_", "JULIA_LOAD_", "PYTHON_JULIA")


def prepare(*, retry: bool) -> tuple[Julia, dict[str, str]]:
    """Return the Julia to run, and the environment variables with which `import juliacall` works.

    Raises `UnavailableError` if it won't work. A failure is remembered for a day, unless `retry`
    is set, or the environment or Julia's settings change.
    """
    version = _pythoncall_version()
    julia, named = _options.choice()
    key = _toolchain.digest(version, julia.identity, named and named.value)
    folder = _toolchain.tools_folder() / "juliacall" / key
    project = Path(named.value) if named else folder / "project"
    variables = _variables(julia, project, own_depot=None if named else folder / "depot")

    _toolchain.hold(folder, create=True)
    trial = folder / f"{_toolchain.digest(_preference.python(), _toolchain.processor())}.json"
    try:
        if not _has_passed(trial, project, retry):
            with _toolchain.locked(folder):
                if not _has_passed(trial, project, retry):
                    _preference.write()
                    if not named:
                        _add_pythoncall(julia, project, version, variables)
                    _try_import(project, variables)
                    _toolchain.write_record(trial, {"state": _state(project)})
    except UnavailableError as remembered:
        remembered.tell_user = named is not None
        raise
    except SetupError as error:
        output = error.output if isinstance(error, _toolchain.StepError) else f"ERROR: {error}"
        place = f"{project} ({named.source})" if named else str(project)
        reason = _failures.explain(output, place, version)
        failure = {"failure": reason, "time": time.time(), "output": str(error)}
        _toolchain.write_record(
            trial, {"state": _state(project), "settings": _settings(), **failure}
        )
        raise UnavailableError(reason, tell_user=named is not None) from error
    return julia, variables


def _pythoncall_version() -> str:
    spec = importlib.util.find_spec("juliacall")
    if spec is None or spec.origin is None:
        raise UnavailableError("juliacall is not installed")
    needs = json.loads(Path(spec.origin).with_name("juliapkg.json").read_text())
    return str(needs["packages"]["PythonCall"]["version"]).lstrip("=")


def _variables(julia: Julia, project: Path, own_depot: Path | None) -> dict[str, str]:
    defaults = {
        "PYTHON_JULIACALL_THREADS": "1",
        "PYTHON_JULIACALL_STARTUP_FILE": "no",
        "PYTHON_JULIACALL_AUTOLOAD_IPYTHON_EXTENSION": "no",
        "JULIA_NUM_GC_THREADS": "1",
    }
    load_path = "@:@stdlib" if own_depot else os.environ.get("JULIA_LOAD_PATH", "")
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "PYTHON_JULIACALL_HANDLE_SIGNALS": "yes",
        "PYTHON_JULIACALL_EXE": julia.executable,
        "PYTHON_JULIACALL_PROJECT": str(project),
        # Without these two, juliacall runs a child at every start to find them.
        "PYTHON_JULIACALL_LIB": julia.library,
        "PYTHON_JULIACALL_BINDIR": julia.bindir,
        "JULIA_PYTHONCALL_EXE": sys.executable,
        "JULIA_LOAD_PATH": _preference.added_to(load_path),
    }
    if own_depot:
        variables["JULIA_DEPOT_PATH"] = os.pathsep.join(_toolchain.depot_path(own_depot, julia))
    return variables


def _state(project: Path) -> str:
    """Return a digest of the files that say which packages and preferences Julia will load."""
    folder = project.parent if project.is_file() else project  # Julia takes a project file too.
    patterns = ("*Project.toml", "*Manifest*.toml", "*LocalPreferences.toml")
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return _toolchain.digest(*map(_toolchain.file_state, [_preference.project_file(), *files]))


def _settings() -> str:
    """Return a digest of the settings that could mend a failure. A success outlives them."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_SETTING_PREFIXES))
    return _toolchain.digest(variables, sys._xoptions)


def _has_passed(trial: Path, project: Path, retry: bool) -> bool:
    """Return whether the trial has passed as things now are. Raise if its failure still stands."""
    record = _toolchain.read_record(trial)
    if record.get("state") != _state(project):
        return False
    match record:
        case {"failure": str(reason), "time": float(then)}:
            recent = 0 <= time.time() - then < _RETRY_AFTER
            if retry or not recent or record.get("settings") != _settings():
                return False
            raise UnavailableError(reason)
    return True


def _add_pythoncall(julia: Julia, project: Path, version: str, variables: dict[str, str]) -> None:
    added = project / "added"
    if added.exists():
        return
    if (offline := _options.read("juliapkg", "offline")) and offline.value == "yes":
        variables = variables | {"JULIA_PKG_OFFLINE": "true"}
    options = ["--startup-file=no", f"--project={project}"]
    _toolchain.run_step(
        f"looking for PythonCall.jl {version} in Julia's registry",
        [julia.executable, *options, "-e", _ADD_PYTHONCALL, version],
        variables=variables,
        advice="JULIA_PKG_SERVER names a mirror of the registry.",
    )
    added.touch()


def _try_import(project: Path, variables: dict[str, str]) -> None:
    _toolchain.run_step(
        "compiling juliacall (once)",
        [sys.executable, *_options.command_line(), "-c", _TRY_IMPORT],
        variables=variables,
        advice=f"The Julia environment is {project}.",
    )
