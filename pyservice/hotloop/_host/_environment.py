"""A Julia environment that holds PythonCall.jl, built and tried in child processes.

juliacall would build one itself, but on a Julia of its own choice, and it can't be imported again
after a failure.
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

_RETRY_AFTER = 24 * 3600
_UNREACHABLE = "Julia's package registry can't be reached"
# Pkg itself takes minutes to give up on a network that drops packets.
_ADD_PYTHONCALL = f"""
import Downloads, Pkg
server = String(something(Pkg.pkg_server(), Pkg.Registry.DEFAULT_REGISTRIES[1].url))
reached = !Pkg.OFFLINE_MODE[] &&
    Downloads.request(server; method = "HEAD", timeout = 5, throw = false) isa Downloads.Response
reached || (println("{_UNREACHABLE}"); exit(1))
Pkg.add(name = "PythonCall", version = ARGS[1])
"""
_TRY_IMPORT = "import hashlib, numpy, juliacall"  # hashlib brings in Python's OpenSSL.


class UnavailableError(Exception):
    """juliacall can't start here. The message is a clause that says why."""


def prepare(*, retry: bool) -> tuple[Julia, dict[str, str]]:
    """The Julia to run, and the environment variables with which `import juliacall` works.

    A failure is remembered for a day, unless `retry` is set.
    """
    version = _pythoncall_version()
    theirs = os.environ.get("PYTHON_JULIACALL_PROJECT")
    named = os.environ.get("PYTHON_JULIACALL_EXE")
    julia = _toolchain.julia_named_by("PYTHON_JULIACALL_EXE") if named else _toolchain.find_julia()
    key = _toolchain.digest(version, julia.identity, theirs)
    folder = _toolchain.tools_folder() / "juliacall" / key
    project = Path(theirs).absolute() if theirs else folder / "project"
    variables = _variables(julia, project)
    if not theirs:
        depots = _toolchain.depot_path(folder / "depot", julia)
        variables |= {"JULIA_DEPOT_PATH": os.pathsep.join(depots), "JULIA_LOAD_PATH": "@:@stdlib"}

    user = _toolchain.digest(os.path.realpath(sys.executable), _toolchain.processor())
    verdict = folder / f"{user}.json"
    if _is_ready(verdict, project, retry):
        return julia, variables
    try:
        with _toolchain.locked(folder):
            if not _is_ready(verdict, project, retry):
                if not theirs:
                    _add_pythoncall(julia, project, version, variables)
                _try_import(project, variables)
                _toolchain.write_record(verdict, {"state": _state(project)})
    except SetupError as error:
        reason = _UNREACHABLE if _UNREACHABLE in str(error) else "juliacall failed to start"
        failure = {"failure": reason, "time": time.time(), "output": str(error)}
        _toolchain.write_record(
            verdict, {"state": _state(project), "registry": _registry(), **failure}
        )
        raise UnavailableError(reason) from error
    return julia, variables


def _pythoncall_version() -> str:
    spec = importlib.util.find_spec("juliacall")
    if spec is None or spec.origin is None:
        raise UnavailableError("juliacall is not installed")
    needs = json.loads(Path(spec.origin).with_name("juliapkg.json").read_text())
    return str(needs["packages"]["PythonCall"]["version"]).lstrip("=")


def _variables(julia: Julia, project: Path) -> dict[str, str]:
    defaults = {
        "PYTHON_JULIACALL_THREADS": "1",
        "PYTHON_JULIACALL_STARTUP_FILE": "no",
        "PYTHON_JULIACALL_AUTOLOAD_IPYTHON_EXTENSION": "no",
        "JULIA_NUM_GC_THREADS": "1",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "PYTHON_JULIACALL_HANDLE_SIGNALS": "yes",
        "PYTHON_JULIACALL_EXE": julia.executable,
        "PYTHON_JULIACALL_PROJECT": str(project),
        # Without these two, juliacall runs a child at every start to find them.
        "PYTHON_JULIACALL_LIB": julia.library,
        "PYTHON_JULIACALL_BINDIR": julia.bindir,
        "JULIA_PYTHONCALL_EXE": sys.executable,
    }


def _state(project: Path) -> str:
    return _toolchain.digest(_toolchain.file_state(project / "Manifest.toml"))


def _registry() -> str:
    """Settings that could mend a failure. An environment that works no longer depends on them."""
    return _toolchain.digest(*map(os.environ.get, ("JULIA_PKG_SERVER", "JULIA_PKG_OFFLINE")))


def _is_ready(verdict: Path, project: Path, retry: bool) -> bool:
    record = _toolchain.read_record(verdict)
    if record.get("state") != _state(project):
        return False
    match record:
        case {"failure": str(reason), "time": float(then)}:
            recent = 0 <= time.time() - then < _RETRY_AFTER
            if retry or not recent or record.get("registry") != _registry():
                return False
            raise UnavailableError(reason)
    return True


def _add_pythoncall(julia: Julia, project: Path, version: str, variables: dict[str, str]) -> None:
    added = project / "added"
    if added.exists():
        return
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
        [sys.executable, "-c", _TRY_IMPORT],
        variables=variables,
        advice=f"The Julia environment is {project}.",
    )
