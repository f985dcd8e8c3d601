"""The Julia environment that juliacall starts in: hotloop's own, or one that the user names."""

import json
import os
import sys
from pathlib import Path

import pytest

from hotloop import SetupError, _toolchain
from hotloop._host import _options
from hotloop._host._failures import UnavailableError
from support.processes import python, run, scratch_cache
from support.pythoncall import as_own_environment, copy_environment, juliacall_variables

pytestmark = pytest.mark.host_independent

UNSET = dict.fromkeys(name for name in os.environ if name.startswith("PYTHON_JULIA"))
# Starts juliacall as hotloop does, but leaves out HotLoop, which takes long to compile.
START = """
import hashlib, os
from hotloop._host import _choice
launcher = _choice.choose("juliacall")
os.environ.update(launcher.variables)
launcher.initialise(None)
from juliacall import Main
"""
PRINT_PROJECT = 'print(Main.seval("dirname(Base.active_project())"))'
# Loading from source fails as soon as it comes to Pkg, with no second PythonCall to compile.
FROM_SOURCE = {"PYTHON_JULIACALL_COMPILED_MODULES": "no"}


@pytest.fixture
def variables(tmp_path):
    """An empty cache, and the depot in which the stand-ins' environment is compiled."""
    depot = juliacall_variables()["JULIA_DEPOT_PATH"]
    cache = scratch_cache(tmp_path / "cache", depots=True)
    return UNSET | cache | {"JULIA_DEPOT_PATH": depot, "JULIA_PKG_OFFLINE": "true"}


@pytest.fixture(scope="module")
def clashing_openssl():
    libraries = Path(_toolchain.find_julia().bindir).parent / "lib" / "julia"
    code = f"import hashlib, ctypes; ctypes.CDLL({str(libraries / 'libssl.so.3')!r})"
    report = f"try: exec({code!r})\nexcept OSError as error: print(error)"
    if "OPENSSL_" not in run(sys.executable, "-c", report).stdout:
        pytest.skip("this Julia's OpenSSL can be loaded beside this Python's")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_named_environment_starts_with_its_files_and_preferences_intact(tmp_path, variables):
    preferences = '# mine\n[PythonCall]\npickle = "dill"\n'
    project = copy_environment(tmp_path / "my environment", preferences)
    before = contents(project)
    code = f'{START}\n{PRINT_PROJECT}; print(Main.seval("PythonCall.Utils.getpref_pickle()"))'
    options = [f"-Xjuliacall-project={project}", "-Xjuliacall-handle-signals=no"]
    variables |= {"PYTHON_JULIACALL_PROJECT": tmp_path}  # The command line goes first.
    result = run(sys.executable, *options, "-c", code, **variables)
    assert result.stdout.splitlines() == [str(project), "dill"]
    assert contents(project) == before


def test_an_environment_that_the_first_release_gave_up_on_now_starts(tmp_path, variables):
    project = as_own_environment(tmp_path / "cache" / _toolchain.platform_name() / "juliacall")
    user = _toolchain.digest(os.path.realpath(sys.executable), _toolchain.processor())
    failure = {
        "state": _toolchain.digest(_toolchain.file_state(project / "Manifest.toml")),
        "registry": _toolchain.digest(os.environ.get("JULIA_PKG_SERVER"), "true"),
        "failure": "juliacall failed to start",
        "time": project.stat().st_mtime,
    }
    (project.parent / f"{user}.json").write_text(json.dumps(failure))

    code = START.replace('choose("juliacall")', 'choose("auto")') + PRINT_PROJECT
    assert run(sys.executable, "-c", code, **variables).stdout.strip() == str(project)


@pytest.mark.slow
@pytest.mark.usefixtures("clashing_openssl")
def test_a_preference_for_condapkg_is_kept_and_its_failure_explained(tmp_path, variables):
    project = copy_environment(tmp_path / "project", '[PythonCall]\nexe = "@CondaPkg"\n')
    before = contents(project)
    variables |= {"PYTHON_JULIACALL_PROJECT": project, **FROM_SOURCE}
    error = run(sys.executable, "-c", START, status=1, **variables).stderr
    assert "OpenSSL that is newer than the one Python has loaded" in error
    assert "Remove that preference" in error
    assert contents(project) == before


@pytest.mark.slow
@pytest.mark.usefixtures("clashing_openssl")
def test_after_the_users_own_import_failed_hotloop_explains_and_does_not_crash():
    result = python(
        """
        import hashlib, pytest
        with pytest.raises(Exception, match="PythonCall.jl did not start properly"):
            import juliacall
        with pytest.raises(hotloop.SetupError, match=r"only once.*OpenSSL.*\\[PythonCall\\]"):
            gradient()
        """,
        **juliacall_variables() | FROM_SOURCE,
    )
    assert "OPENSSL_" in result.stderr


def test_importing_hotloop_loads_no_openssl_that_would_break_importing_juliacall():
    loaded = "import sys, {}; print(sorted({{'_hashlib', '_ssl'}} & set(sys.modules)))"
    by_numpy, by_hotloop = (
        run(sys.executable, "-c", loaded.format(x)) for x in ("numpy", "hotloop")
    )
    assert by_hotloop.stdout == by_numpy.stdout


def test_a_juliacall_told_not_to_start_means_libjulia():
    code = "import juliacall; gradient(); print(hotloop._host.start().reason)"
    result = python(code, HOTLOOP_HOST=None, PYTHON_JULIACALL_INIT="no")
    assert result.stdout == "PYTHON_JULIACALL_INIT tells juliacall not to start Julia\n"


@pytest.fixture
def set_options(monkeypatch):
    for name in [*UNSET, "HOTLOOP_JULIA"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "_xoptions", {})

    def set_options(*sources, value):
        for source in sources:
            if source.startswith("-X "):
                sys._xoptions[source.removeprefix("-X ")] = str(value)
            else:
                monkeypatch.setenv(source, str(value))

    return set_options


PROGRAM_SOURCES = [
    "-X juliacall-exe",
    "PYTHON_JULIACALL_EXE",
    "HOTLOOP_JULIA",
    "-X juliapkg-exe",
    "PYTHON_JULIAPKG_EXE",
]
PROJECT_SOURCES = [
    "-X juliacall-project",
    "PYTHON_JULIACALL_PROJECT",
    "-X juliapkg-project",
    "PYTHON_JULIAPKG_PROJECT",
]


@pytest.mark.parametrize("source", PROGRAM_SOURCES)
def test_the_first_option_that_names_a_julia_wins(source, set_options):
    set_options(source, value=_toolchain.find_julia().executable)
    set_options(*PROGRAM_SOURCES[PROGRAM_SOURCES.index(source) + 1 :], value="/no/julia")
    assert _options.choice().julia.origin == source


@pytest.mark.parametrize("source", PROJECT_SOURCES)
def test_the_first_option_that_names_an_environment_wins(source, set_options, tmp_path):
    (tmp_path / "Manifest.toml").touch()
    set_options(source, value=tmp_path)
    set_options(*PROJECT_SOURCES[PROJECT_SOURCES.index(source) + 1 :], value="/no/project")
    assert _options.choice().project == (str(tmp_path), source)


@pytest.mark.parametrize("source", ["-X juliacall-home", "PYTHON_JULIACALL_BINDIR"])
def test_a_folder_of_programs_names_a_julia(source, set_options):
    set_options(source, value=_toolchain.find_julia().bindir)
    assert _options.choice().julia.origin == source


def test_juliapkgs_environment_is_used_once_filled_and_with_its_own_julia(set_options, tmp_path):
    set_options("PYTHON_JULIAPKG_PROJECT", value=tmp_path)
    assert _options.choice().project is None
    meta = {"executable": _toolchain.find_julia().executable}
    (tmp_path / "pyjuliapkg").mkdir()
    (tmp_path / "pyjuliapkg" / "meta.json").write_text(json.dumps(meta))
    julia, project = _options.choice()
    assert (julia.origin, project.value) == ("the Julia of PYTHON_JULIAPKG_PROJECT", str(tmp_path))


@pytest.mark.parametrize(
    ("source", "error"),
    [("-X juliacall-exe", SetupError), ("PYTHON_JULIAPKG_EXE", UnavailableError)],
)
def test_a_julia_that_is_not_there_is_blamed_on_its_option(source, error, set_options):
    set_options(source, value="/no/julia")
    with pytest.raises(error, match=f"{source} is '/no/julia'. That is not an executable file"):
        _options.choice()
